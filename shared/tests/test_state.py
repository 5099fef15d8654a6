import random
from collections import OrderedDict, deque

import numpy as np
import pytest

from tierkit.state import preserve_state


class LazyRegistry(OrderedDict):
    def __getitem__(self, key):
        raise AssertionError("an item was built")

    items = values = __iter__ = __getitem__


REGISTRY = LazyRegistry(first=int, second=float)
call_count = 0


class Model:
    __module__ = "__main__"  # pytest does not register this module under its name

    def __init__(self):
        self.queue, self.array, self.generator = deque([1], 2), np.zeros(3), np.random.default_rng(0)

    def run_step(self):
        global call_count
        call_count += 1
        self.queue.extend([2, 3])
        self.array += 1
        self.added = self.generator.random(), random.random(), np.random.random()
        OrderedDict.move_to_end(REGISTRY, "first")
        raise KeyError(self.added)


def test_state_is_restored_after_an_exception_without_calling_overridden_methods():
    model, draws = Model(), []
    for _ in range(2):
        with pytest.raises(KeyError) as raised, preserve_state(model):
            model.run_step()
        draws.append(raised.value.args)
    assert draws[0] == draws[1]
    assert (list(model.queue), model.array.any(), hasattr(model, "added"), call_count) == (
        [1],
        False,
        False,
        0,
    )
    assert list(OrderedDict.items(REGISTRY)) == [("first", int), ("second", float)]
