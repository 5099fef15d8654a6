"""A MindSpore release that lacks a private name."""

import mindspore as ms
import pytest

from tierkit.errors import NotCheckedError
from tierkit.mindspore_support import private_api
from ut_compile import check_compile


def test_a_missing_private_name_stops_only_the_checks_that_need_it(monkeypatch):
    monkeypatch.delattr("mindspore.nn.layer.normalization._BatchNorm")
    private_api.require_private_names("fit")
    with pytest.raises(NotCheckedError, match=r"has no mindspore\.nn\.layer\.normalization\._BatchNorm"):
        check_compile(ms.nn.ReLU(), ms.ops.ones((2, 3)))
