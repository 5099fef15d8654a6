"""Removal of randomness and of amplified rounding from a net, in the same way for both modes.

The caller restores the cells' attributes afterwards.
"""

import contextlib
from collections.abc import Iterator

from mindspore import nn

from tierkit.mindspore_support import private_api
from tierkit.mindspore_support.fixed_randomness import fix_random_operators


def stub_random_operators(cells: list[nn.Cell]) -> contextlib.AbstractContextManager[None]:
    """Turn MindSpore's dropout layers off, and give its common random functions fixed values."""
    for cell in cells:
        if _is_builtin(cell) and "Dropout" in type(cell).construct.__qualname__:
            cell.set_train(False)
    return fix_random_operators(cells)


def list_training_norms(cells: list[nn.Cell]) -> list[nn.Cell]:
    """MindSpore's batch norms that use the batch's statistics: with few samples they amplify rounding."""
    norms = (cell for cell in cells if isinstance(cell, private_api.BatchNorm) and _is_builtin(cell))
    return [
        norm
        for norm in norms
        if norm.use_batch_statistics or (norm.use_batch_statistics is None and norm.training)
    ]


@contextlib.contextmanager
def use_running_statistics(cells: list[nn.Cell]) -> Iterator[None]:
    for norm in list_training_norms(cells):
        norm.use_batch_statistics = False
    yield


def _is_builtin(cell: nn.Cell) -> bool:
    return type(cell).construct.__module__.startswith("mindspore.")
