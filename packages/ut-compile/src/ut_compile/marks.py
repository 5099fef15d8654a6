"""The marker that MindSpore's own unit tests import from `ut_filter`."""

import pytest

# It once skipped a test under the graph engine. Since MindSpore 2.0 its condition is never true.
non_graph_engine = pytest.mark.skipif(False, reason="not for the graph engine")
