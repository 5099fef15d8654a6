"""The NumPy reference, and the comparison that everything rests on."""

import numpy as np
import pytest

from st_fit.outcomes import find_differences
from st_fit.suite import reference


def test_reference_gradients_equal_finite_differences():
    weights = {name: value.astype(np.float64) for name, value in reference.generate_initial_weights().items()}
    (batch,) = reference.make_batches([5], seed=0)
    loss, gradients = reference.compute_loss_and_gradients(weights, batch)
    for name, gradient in gradients.items():
        for index in np.ndindex(gradient.shape):
            changed_names = weights[name].copy()
            changed_names[index] += 1e-7
            slope = (
                reference.compute_loss_and_gradients(weights | {name: changed_names}, batch)[0] - loss
            ) / 1e-7
            assert gradient[index] == pytest.approx(slope, abs=1e-5)
            assert gradient[index] != 0


@pytest.mark.parametrize(
    ("actual", "text"),
    [
        ({}, "w is missing"),
        ({"w": np.ones(2), "v": np.ones(2)}, "v should not exist"),
        ({"w": np.ones(1)}, "w is [1.], not [1. 1.]"),
        ({"w": np.array([1, np.nan])}, "w is off by up to inf, where its largest value is 1"),
        ({"w": np.array([1, 1.01])}, "w is off by up to 0.01, where its largest value is 1"),
    ],
)
def test_differences(actual, text):
    assert [difference.text for difference in find_differences(actual, {"w": np.ones(2)}, 1e-3)] == [text]


def test_a_parameter_is_measured_by_its_movement_but_not_below_rounding():
    start, end = ({"w": np.float32([value])} for value in (1, 1.00001))
    assert not find_differences(start, end, 1e-3)
    assert find_differences(start, end, 1e-3, start)
    assert not find_differences({"w": np.nextafter(end["w"], np.float32(2))}, end, 1e-3, start)
