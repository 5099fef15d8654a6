"""Nets for the tests. A line that a finding should name ends in `# here`."""

import ctypes
import os
import random

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from mindspore.ops import dropout

X = np.random.default_rng(0).standard_normal((2, 4), np.float32)


class Around(nn.Cell):
    """Hides a cell at `body.1`, between innocent ones."""

    def __init__(self, cell):
        super().__init__()
        self.body = nn.SequentialCell(nn.Dense(4, 4), cell, nn.Tanh())

    def construct(self, x):
        return self.body(x)


# These do not compile.


class TryExcept(nn.Cell):
    def construct(self, x):
        try:  # here
            return x.reshape(2, -1)
        except ValueError:
            return x


def multiples(x):
    yield x  # here


class GeneratorInHelper(nn.Cell):
    def construct(self, x):
        return sum(multiples(x))


class BranchesOfTwoTypes(nn.Cell):
    def construct(self, x):
        if x.sum() > -100:
            return x * 2  # here
        return x.astype(ms.int32)


class DefinedInOneBranch(nn.Cell):
    def construct(self, x):
        if x.sum() > -100:
            y = x * 2  # here
        return y


class BrokenBranchNeverTaken(nn.Cell):
    def construct(self, x):
        if x.sum() > 100:
            return ops.matmul(x, x)  # here
        return x


class SelfRenamed(nn.Cell):
    def construct(this, x):  # here
        return x * 2


class SetData(nn.Cell):
    def __init__(self):
        super().__init__()
        self.total = ms.Parameter(ops.zeros(4), requires_grad=False)

    def construct(self, x):
        self.total.set_data(self.total + x.sum(0))  # here
        return x


# These compile, and silently compute something else.


class TensorAlias(nn.Cell):
    def construct(self, x):
        y = x * 2
        alias = y
        alias[0] = 0  # here
        return y


class ListAlias(nn.Cell):
    def construct(self, x):
        terms = [x]
        alias = terms
        alias.append(x * 1e-3)  # here
        return sum(terms)


class History(nn.Cell):
    def __init__(self):
        super().__init__()
        self.observed = []

    def construct(self, x):
        self.observed.append(1)  # here
        return x * len(self.observed)


CALLS = 0


class GlobalCounter(nn.Cell):
    def construct(self, x):
        global CALLS  # here
        CALLS += 1
        return x * CALLS


class NumpyNoise(nn.Cell):
    def construct(self, x):
        return x + ms.Tensor(np.random.randn(4), ms.float32)  # here


class SkippedAtRandom(nn.Cell):
    def construct(self, x):
        return x if random.random() < 0.2 else x * 2  # here


class AttributeCutsGradient(nn.Cell):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def construct(self, x):
        self.steps += 1  # here
        return x * self.steps


class AliasBesideDropout(nn.Cell):
    def construct(self, x):
        terms = [dropout(x, 0.5, self.training) + ops.randn_like(x)]
        alias = terms
        alias.append(x * 1e-3)  # here
        return sum(terms)


def off_in_graph_mode(x, error):
    """`x`, times 1 + error in PyNative mode only."""
    factors = [1.0]
    alias = factors
    alias.append(error)
    return x * sum(factors)


class Skewed(nn.Cell):
    def __init__(self, error=1e-4, only_in_train=False):
        super().__init__()
        self.error = error
        self.only_in_train = only_in_train

    def construct(self, x):
        return x if self.only_in_train and not self.training else off_in_graph_mode(x, self.error)


class SkewedBehindZeros(nn.Cell):
    def __init__(self):
        super().__init__()
        self.branch = Skewed(0.1)
        self.scale = ms.Parameter(ops.zeros(4))

    def construct(self, x):
        return x + self.branch(x) * self.scale


class SkewedOnOneSide(nn.Cell):
    def construct(self, x):
        if x[0, 0] < 0:
            return off_in_graph_mode(x, 0.1)
        return x


class SkewedState(nn.Cell):
    def __init__(self):
        super().__init__()
        self.average = ms.Parameter(ops.zeros(4), requires_grad=False)

    def construct(self, x):
        ops.assign(self.average, off_in_graph_mode(x.mean(0), 0.1))
        return x


class Chaotic(nn.Cell):
    """Batch norms over two samples: one bit of rounding changes the output wholly."""

    def __init__(self, error):
        super().__init__()
        self.error = error
        blocks = [(nn.Dense(256, 256), nn.BatchNorm1d(256), nn.ReLU()) for _ in range(10)]
        self.layers = nn.SequentialCell(nn.Dense(4, 256), *(layer for block in blocks for layer in block))

    def construct(self, x):
        return self.layers(off_in_graph_mode(x, self.error))


class InPlainList(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = [ListAlias(), "no cell"]

    def construct(self, x):
        return self.layers[0](x)


class SumOfTuple(nn.Cell):
    def construct(self, pair):
        return pair[0] + pair[1]


class StepArgument(nn.Cell):
    step = 0

    def __call__(self, x):
        self.step += 1
        return super().__call__(x, self.step)

    def construct(self, x, step):
        return x * step


# These are right.


class Noisy(nn.Cell):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(p=0.02)
        self.normal = ops.StandardNormal()

    def construct(self, x):
        return self.drop(x) + self.normal(x.shape) + dropout(x, 0.5, self.training) * ops.rand(2, 1).mean()


class Shuffled(nn.Cell):
    """Random in a way for which there is no stub."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def construct(self, x):
        return self.inner(x) + ops.standard_laplace(x.shape)


class UnusedDraw(nn.Cell):
    def construct(self, x):
        return x if np.random.uniform(0, 1) < 0.0 else x * 2


class Nested(nn.Cell):
    def construct(self, x, scale):
        return {"scaled": [x * scale, None], "best": x.argmax(1), "size": x.shape[0], "name": "net"}


class ThroughNumpy(nn.Cell):
    def construct(self, x):
        return ms.Tensor(np.tanh(x.asnumpy()))


class FixedBatch(nn.Cell):
    def construct(self, x):
        return x.reshape(8)


class Tokens(nn.Cell):
    def __init__(self, vocabulary=50):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 4)

    def construct(self, tokens, x):
        return self.embedding(tokens).sum(1) * x


# These cannot be checked.


class NoKernel(nn.Cell):
    def construct(self, x):
        y = mint.nn.functional.gelu(x)  # here
        return y + 1


class NeverANumber(nn.Cell):
    def construct(self, x):
        return ops.sqrt(-x * x - 1)


class Nothing(nn.Cell):
    def construct(self, x):
        return None


class LongLoop(nn.Cell):
    def construct(self, x):
        if x.sum() > 100:  # never, but the compiler unrolls it
            for step in range(10**5):
                x = x * 1.1 + step
        return x


@ops.constexpr
def while_compiling(action):
    if ms.get_context("mode") == ms.GRAPH_MODE and action == "crash":
        ctypes.string_at(0)  # here
    if ms.get_context("mode") == ms.GRAPH_MODE and action == "hang":
        with open(os.environ["UT_COMPILE_PID_FILE"], "w") as file:  # noqa: PTH123
            file.write(str(os.getpid()))
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):  # no signal ends this wait
            ctypes.CDLL(None).pthread_mutex_lock(lock)
    return 1


class Deadly(nn.Cell):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def construct(self, x):
        print("the net's own output")
        return x * while_compiling(self.action if self.training else "")
