"""What a user sees on a framework release that the packages have not been run on."""

import pytest

from tierkit.releases import describe_untested_release


@pytest.mark.parametrize(
    ("name", "version", "is_untested"),
    [("mindspore", "2.10.0", False), ("mindspore", "2.11.0rc1", True), ("torch", "2.0.1+cpu", True)],
)
def test_only_a_release_outside_the_range_is_untested(name, version, is_untested):
    assert (f"{name} {version} is untested" in str(describe_untested_release(name, version))) == is_untested
