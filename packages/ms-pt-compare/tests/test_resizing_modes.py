import numpy as np
import pytest

from tierkit.mindspore_setup import find_missing_kernel, start_mindspore


@pytest.mark.parametrize("mode", ["area", "nearest-exact"])
def test_a_mode_without_an_emulation_is_a_missing_kernel(mode):
    ms = start_mindspore()
    from ms_pt_compare.backends.mindspore.emulation.resizing import interpolate

    images = ms.Tensor(np.ones((1, 1, 4, 4), np.float32))
    assert interpolate(images, size=2, mode="bilinear").shape == (1, 1, 2, 2)
    with pytest.raises(RuntimeError) as failure:
        interpolate(images, size=2, mode=mode)
    assert find_missing_kernel(failure.value) == "Interpolate"
