# ruff: noqa: E501
"""The known ways in which a port goes wrong, one at a time, and their right counterparts."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn, ops
from small_nets import IMAGE, Original, Port, get_only_fault, list_fault_paths, wrap_layers
from torch import nn as tn
from torch.nn import functional as tf

from ms_pt_compare import compare

ODD = (2, 4, 7, 7)
SEQUENCE = (2, 4, 8)


def padded(layer_class, *args, **kwargs):
    return layer_class(*args, pad_mode="pad", **kwargs)


# name: (port, original, shape, words of the cause, words of the fix or None)
WRONG_LAYERS = {
    "strided same": (lambda: nn.Conv2d(4, 4, 3, 2), lambda: tn.Conv2d(4, 4, 3, 2, 1, bias=False), IMAGE, "same", 'pad_mode="pad", padding=1'),
    "strided same, hidden": (lambda: nn.Conv2d(4, 4, 3, 2), lambda: tn.Conv2d(4, 4, 3, 2, 1, bias=False), ODD, "same", "padding=1"),
    "strided same 1d": (lambda: nn.Conv1d(4, 4, 3, 2), lambda: tn.Conv1d(4, 4, 3, 2, 1, bias=False), SEQUENCE, "same", "padding=1"),
    "no bias": (lambda: nn.Conv2d(4, 4, 1), lambda: tn.Conv2d(4, 4, 1), IMAGE, "no bias", "has_bias=True"),
    "extra bias": (lambda: nn.Dense(8, 3), lambda: tn.Linear(8, 3, bias=False), IMAGE, "has a bias", "has_bias=False"),
    "reflect": (lambda: padded(nn.Conv2d, 4, 4, 3, padding=1), lambda: tn.Conv2d(4, 4, 3, 1, 1, bias=False, padding_mode="reflect"), IMAGE, "padding_mode", "ReflectionPad2d"),
    "transpose same": (lambda: nn.Conv2dTranspose(4, 4, 3, 2), lambda: tn.ConvTranspose2d(4, 4, 3, 2, 1, 1, bias=False), IMAGE, "padding", "padding=(1, 0, 1, 0)"),
    "output_padding": (lambda: padded(nn.Conv2dTranspose, 4, 4, 3, 2, padding=1, output_padding=1), lambda: tn.ConvTranspose2d(4, 4, 3, 2, 1, 1, bias=False), IMAGE, "appends zeros", "padding=(1, 0, 1, 0)"),
    "transpose default": (lambda: nn.Conv2dTranspose(4, 4, 3, 2), lambda: tn.ConvTranspose2d(4, 4, 3, 2, bias=False), IMAGE, "padding", "valid"),
    "pads by default": (lambda: nn.Conv2d(4, 4, 3), lambda: tn.Conv2d(4, 4, 3, bias=False), IMAGE, "padding", 'pad_mode="valid"'),
    "padding order": (lambda: padded(nn.Conv2d, 4, 4, 3, padding=(1, 2, 1, 2)), lambda: tn.Conv2d(4, 4, 3, 1, (1, 2), bias=False), IMAGE, "padding", "(1, 1, 2, 2)"),
    "kernel size": (lambda: nn.Conv2d(4, 4, 5), lambda: tn.Conv2d(4, 4, 3, 1, 1, bias=False), IMAGE, "kernel_size", "kernel_size=3"),
    "dilation": (lambda: nn.Conv2d(4, 4, 3), lambda: tn.Conv2d(4, 4, 3, 1, 2, 2, bias=False), IMAGE, "dilation", "dilation=2"),
    "groups": (lambda: nn.Conv2d(4, 4, 3), lambda: tn.Conv2d(4, 4, 3, 1, 1, groups=4, bias=False), IMAGE, "groups", "group=4"),
    "max pool same": (lambda: nn.MaxPool2d(3, 2, "same"), lambda: tn.MaxPool2d(3, 2, 1), IMAGE, "same", 'pad_mode="pad", padding=1'),
    "avg pool same": (lambda: nn.AvgPool2d(3, 1, "same"), lambda: tn.AvgPool2d(3, 1, 1), IMAGE, "count_include_pad", 'pad_mode="pad"'),
    "max pool stride": (lambda: nn.MaxPool2d(2), lambda: tn.MaxPool2d(2), IMAGE, "stride", "stride=2"),
    "avg pool stride": (lambda: nn.AvgPool2d(2), lambda: tn.AvgPool2d(2), IMAGE, "stride", "stride=2"),
    "ceil_mode, hidden": (lambda: nn.MaxPool2d(2, 2), lambda: tn.MaxPool2d(2, 2, ceil_mode=True), IMAGE, "ceil_mode", "ceil_mode=True"),
    "max for avg": (lambda: nn.MaxPool2d(2, 2), lambda: tn.AvgPool2d(2), IMAGE, "AvgPool2d", "nn.AvgPool2d("),
    "momentum": (lambda: nn.BatchNorm2d(4, momentum=0.1), lambda: tn.BatchNorm2d(4), IMAGE, "momentum", "momentum=0.9"),
    "batch norm eps": (lambda: nn.BatchNorm2d(4), lambda: tn.BatchNorm2d(4, 1e-6), IMAGE, "eps is 1e-5 here and 1e-6", "eps=1e-6"),
    "no running statistics": (lambda: nn.BatchNorm2d(4, use_batch_statistics=False), lambda: tn.BatchNorm2d(4, track_running_stats=False), IMAGE, "statistics", "use_batch_statistics=True"),
    "layer norm eps": (lambda: nn.LayerNorm((8,)), lambda: tn.LayerNorm(8), IMAGE, "eps", "epsilon=1e-5"),
    "layer norm axes": (lambda: nn.LayerNorm((8, 8), begin_params_axis=2, epsilon=1e-5), lambda: tn.LayerNorm((8, 8)), IMAGE, "begin_norm_axis", "begin_norm_axis=2"),
    "layer norm raises": (lambda: nn.LayerNorm((8, 8), epsilon=1e-5), lambda: tn.LayerNorm((8, 8)), IMAGE, "begin_norm_axis", "begin_norm_axis=2"),
    "group count": (lambda: nn.GroupNorm(1, 4), lambda: tn.GroupNorm(2, 4), IMAGE, "num_groups", "num_groups=2"),
    "gelu": (nn.GELU, tn.GELU, IMAGE, "tanh", "approximate=False"),
    "gelu, function": (nn.GELU, lambda: Original(lambda _, x: tf.gelu(x)), IMAGE, "tanh", "approximate=False"),
    "fast gelu": (nn.FastGelu, tn.GELU, IMAGE, "FastGelu", "nn.GELU(approximate=False)"),
    "slope": (nn.LeakyReLU, tn.LeakyReLU, IMAGE, "slope", "alpha=0.01"),
    "relu6, hidden": (nn.ReLU, tn.ReLU6, IMAGE, "ReLU6", "nn.ReLU6()"),
    "rrelu": (nn.RReLU, tn.RReLU, IMAGE, "random", "nn.LeakyReLU(alpha=0.229"),
    "log sigmoid": (nn.LogSigmoid, tn.LogSigmoid, IMAGE, "overflows", "softplus"),
    "softmax axis": (nn.Softmax, tn.Softmax, IMAGE, "axis", "axis=1"),
    "keep_prob": (lambda: nn.Dropout(0.1), lambda: tn.Dropout(0.1), IMAGE, "drops 90%", "p=0.1"),
    "bicubic": (lambda: nn.Upsample((12, 12), mode="bicubic"), lambda: tn.Upsample((12, 12), mode="bicubic"), IMAGE, "bicubic", None),
    "fractional scale": (lambda: nn.Upsample(None, 1.7, "bilinear", recompute_scale_factor=True), lambda: tn.Upsample(None, 1.7, "bilinear"), IMAGE, "fractional", None),
    "align_corners": (lambda: nn.Upsample((12, 12), None, "bilinear", True), lambda: tn.Upsample((12, 12), None, "bilinear"), IMAGE, "align_corners", "align_corners=False"),
    "pad order": (lambda: nn.ZeroPad2d((0, 1, 1, 0)), lambda: tn.ZeroPad2d((1, 0, 0, 1)), IMAGE, "padding", "(1, 0, 0, 1)"),
    "batch_first": (lambda: nn.LSTM(8, 5), lambda: tn.LSTM(8, 5, batch_first=True), SEQUENCE, "batch_first", "batch_first=True"),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", WRONG_LAYERS)
def test_a_wrong_layer_gets_its_cause_and_a_confirmed_fix(name):
    port, original, shape, cause, fix = WRONG_LAYERS[name]
    fault = get_only_fault(wrap_layers(port(), original(), shape), "part")
    assert fault.pt_layer == "part"
    assert cause in fault.cause
    assert fault.confirmed == (fix is not None)
    assert (fix or "") in (fault.fix or "")


def alias_updated(x):
    y = x * 1
    z = y
    z += 1
    return y


def slice_updated(x):
    y = x * 1
    y[0].mul_(0)
    return y


WRONG_CODE = {
    "gelu": (ops.GeLU(), tf.gelu, "tanh form"),
    "slope": (ops.leaky_relu, tf.leaky_relu, "0.2"),
    "dropout in eval": (lambda x: ops.Dropout(0.1)(x)[0], lambda x: tf.dropout(x, 0.1, False), "random"),
    "bicubic": (lambda x: ops.interpolate(x, (12, 12), mode="bicubic"), lambda x: tf.interpolate(x, (12, 12), mode="bicubic"), "upsample"),
    "pixel centres": (lambda x: ops.ResizeBilinearV2()(x, (12, 12)), lambda x: tf.interpolate(x, (12, 12), mode="bilinear"), "half_pixel_centers"),
    "depth to space": (lambda x: ops.DepthToSpace(2)(x.reshape(1, 8, 8, 8)), lambda x: tf.pixel_shuffle(x.reshape(1, 8, 8, 8), 2), "PixelShuffle"),
    "pad order": (lambda x: nn.Pad(((0, 0), (0, 0), (1, 0), (0, 1)))(x), lambda x: tf.pad(x, (1, 0, 0, 1)), "pad"),
    "std": (lambda x: x.std(-1), lambda x: x.std(-1), "ddof=1"),
    "var": (lambda x: ops.var(x, -1), lambda x: x.var(-1), "ddof=1"),
    "index first": (ops.ArgMaxWithValue(1), lambda x: tuple(torch.max(x, 1)), "max"),
    "interleave": (lambda x: x.repeat_interleave(2, 1), lambda x: x.repeat(1, 2, 1, 1), "tile"),
    "transpose": (lambda x: ops.transpose(x[0, 0], (0, 1)), lambda x: torch.transpose(x[0, 0], 0, 1), "order"),
    "normalize axis": (ops.L2Normalize(), tf.normalize, "L2Normalize"),
    "normalize eps": (ops.L2Normalize(1), tf.normalize, "L2Normalize"),
    "matrix norm": (lambda x: ops.norm(x[0, 0], 2), lambda x: torch.norm(x[0, 0], 2), "spectral"),
    "meshgrid": (lambda x: ops.meshgrid(x[0, 0, 0], x[0, 0, 1])[0], lambda x: torch.meshgrid(x[0, 0, 0], x[0, 0, 1], indexing="ij")[0], "'ij'"),
    "unique": (lambda x: ops.unique(x.flatten())[0], torch.unique, "sort"),
    "alias": (alias_updated, alias_updated, "add"),
    "slice": (slice_updated, slice_updated, "slice"),
    "empty mean": (lambda x: x + mint.mean(x[:0]), lambda x: x + x[:0].mean(), ""),
    "pool stride": (lambda x: ops.avg_pool2d(x, 2), lambda x: tf.avg_pool2d(x, 2), "stride"),
    "flatten": (lambda x: ops.flatten(x), torch.flatten, "flatten"),
    "max has no indices": (lambda x: x.max(axis=1)[0], lambda x: x.max(1)[0], "indices"),
    "global argmax": (lambda x: ops.Argmax()(x), torch.argmax, "argmax"),
    "gather": (lambda x: ops.gather(x, (x > 0).int(), 1), lambda x: torch.gather(x, 1, (x > 0).long()), "gather_elements"),
    "split": (lambda x: ops.Split(-1, 2)(x)[0], lambda x: torch.split(x, 2, -1)[0], "pieces"),
    "scale": (lambda x: x / 8, lambda x: x / 8**0.5, "0.3536 times"),
}  # fmt: skip


@pytest.mark.parametrize("name", WRONG_CODE)
def test_wrong_code_is_placed_in_its_cell(name):
    port, original, cause = WRONG_CODE[name]
    result = wrap_layers(port, original)
    assert set(list_fault_paths(result)) == {"part"}, result
    assert cause in result.faults[0].cause


RIGHT = {
    "dense": (lambda: nn.Dense(8, 3), lambda: tn.Linear(8, 3), IMAGE),
    "mint linear": (lambda: mint.nn.Linear(8, 3), lambda: tn.Linear(8, 3), IMAGE),
    "dense with activation": (lambda: nn.Dense(8, 3, activation="relu"), lambda: tn.Sequential(tn.Linear(8, 3), tn.ReLU()), IMAGE),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, has_bias=True), lambda: tn.Conv1d(4, 6, 3, padding=1), SEQUENCE),
    "conv3d": (lambda: nn.Conv3d(4, 2, 3), lambda: tn.Conv3d(4, 2, 3, padding=1, bias=False), (1, 4, 4, 4, 4)),
    "even kernel": (lambda: nn.Conv2d(4, 4, 2), lambda: tn.Conv2d(4, 4, 2, padding="same", bias=False), IMAGE),
    "patches": (lambda: nn.Conv2d(4, 4, 4, 4), lambda: tn.Conv2d(4, 4, 4, 4, bias=False), IMAGE),
    "reflection outside": (lambda: nn.SequentialCell(nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3, 1, "valid")), lambda: tn.Conv2d(4, 4, 3, 1, 1, bias=False, padding_mode="reflect"), IMAGE),
    "zeros before a pool of positives": (lambda: nn.SequentialCell(nn.ReLU(), nn.ZeroPad2d(1), nn.MaxPool2d(3, 2)), lambda: tn.Sequential(tn.ReLU(), tn.MaxPool2d(3, 2, 1)), IMAGE),
    "pool before relu": (lambda: nn.SequentialCell(nn.MaxPool2d(2, 2), nn.ReLU()), lambda: tn.Sequential(tn.ReLU(inplace=True), tn.MaxPool2d(2)), IMAGE),
    "transpose k4 same": (lambda: nn.Conv2dTranspose(4, 2, 4, 2), lambda: tn.ConvTranspose2d(4, 2, 4, 2, 1, bias=False), IMAGE),
    "transpose 1d": (lambda: padded(nn.Conv1dTranspose, 4, 2, 4, 2, padding=1), lambda: tn.ConvTranspose1d(4, 2, 4, 2, 1, bias=False), SEQUENCE),
    "batch norm 1d": (lambda: nn.BatchNorm1d(4), lambda: tn.BatchNorm1d(4), SEQUENCE),
    "batch norm 3d": (lambda: nn.BatchNorm3d(4), lambda: tn.BatchNorm3d(4), (2, 4, 2, 2, 2)),
    "no affine": (lambda: nn.BatchNorm2d(4, affine=False), lambda: tn.BatchNorm2d(4, affine=False), IMAGE),
    "batch statistics": (lambda: nn.BatchNorm2d(4, use_batch_statistics=True), lambda: tn.BatchNorm2d(4, track_running_stats=False), IMAGE),
    "group norm": (lambda: mint.nn.GroupNorm(2, 4), lambda: tn.GroupNorm(2, 4), IMAGE),
    "instance norm": (lambda: nn.GroupNorm(4, 4, affine=False), lambda: tn.InstanceNorm2d(4), IMAGE),
    "lstm": (lambda: nn.LSTM(8, 5, 2, bidirectional=True), lambda: tn.LSTM(8, 5, 2, bidirectional=True), SEQUENCE),
    "gru": (lambda: nn.GRU(8, 5, batch_first=True), lambda: tn.GRU(8, 5, batch_first=True), SEQUENCE),
    "rnn": (lambda: nn.RNN(8, 5), lambda: tn.RNN(8, 5), SEQUENCE),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True), lambda: tn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True), SEQUENCE),
    "prelu": (lambda: nn.PReLU(4), lambda: tn.PReLU(4), IMAGE),
    **{target: (getattr(nn, target), getattr(tn, reference), IMAGE) for target, reference in {"HSigmoid": "Hardsigmoid", "HSwish": "Hardswish", "SeLU": "SELU"}.items()},
    **{name: (getattr(nn, name), getattr(tn, name), IMAGE) for name in ("SiLU", "Mish", "ReLU6", "Sigmoid", "Tanh", "ELU", "CELU", "Hardtanh", "Softsign", "Tanhshrink", "GLU", "Flatten", "Identity")},
    "log softmax": (lambda: nn.LogSoftmax(3), lambda: tn.LogSoftmax(-1), IMAGE),
    "softplus": (lambda: ops.softplus, tn.Softplus, IMAGE),
    "noisy tanh": (lambda: lambda x: ops.tanh(4 * x), lambda: lambda x: torch.tanh(4 * x), IMAGE),
    "norm of a large mean": (lambda: Port(lambda s, x: s.norm(x + 100), norm=nn.LayerNorm((8,), epsilon=1e-5)), lambda: Original(lambda s, x: s.norm(x + 100), norm=tn.LayerNorm(8)), IMAGE),
    "ceil_mode": (lambda: nn.AvgPool2d(3, 2, "pad", 1, True, False), lambda: tn.AvgPool2d(3, 2, 1, True, False), IMAGE),
    "max pool 1d": (lambda: nn.MaxPool1d(3, 2, "pad", 1), lambda: tn.MaxPool1d(3, 2, 1), SEQUENCE),
    "adaptive": (lambda: nn.AdaptiveAvgPool2d(3), lambda: tn.AdaptiveAvgPool2d(3), IMAGE),
    "adaptive max": (lambda: nn.AdaptiveMaxPool2d(2), lambda: tn.AdaptiveMaxPool2d(2), IMAGE),
    "bilinear": (lambda: nn.Upsample((16, 16), mode="bilinear"), lambda: tn.Upsample((16, 16), mode="bilinear"), IMAGE),
    "values and indices": (lambda: lambda x: ops.sort(x, 1), lambda: lambda x: torch.sort(x, 1), IMAGE),
    "dropout": (lambda: nn.Dropout(keep_prob=0.7), lambda: tn.Dropout(0.3), IMAGE),
    "channel dropout": (lambda: nn.Dropout2d(0.3), lambda: tn.Dropout2d(0.3), IMAGE),
    "dropout as a function": (lambda: lambda x: ops.dropout(x, 0.3, False), lambda: lambda x: tf.dropout(x, 0.3, False), IMAGE),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_port_matches(name):
    port, original, shape = RIGHT[name]
    assert wrap_layers(port(), original(), shape)


def test_zeros_before_a_max_pool_are_named():
    port = nn.SequentialCell(nn.Pad(((0, 0), (0, 0), (1, 1), (1, 1))), nn.MaxPool2d(3, 2))
    fault = get_only_fault(wrap_layers(port, tn.MaxPool2d(3, 2, 1)), "part.1")
    assert (fault.fix, fault.confirmed) == ('remove part.0, and use pad_mode="pad", padding=1', True)


@pytest.mark.parametrize(
    ("port", "original"),
    [(nn.SmoothL1Loss, tn.SmoothL1Loss), (nn.SoftmaxCrossEntropyWithLogits, tn.CrossEntropyLoss)],
)
def test_a_loss_that_is_not_reduced(port, original):
    nets = (
        Port(lambda s, x, y: s.loss(x, y), loss=port()),
        Original(lambda s, x, y: s.loss(x, y), loss=original()),
    )
    fault = get_only_fault(compare(*nets, [[4, 3], [4, 3]]), "loss")
    assert 'reduction="mean"' in fault.fix
    assert fault.confirmed


def test_bce_clamps_otherwise():
    nets = (
        Port(lambda s, x, y: s.loss(x, y), loss=nn.BCELoss()),
        Original(lambda s, x, y: s.loss(x, y), loss=tn.BCELoss()),
    )
    fault = get_only_fault(compare(*nets, inputs=[np.float32([0, 1, 0.5]), np.float32([1, 0, 1])]), "loss")
    assert "clamps" in fault.cause


def test_relu_swallows_nan():
    result = compare(
        nn.SequentialCell(nn.ReLU()), tn.Sequential(tn.ReLU()), inputs=np.float32([[np.nan, 1, -1]] * 16)
    )
    assert "NaN" in get_only_fault(result, "0").cause


def test_nan_that_only_the_port_swallows_is_not_hidden_by_fallback_inputs():
    swallowed = wrap_layers(lambda x: ops.relu(x.sqrt()), lambda x: x.sqrt().relu())
    assert swallowed.verdict == "inconclusive"
    assert "ReLU turns NaN into 0" in str(swallowed)
    passed_on = wrap_layers(lambda x: x.sqrt(), lambda x: x.sqrt())
    assert passed_on.verdict == "match"
    assert "floats between 0 and 1 were used" in str(passed_on)


def test_cells_in_a_plain_list():
    port = Port(lambda s, x: s.layers[0](x), layers=[nn.Dense(8, 8)])
    original = Original(lambda s, x: s.layers[0](x), layers=tn.ModuleList([tn.Linear(8, 8)]))
    assert "nn.CellList" in get_only_fault(compare(port, original, IMAGE), "layers.0").fix


def test_eval_only_turns_training_faults_into_notes():
    port = nn.SequentialCell(nn.BatchNorm2d(4, momentum=0.1), nn.Dropout(0.1))
    result = wrap_layers(port, tn.Sequential(tn.BatchNorm2d(4), tn.Dropout(0.1)), eval_only=True)
    assert result.verdict == "match"
    assert [(note.severity, note.ms_layer) for note in result.findings] == [
        ("note", "part.0"),
        ("note", "part.1"),
    ]


def test_eval_only_keeps_a_fault_beside_a_training_one():
    result = wrap_layers(nn.BatchNorm2d(4, 1e-3, 0.1), tn.BatchNorm2d(4), eval_only=True)
    assert "eps" in get_only_fault(result, "part").cause


def test_a_missing_kernel_is_inconclusive_and_the_rest_is_checked():
    if ms.get_context("device_target") != "CPU":
        pytest.skip("the kernel is missing on CPU only")
    port = nn.SequentialCell(nn.Dense(8, 8), mint.nn.GELU(), nn.Dense(8, 8))
    result = compare(
        port, tn.Sequential(tn.Linear(8, 8), tn.GELU(), tn.Linear(8, 8)), IMAGE, no_emulation=True
    )
    assert result.verdict == "inconclusive"
    assert [(note.ms_layer, "Gelu" in note.cause) for note in result.findings] == [("1", True)]
    assert [row.status for row in result.layers] == ["ok", "unchecked", "ok", "ok"]


def test_a_bias_that_is_assigned_to_a_layer_without_one_is_not_added():
    port = nn.Dense(8, 3, has_bias=False)
    port.bias = ms.Parameter(ops.zeros(3))
    assert "has_bias=True" in get_only_fault(wrap_layers(port, tn.Linear(8, 3)), "part").fix
