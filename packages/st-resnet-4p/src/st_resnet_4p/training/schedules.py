"""The learning rate and the damping at each step."""

import numpy as np
from numpy.typing import NDArray

from st_resnet_4p.config.profile import Thor, Training


def compute_rates(training: Training, steps: int, steps_per_epoch: int) -> NDArray[np.float32]:
    step = np.arange(steps)
    done = np.minimum(step / (training.decay_epochs * steps_per_epoch or steps), 1)
    decay = {
        "constant": np.ones_like(done),
        "cosine": (1 + np.cos(np.pi * done)) / 2,
        "polynomial": (1 - done) ** training.decay_power,
    }[training.decay]
    ramp = np.minimum((step + 1) / max(training.ramp_steps, 1), 1)
    return (training.rate * ramp * decay).astype(np.float32)


def compute_dampings(thor: Thor, steps: int, steps_per_epoch: int) -> NDArray[np.float32]:
    """The damping shrinks by `damping_decay` in every ten epochs."""
    tens_of_epochs = np.arange(steps) / (10 * steps_per_epoch)
    return (thor.damping * thor.damping_decay**tens_of_epochs).astype(np.float32)
