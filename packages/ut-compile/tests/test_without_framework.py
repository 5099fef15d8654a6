"""The parts that need no framework: comparing arrays, reading errors and reaching a verdict."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierkit.mindspore_setup import find_missing_kernel
from ut_compile import Finding, PhaseReport, Report
from ut_compile.localization import error_text
from ut_compile.numerics.distributions import compare_distributions
from ut_compile.numerics.values import (
    Value,
    ValueKey,
    find_differences,
    measure_distance,
)

KEY = ValueKey("outputs", 0, "")
RULE = "-" * 52


def create_values(array, dtype="float32"):
    return {KEY: Value(np.asarray(array), dtype)}


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.integers(1, 20_000), st.integers(-20, 20), st.integers(0, 1000))
def test_rounding_passes_and_one_wrong_element_fails_at_any_scale(size, exponent, seed):
    reference = (np.random.default_rng(seed).standard_normal(size) * 10.0**exponent).astype(np.float32)
    actual = np.nextafter(reference, np.inf)
    assert not find_differences(create_values(actual), create_values(reference))
    actual[seed % size] += np.abs(reference).max() * 1e-3
    assert find_differences(create_values(actual), create_values(reference))


def test_a_mask_hides_no_error():
    assert find_differences(create_values([-1e9, -1e9, 1.001, 2.0]), create_values([-1e9, -1e9, 1.0, 2.0]))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([np.nan, 1.0], 0), ([0.0, 1.0], math.inf), ([np.inf, 1.0], math.inf), ([np.nan, np.nan], math.inf)],
)
def test_nan_must_be_in_the_same_positions(actual, expected):
    assert measure_distance(np.array(actual), np.array([np.nan, 1.0])) == expected


@pytest.mark.parametrize(
    ("actual", "text"),
    [
        ({}, "missing in graph"),
        (create_values([[1, 2]], "int32"), "shape"),
        (create_values([1, 2], "int64"), "type"),
    ],
)
def test_structure_must_match(actual, text):
    (difference,) = find_differences(actual, create_values([1, 2], "int32"))
    assert text in difference.text


def test_large_integers_are_exact():
    assert find_differences(create_values([2**62 + 1], "int64"), create_values([2**62], "int64"))


def test_half_precision_gets_a_larger_tolerance():
    assert find_differences(create_values([1.001]), create_values([1.0]))
    assert not find_differences(create_values([1.001]), create_values([1.0]), "float16")


@pytest.mark.parametrize(("shift", "differs"), [([0, 0], False), ([3, 0], True), ([0, 1e-3], True)])
def test_random_runs_are_compared_by_their_means(shift, differs):
    generator = np.random.default_rng(0)

    def generate_samples(offset):
        return (create_values(generator.standard_normal((500, 2)) * [1, 0] + 1 + offset) for _ in range(40))

    assert (
        bool(compare_distributions(generate_samples(np.array(shift)), generate_samples(0), "float32"))
        == differs
    )


def test_an_error_is_reduced_to_its_reason_and_innermost_line():
    error = RuntimeError(
        f"\n{RULE}\n- Kernel select failed:\n{RULE}\nUnsupported op [Roll] on CPU. "
        "For more details, see a link\nnode: @kernel_graph1\n\n"
        f"{RULE}\n- The Traceback of Net Construct Code:\n{RULE}\n"
        "# 0 In file /my nets/outer.py:3, 8~9\n# 1 In file /my nets/inner.py:7~8, 1~2\n"
        f"# 2 In file {np.__file__}:5\n"
    )
    assert error_text.extract_reason(error) == "RuntimeError: Unsupported op [Roll] on CPU."
    assert find_missing_kernel(error) == "Roll"
    assert [(item.file, item.line) for item in error_text.list_error_locations(error)] == [
        ("/my nets/inner.py", 7),
        ("/my nets/outer.py", 3),
    ]


PASSED = PhaseReport(True, "agree", "none", "agree")


@pytest.mark.parametrize(
    ("phases", "kinds", "exit_code"),
    [
        ([PASSED, PASSED], [], 0),
        ([PASSED, PhaseReport()], [], 3),
        ([], [], 3),
        ([PASSED], ["crash"], 3),
        ([PASSED], ["no_kernel", "differs"], 1),
    ],
)
def test_only_a_complete_check_passes(phases, kinds, exit_code):
    findings = [Finding(kind, "train", "why") for kind in kinds]
    assert Report("net", dict(zip(("train", "eval"), phases, strict=False)), findings).exit_code == exit_code


def test_a_nets_text_stays_text():
    text = str(Report("net", {"eval": PASSED}, [Finding("run_error", "eval", "[bold]x\x1b[2J")]))
    assert "[bold]x" in text
    assert "\x1b" not in text
