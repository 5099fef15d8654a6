"""Each emulated operator against PyTorch's, in values and gradients. MindSpore's own kernels are not
tried."""

import functools

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, ops
from torch.nn import functional as tf

from ms_pt_compare.backends.mindspore.emulation import patching
from tierkit.models.pytree import list_leaves, map_leaves

OPERATORS = patching.OPERATORS


class Floats(tuple):
    """The shape of a random tensor that gets a gradient, with values in (-2, 2)."""

    low, high = -2, 2

    def __new__(cls, *shape):
        return super().__new__(cls, shape)


class Fractions(Floats):
    low, high = 0.1, 0.9


class AboveOne(Floats):
    low, high = 1.2, 3


def split_keys(table):
    return {name: value for names, value in table.items() for name in names.split()}


X, VECTOR, IMAGE, SQUARE = Floats(3, 4), Floats(4), Floats(2, 4, 7, 6), Floats(4, 4)
IDS, MASK = np.array([2, 0, 2]), np.arange(12).reshape(3, 4) % 3 == 0
INDEX, COUNTS = np.array([[0, 2, 1], [3, 1, 0]]), np.array([[1, 6], [3, 4]])
SPATIAL = {1: (2, 4, 9), 2: (2, 4, 7, 6), 3: (2, 4, 5, 4, 6)}

# By the last part of the operator's name: lists of arguments, which end in a dict of keywords if they have
# any.
ARGUMENTS = split_keys(
    {
        "acos arccos asin arcsin log2 log10 log_ erfinv_": [(Fractions(3, 4),)],
        "log exp sqrt rsqrt sin cos": [(COUNTS,), (Fractions(3, 4),)],
        "acosh arccosh": [(AboveOne(3, 4),)],
        "asinh arcsinh atan arctan exp2 frac isneginf clone zeros_like ones_like zero_": [(X,)],
        "floor_ sign_ sigmoid_ tanh_ relu_ relu relu6 silu logsigmoid mish": [(X,)],
        "bitwise_and bitwise_or bitwise_xor": [(COUNTS, COUNTS.T.copy()), (MASK, ~MASK)],
        "atan2 arctan2 logaddexp l1_loss mse_loss": [(X, X)],
        "interpolate": [
            (Floats(2, 4, 9), {"size": 13, "mode": "linear"}),
            (IMAGE, {"size": (10, 4), "mode": "bicubic", "align_corners": False}),
            (IMAGE, {"size": (3, 9), "mode": "bilinear", "align_corners": True}),
            (IMAGE, {"scale_factor": 2.0, "mode": "nearest"}),
        ],
        "dot outer": [(VECTOR, VECTOR)],
        "argmax argmin": [(X,), (X, 1, True)],
        "argsort sort": [(X,), (X, {"dim": 0, "descending": True})],
        "var std": [(X,), (IMAGE, (1, 2), {"correction": 0, "keepdim": True})],
        "addmm addmm_": [(X, X, SQUARE, {"beta": 0.5, "alpha": 2})],
        "index_add index_add_": [(X, 0, IDS, X, {"alpha": 2})],
        "scatter scatter_": [(X, 1, INDEX, Floats(2, 3)), (X, 1, INDEX, 3.0)],
        "scatter_add scatter_add_": [(X, 1, INDEX % 2, Floats(2, 3))],
        "full_like fill_ fill_diagonal_": [(X, 2.5)],
        "dropout dropout2d": [(IMAGE, 0.5, False), (IMAGE, 1.0)],
        **{
            f"conv{rank}d": [
                (Floats(*shape), Floats(6, 2, *(3,) * rank), Floats(6), 2, 1, 1, 2),
                (Floats(*shape), Floats(3, 4, *(2,) * rank), None, 1, "same", 2),
            ]
            for rank, shape in SPATIAL.items()
        },
        **{
            f"conv_transpose{rank}d": [(Floats(*shape), Floats(4, 3, *(3,) * rank), Floats(6), 2, 1, 1, 2, 2)]
            for rank, shape in SPATIAL.items()
        },
        **{
            f"avg_pool{rank}d": [
                (Floats(*shape), 2),
                (Floats(*shape), 3, 2, 1, True),
                (Floats(*shape), 3, 2, 1, True, False),
            ]
            for rank, shape in SPATIAL.items()
        },
        **{
            f"max_pool{rank}d": [(Floats(*shape), 2), (Floats(*shape), 3, 2, 1, 1, True)]
            for rank, shape in SPATIAL.items()
        },
        **{
            f"adaptive_avg_pool{rank}d": [(Floats(*shape), 3), (Floats(*shape[1:]), 1)]
            for rank, shape in SPATIAL.items()
        },
        "__call__": [(None, IMAGE, Floats(6, 4, 3, 3), None, (2, 2), (1, 1), (1, 1), 1)],
        "__getitem__": [(Floats(3, 4, 2), (MASK, slice(None))), (Floats(2, 3, 4), (..., MASK))],
        "div": [(COUNTS, -2, {"rounding_mode": "trunc"}), (X, 0.5, {"rounding_mode": "floor"})],
        "arange": [(5,), (1, 7, 2), (0, 1, 0.25)],
        "linspace": [(0, 1, 5)],
        "full": [((2, 3), 1.5), ((2,), 7), ((2,), True)],
        "new_full": [(X, (2, 3), 1)],
        "bitwise_not": [(COUNTS,), (MASK,)],
        "mm": [(X, SQUARE)],
        "mv": [(X, VECTOR)],
        "addcdiv": [(X, X, AboveOne(3, 4), {"value": 2})],
        "baddbmm": [(VECTOR, Floats(2, 3, 5), Floats(2, 5, 4), {"alpha": 0.5})],
        "cumsum": [(X, 1), (MASK, 0)],
        "logsumexp": [(X, 1), (IMAGE, (1, 3), True)],
        "norm": [(X,), (X, 1, 0), (X, np.inf, 1, True)],
        "vector_norm": [(X, 3, 1)],
        "normalize": [(X,), (IMAGE, 1.0, -1)],
        "count_nonzero": [(INDEX, 1)],
        "bincount": [(IDS,)],
        "histc": [(INDEX.astype(np.float32), 4, 0, 3)],
        "einsum": [
            ("bchw,bdhw->bcd", IMAGE, IMAGE),
            ("...ij,jk", Floats(2, 3, 4), SQUARE),
            ("ii->i", SQUARE),
            ("i,j->ji", VECTOR, Floats(3)),
            ("ab,bc,cd->a", X, SQUARE, SQUARE),
            ("bi,bi->", Floats(1, 4), X),
        ],
        "stack": [([X, X], -1)],
        "index_select": [(X, 1, IDS)],
        "take": [(X, INDEX)],
        "roll": [(X, 1), (IMAGE, (1, -2), (2, 3))],
        "repeat": [(X, 2, 1, 3), (X, (1, 2))],
        "repeat_interleave": [(X, 2), (X, IDS, 0)],
        "tril": [(IMAGE, -1), (MASK,)],
        "diag": [(X, 1), (VECTOR, -1)],
        "trace": [(SQUARE,)],
        "where": [(MASK,), (MASK, X, VECTOR), (MASK, 1, X)],
        "nonzero": [(MASK,), (MASK, {"as_tuple": True})],
        "topk": [(X, 2), (X, 2, 0, False)],
        "embedding": [(INDEX, SQUARE), (INDEX, SQUARE, 1)],
        "one_hot": [(IDS,), (INDEX, 6)],
        "pad": [
            (X, (1, -1, 0, 2), "constant", 3.0),
            *((IMAGE, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        ],
        "masked_fill_": [(X, MASK, -1.0)],
        "masked_scatter_": [(X, MASK, SQUARE)],
        "index_copy_": [(X, 0, IDS[:2], Floats(2, 4))],
        "index_fill_": [(X, 1, IDS, 2.0)],
        "index_put_": [(X, (IDS, IDS), Floats(3), True)],
        "clamp_": [(X, -1, 1), (X, {"min": 0})],
        "unfold": [(IMAGE, (3, 2), 2, 1, 2)],
        "fold": [(Floats(2, 8, 9), (4, 4), 2, 1, 1, 2)],
        "log_softmax": [(X, 0)],
        "nll_loss": [(X, IDS, None, 0)],
        "cross_entropy": [
            (X, IDS),
            (X, IDS, np.float32([1, 2, 3, 4]), 0, "mean"),
            (X, IDS, {"label_smoothing": 0.1, "reduction": "none"}),
            (X, Fractions(3, 4)),
        ],
        "kl_div": [(X, Fractions(3, 4), {"reduction": "batchmean"})],
        "gelu": [(X,), (X, {"approximate": "tanh"})],
        "leaky_relu": [(X,), (X, 0.2, True)],
        "elu": [(X, 0.5)],
        "hardtanh": [(X,)],
        "threshold": [(X, 0.5, 3)],
        "softplus": [(X,), (X, 2, 1)],
        "layer_norm": [(IMAGE, (7, 6), Floats(7, 6), Floats(7, 6), 0.1), (X, (4,))],
        "batch_norm": [
            (IMAGE, None, None, VECTOR, VECTOR, True),
            (X, np.float32([1, 2, 3, 4]), np.float32([4, 3, 2, 1])),
        ],
        "rms_norm": [(X, VECTOR, 0.1)],
        "swiglu": [(X,)],
        "rotary_position_embedding": [(IMAGE, Floats(7, 6), Floats(7, 6), mode) for mode in (0, 1)],
        "unique": [(INDEX,), (INDEX % 2, True, True, True), (INDEX % 2, {"dim": 1, "return_inverse": True})],
        "speed_fusion_attention": [
            (Floats(2, 3, 8), Floats(2, 4, 4), Floats(2, 4, 4), 2, "BSH", {"atten_mask": MASK, "scale": 0.3})
        ],
        "flash_attention_score": [
            (Floats(2, 3, 8), Floats(2, 4, 4), Floats(2, 4, 4), 2, {"attn_mask": MASK, "scalar_value": 0.3})
        ],
    }
)
IMAGE_CELLS = split_keys(
    {
        "Conv2d": [(4, 6, 3, 2, 1), (4, 4, 3, 1, 1, 1, 2, True, "reflect")],
        "ConvTranspose2d": [(4, 2, 3, 2, 1, 1)],
        "AvgPool2d": [(3, 2, 1)],
        "MaxPool2d": [(3, 2, 1)],
        "BatchNorm2d": [(4, 0.1)],
        "LayerNorm": [((6,), 0.1)],
        "Unfold": [(2,)],
        "LogSoftmax": [(1,)],
        "GELU ReLU6 LogSigmoid Dropout Dropout2d": [()],
    }
)
CELLS = split_keys(
    {
        **{name: [(settings, (IMAGE,)) for settings in cases] for name, cases in IMAGE_CELLS.items()},
        **{f"Conv{rank}d": [((4, 6, 3, 2, 1), (Floats(*SPATIAL[rank]),))] for rank in (1, 3)},
        **{f"BatchNorm{rank}d": [((4,), (Floats(*SPATIAL[rank]),))] for rank in (1, 3)},
        "CrossEntropyLoss NLLLoss": [((), (X, IDS))],
        "MSELoss L1Loss": [((), (X, X))],
        "Embedding": [((5, 3, 1), (INDEX,))],
    }
)
# The arguments of each random operator, with the mean and the standard deviation of its result.
ZEROS, SIZE = np.zeros(20_000, np.float32), (20_000,)
DISTRIBUTIONS = {
    "rand": (SIZE, 0.5, 12**-0.5),
    "rand_like": ((ZEROS,), 0.5, 12**-0.5),
    "uniform": ((ZEROS, 1, 3), 2, 3**-0.5),
    "uniform_": ((ZEROS, 1, 3), 2, 3**-0.5),
    "randn": ((SIZE,), 0, 1),
    "randn_like": ((ZEROS,), 0, 1),
    "normal": ((1, 2, SIZE), 1, 2),
    "normal_": ((ZEROS, 1, 2), 1, 2),
    "exponential_": ((ZEROS, 2), 0.5, 0.5),
    "randint": ((1, 3, SIZE), 1.5, 0.5),
    "randint_like": ((ZEROS, 2), 0.5, 0.5),
    "bernoulli": ((ZEROS + 0.2,), 0.2, 0.4),
    "bernoulli_": ((ZEROS, 0.2), 0.2, 0.4),
    "multinomial": ((np.float32([4, 1]), 20_000, True), 0.2, 0.4),
    "randperm": ((3,), 1, (2 / 3) ** 0.5),
}


def rotate_pairs(x, cos, sin, mode):
    first, second = (x[..., ::2], x[..., 1::2]) if mode else x.chunk(2, -1)
    return x * cos + torch.stack([-second, first], -1 if mode else -2).flatten(-2) * sin


def compute_attention(query, key, value, head_count, attn_mask, scalar_value):
    heads = [item.unflatten(-1, (-1, 4)).transpose(1, 2) for item in (query, key, value)]
    output = tf.scaled_dot_product_attention(*heads, ~attn_mask, scale=scalar_value, enable_gqa=True)
    return output.transpose(1, 2).flatten(2)


REFERENCES = {
    "ops.rms_norm": lambda x, gamma, eps: (
        tf.rms_norm(x, gamma.shape, gamma, eps),
        (x.square().mean(-1, True) + eps).rsqrt(),
    ),
    "ops.swiglu": lambda x: tf.silu(x[:, :2]) * x[:, 2:],
    "ops.rotary_position_embedding": rotate_pairs,
    "ops.flash_attention_score": compute_attention,
    "ops.speed_fusion_attention": lambda *args, atten_mask, scale: compute_attention(
        *args[:4], atten_mask, scale
    ),
    "ops.auto_generate.FlashAttentionScore.__call__": lambda _, *args: compute_attention(
        *args[:3], 2, args[-1], 0.3
    ),
    "ops.auto_generate.Conv2DExt.__call__": lambda _, *args: tf.conv2d(*args),
    "ops.embedding": tf.embedding,
    "mint.nn.functional.cross_entropy": lambda x, target, weight=None, index=-100, *_, **options: (
        tf.cross_entropy(x, target, weight, ignore_index=index, **options)
    ),
    "mint.nn.functional.nll_loss": lambda x, target, weight, index: tf.nll_loss(
        x, target, weight, ignore_index=index
    ),
}


def find_reference(name):
    path = name.replace("mint.", "").replace("ops.", "")
    return REFERENCES.get(name) or functools.reduce(getattr, path.split("."), torch)


def list_argument_sets(name):
    if "FlashAttentionScore" in name:
        primitive = ops.auto_generate.FlashAttentionScore(2, scale_value=0.3)
        return [(primitive, Floats(2, 3, 8), Floats(2, 4, 4), Floats(2, 4, 4), None, None, None, MASK)]
    if name == "Tensor.where":
        return [(X, MASK, VECTOR)]
    return [(X,), (X, 1, 0)] if name == "mint.linalg.norm" else ARGUMENTS[name.rpartition(".")[2]]


def assert_same_results(emulation, reference, arguments, seed):
    generator = np.random.default_rng(seed)
    arrays = [
        generator.uniform(item.low, item.high, item).astype("f") for item in list_leaves(arguments, Floats)
    ]

    def call_function(function, tensors, create_tensor):
        remaining = iter(tensors)
        values = map_leaves(
            map_leaves(arguments, np.ndarray, create_tensor), Floats, lambda _: next(remaining) * 1
        )
        return function(*values[:-1], **values[-1]) if isinstance(values[-1], dict) else function(*values)

    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = list_leaves(call_function(reference, leaves, torch.tensor))
    actual = list_leaves(call_function(emulation, map(ms.Tensor, arrays), ms.Tensor), ms.Tensor)
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.tensor(one.asnumpy()), other, rtol=1e-4, atol=1e-4)
    if leaves and expected[0].requires_grad:
        factors = generator.standard_normal(expected[0].shape).astype("f")

        def compute_loss(*tensors):
            return (list_leaves(call_function(emulation, tensors, ms.Tensor))[0] * ms.Tensor(factors)).sum()

        gradients = ms.grad(compute_loss, tuple(range(len(arrays))))(*map(ms.Tensor, arrays))
        expected_gradients = torch.autograd.grad(
            expected[0], leaves, torch.tensor(factors), materialize_grads=True
        )
        for one, other in zip(list_leaves(gradients), expected_gradients, strict=True):
            np.testing.assert_allclose(one.asnumpy(), other.numpy(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "name", [name for name in OPERATORS if name.rpartition(".")[2] not in {"construct", *DISTRIBUTIONS}]
)
def test_values_and_gradients(name):
    for arguments in list_argument_sets(name):
        for seed in range(3):
            assert_same_results(OPERATORS[name], find_reference(name), arguments, seed)


@pytest.mark.parametrize("name", [name for name in OPERATORS if name.endswith(".construct")])
def test_cell(name):
    class_name = name.split(".")[2]
    for settings, inputs in CELLS[class_name]:
        cell, module = getattr(mint.nn, class_name)(*settings), getattr(torch.nn, class_name)(*settings)
        for is_training in (False, True)[: 1 if "Dropout" in class_name else 2]:
            for key, value in module.state_dict().items():
                ops.assign(getattr(cell, key), ms.Tensor(value.numpy(), getattr(cell, key).dtype))
            emulation = functools.partial(OPERATORS[name], cell.set_train(is_training))
            assert_same_results(emulation, module.train(is_training), inputs, 0)


@pytest.mark.parametrize("name", [name for name in OPERATORS if name.rpartition(".")[2] in DISTRIBUTIONS])
def test_distribution(name):
    np.random.seed(0)
    arguments, mean, deviation = DISTRIBUTIONS[name.rpartition(".")[2]]
    values = OPERATORS[name](
        *map_leaves(arguments, np.ndarray, lambda array: ms.Tensor(array.copy()))
    ).asnumpy()
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.05)


# The last three have cases that MindSpore's signatures lack on any device.
NOT_CALLED = ("construct", "__call__", "ops.einsum", "ops.where", "leaky_relu")


@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.endswith(NOT_CALLED)])
def test_a_missing_kernel_leads_to_the_emulation(name):
    """MindSpore reports a missing kernel in many ways."""
    distribution = DISTRIBUTIONS.get(name.rpartition(".")[2])
    with patching.get_emulator().set_enabled(True):
        function = functools.reduce(lambda parent, child: getattr(parent, child, None), name.split("."), ms)
        if function is None:
            pytest.skip("this release of MindSpore has no such operator")
        for arguments in distribution[:1] if distribution else list_argument_sets(name):
            arrays = map_leaves(arguments, Floats, lambda item: np.full(item, item.high, np.float32))
            *args, last = map_leaves(arrays, np.ndarray, lambda array: ms.Tensor(array.copy()))
            result = function(*args, **last) if isinstance(last, dict) else function(*args, last)
            assert list_leaves(result)[0].asnumpy().size
