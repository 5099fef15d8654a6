import numpy as np
import pytest

from ms_pt_compare.numerics.comparison import TensorComparator, describe_mismatch

EXPECTED = np.random.default_rng(0).standard_normal((4, 6, 8)).astype(np.float32)


def compare_arrays(actual, expected=EXPECTED, dtype="float32", rtol=None, **options):
    return TensorComparator(rtol).compare_tensors(actual, expected, dtype, **options)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_rounding_matches_and_a_small_fault_does_not(scale):
    expected = EXPECTED * scale
    assert compare_arrays(np.nextafter(expected, np.inf), expected).is_match
    assert not compare_arrays(expected * 1.0001, expected).is_match


def test_integers_must_be_equal():
    expected = np.arange(100_000)
    assert not compare_arrays(np.maximum(expected, 1), expected, "int64").is_match


def test_a_transposition_matches_only_where_layouts_are_allowed():
    actual = EXPECTED.transpose(0, 2, 1)
    assert not compare_arrays(actual).is_match
    assert compare_arrays(actual, allow_layouts=True).layout


def test_a_mask_hides_no_error():
    is_masked = np.arange(8) > 3
    actual, expected = (np.where(is_masked, -1e9, EXPECTED * factor) for factor in (1.01, 1))
    assert not compare_arrays(actual, expected).is_match


def test_nan_on_one_side_is_a_mismatch():
    actual = EXPECTED.copy()
    actual[0, 0, 0] = np.nan
    assert not compare_arrays(actual).is_match


def test_a_mismatch_states_its_tolerance_count_and_worst_index():
    actual = EXPECTED.copy()
    actual[1, 2, 3] += 1
    comparison = compare_arrays(actual)
    text = describe_mismatch(actual, EXPECTED, comparison.tolerance, comparison.error)
    assert all(part in text for part in ("relative L2 error", "tolerance 2e-05", "1 of 192", "(1, 2, 3)"))


def test_complex_tensors_have_a_tolerance():
    expected = EXPECTED + 1j * EXPECTED[::-1]
    assert compare_arrays(expected * (1 + 1e-6), expected, "complex64").is_match
    assert not compare_arrays(expected.conj(), expected, "complex64").is_match


@pytest.mark.parametrize(("dtype", "multiplier"), [("float32", 1), ("float32", 50), ("float16", 1)])
def test_a_larger_rtol_tightens_nothing(dtype, multiplier):
    default, loosened = (
        compare_arrays(EXPECTED, dtype=dtype, rtol=rtol, multiplier=multiplier) for rtol in (None, 1e-4)
    )
    assert loosened.tolerance >= max(default.tolerance, 1e-4)
