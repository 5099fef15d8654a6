"""Several faults in one net, the wrong mode, @jit, functions, and the arguments that real nets take."""

import functools
import json
from dataclasses import dataclass

import compile_nets as nets
import mindspore as ms
import numpy as np
import pytest
from compile_nets import X
from mindspore import nn, ops

from tierkit.errors import InputError
from ut_compile import check_compile
from ut_compile.command import main

SEQUENCE = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def run_check(net, *inputs, **options):
    return check_compile(net, *(inputs or [X]), **{"phases": "train", "other_batch": False, **options})


def list_faults(report):
    return {finding.cell: finding.kind for finding in report.findings if finding.is_fault}


class WithDense(nn.Cell):
    def __init__(self, inner=None):
        super().__init__()
        self.dense, self.inner = nn.Dense(4, 4), inner

    def construct(self, x):
        return self.inner(self.dense(x))


class FaultyParent(WithDense):
    def construct(self, x):
        try:
            return self.inner(x)[:, :2]
        except ValueError:
            return x


def test_one_run_reports_every_independent_fault():
    cells = nets.BranchesOfTwoTypes(), nets.NumpyNoise(), FaultyParent(nets.ListAlias())
    net = nn.SequentialCell(nn.Dense(4, 4), *cells)
    assert list_faults(run_check(net, gradients=False)) == {
        "1": "compile_error",
        "2": "frozen_random",
        "3": "compile_error",
        "3.inner": "differs",
    }
    assert not any("construct" in vars(cell) for cell in cells)


@dataclass
class Affine:
    gain: ms.Tensor


class ReturnsDataclass(nn.Cell):
    def construct(self, x):
        doubled = x * 2
        return Affine(doubled)  # here


class UsesDataclass(WithDense):
    def construct(self, x):
        return x * self.inner(self.dense(x)).gain


def test_a_dataclass_between_cells_has_a_wrong_gradient_in_graph_mode():
    (finding,) = run_check(UsesDataclass(ReturnsDataclass())).findings
    assert (finding.cell, finding.wrong_mode) == ("inner", "graph")
    assert finding.code.endswith("# here")
    assert run_check(ReturnsDataclass(), gradients=False).phases["train"].outputs == "agree"


class TwoSoftmaxShapes(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.wide, self.narrow = nn.Dense(4, 4), nn.Softmax(), nn.Softmax()

    def construct(self, x):
        return self.wide(self.dense(x)), self.narrow(x[..., :1, :1])


@pytest.mark.skipif(ms.__version__ != "2.10.0", reason="a fault of that release")
def test_a_wrong_gradient_in_pynative_mode_is_narrowed_to_its_operator():
    report = run_check(f"{__file__}:TwoSoftmaxShapes", np.resize(SEQUENCE, (8, 4, 4, 4)))
    (finding,) = report.findings
    assert (finding.cell_type, finding.wrong_mode) == ("Softmax", "pynative")
    assert "graph mode's is right" in str(report)


class Registry:
    @classmethod
    def get_activation(cls):
        return ops.relu


class UsesClassmethod(nn.Cell):
    def construct(self, x):
        return Registry.get_activation()(x)


def test_a_classmethod_gets_its_own_hint():
    (finding,) = run_check(UsesClassmethod()).findings
    assert "staticmethod" in finding.hint
    assert "self" not in finding.hint


class DiffersInOneStatement(nn.Cell):
    get_factor = functools.partial(ms.get_context, "mode")

    def construct(self, x):
        y = ops.tanh(x)
        z = y * self.get_factor()  # here
        return z + x


def test_the_line_is_the_faulty_statement():
    (finding,) = run_check(DiffersInOneStatement(), gradients=False).findings
    assert finding.code.endswith("# here")


class EagerAroundJit(WithDense):
    @ms.jit
    def run_core(self, x):
        return self.inner(self.dense(x))

    def construct(self, x):
        try:
            return self.run_core(x)
        except ValueError:
            return x


class Bytecode(WithDense):
    @ms.jit(capture_mode="bytecode")
    def construct(self, x):
        return self.inner(self.dense(x))


def test_jit_is_checked_as_it_is_written():
    report = run_check(EagerAroundJit(nn.ReLU()))
    assert report, str(report)
    assert "only the @jit functions (run_core)" in str(report)
    assert list_faults(run_check(EagerAroundJit(nn.ReLU()), graph_mode=True)) == {"": "compile_error"}
    assert list_faults(run_check(EagerAroundJit(nets.ListAlias()), gradients=False)) == {"inner": "differs"}


@pytest.mark.skipif("sys.version_info >= (3, 12)", reason="MindSpore does not support it")
def test_bytecode_capture_accepts_what_ast_capture_rejects():
    assert run_check(Bytecode(nets.TryExcept()))


@pytest.mark.parametrize("wrap_function", [lambda function: function, ms.jit], ids=["plain", "jit"])
def test_a_function_and_the_net_in_its_closure(wrap_function):
    norm = nn.BatchNorm1d(4)

    def normalize(x):
        return norm(x)

    report = run_check(wrap_function(normalize))
    assert report, str(report)
    assert (report.net, report.phases["train"].state) == ("normalize", "agree")
    assert not norm.moving_mean.asnumpy().any()
    assert not norm.training


class Keywords(WithDense):
    def construct(self, x, scale=1.0, *, mask=None):
        return self.dense(x) * mask * scale


class CallsWithKeywords(WithDense):
    def construct(self, batch):
        return self.inner(x=batch["x"]) * batch["masks"][0]


def test_keyword_and_nested_inputs():
    report = run_check(Keywords(), kwargs={"mask": X})
    assert (report.verdict, report.phases["train"].gradients) == ("right", "agree")
    batch = {"x": X, "masks": [X]}
    assert run_check(CallsWithKeywords(WithDense(nn.ReLU())), batch)
    assert list_faults(run_check(CallsWithKeywords(nets.TryExcept()), batch)) == {"inner": "compile_error"}


def test_keywords_and_variable_axes_by_command(capsys):
    common = ["--phase", "eval", "--no-gradients", "--json"]
    assert (
        main([f"{__file__}:Keywords", "-i", "x=[2,4], mask=[2,4]", "--call-args", "scale=2.0", *common]) == 0
    )
    capsys.readouterr()
    assert main([f"{__file__}:scale_by_length", "-i", "2,3,4", "--variable-axes", "1", *common]) == 0
    assert json.loads(capsys.readouterr().out)["phases"]["eval"]["variable_axis_recompiles"] is False


def scale_by_length(x):
    return x / x.shape[1]


class DiffersWhenLong(nn.Cell):
    def construct(self, x):
        return nets.off_in_graph_mode(x, 0.1) if x.shape[1] > 4 else x * 1


def test_a_variable_axis_is_tried_at_other_sizes():
    net = DiffersWhenLong()
    assert run_check(net, SEQUENCE, gradients=False)
    assert list_faults(run_check(net, SEQUENCE, gradients=False, variable_axes="x:1")) == {"": "differs"}
    assert not net.get_inputs()
    net.set_inputs(ms.Tensor(shape=[2, None, 4], dtype=ms.float32))
    assert list_faults(run_check(net, SEQUENCE, gradients=False)) == {"": "differs"}
    with pytest.raises(InputError, match="no tensor input y has the variable axis 1"):
        run_check(net, SEQUENCE, variable_axes="y:1")


class Tempered(nn.Cell):
    def __init__(self, temperature):
        super().__init__()
        self.temperature, self.verbose = temperature, False
        self._configure(2)

    def _configure(self, gain):
        self.gain = gain

    def set_temperature(self, temperature):
        self.temperature, self.verbose = temperature, True

    def construct(self, x):
        return self.gain * x / self.temperature  # here


def test_an_attribute_that_a_setter_assigns_is_frozen():
    net = WithDense(Tempered(2.0))
    (finding,) = run_check(net, gradients=False).findings
    assert (finding.kind, finding.cell) == ("frozen_attribute", "inner")
    assert "set_temperature assigns temperature" in finding.reason
    assert finding.code.endswith("# here")
    assert net.inner.temperature == 2.0
    assert run_check(Tempered(ms.Parameter(ms.Tensor(2.0), requires_grad=False)), gradients=False)
