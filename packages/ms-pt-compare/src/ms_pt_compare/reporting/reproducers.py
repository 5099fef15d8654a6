"""--scripts: for each fault, a script with its data that reproduces it without this package."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ms_pt_compare.diagnosis.candidates import FindingCandidate
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.registry import build_layer_spec, get_kind
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.reporting.capture import CapturedCall, capture_calls
from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.trace import Call, CallKey, TensorLocation, join_path
from tierkit.models.loading import parse_net
from tierkit.system.files import make_directory, write_atomically, write_text

_SCRIPT = """\
# {cause}
# This exits 1 while the layer differs from PyTorch's. It needs only MindSpore and NumPy.
import functools
import runpy
import sys
from pathlib import Path

import mindspore as ms
import numpy as np

data = np.load(Path(__file__).with_suffix(".npz"))
{construction}
cell.set_train({case.is_training})
for key in (key for key in data.files if key.startswith("weight/")):
    weight = functools.reduce(getattr, key.removeprefix("weight/").split("."), cell)
    weight.assign_value(ms.Tensor(data[key].reshape(weight.shape), weight.dtype))

output = cell({arguments})
actual, expected = {case.measurement}, data["expected"]
if actual.shape != expected.shape:
    sys.exit(f"the shape is {{actual.shape}} here and {{expected.shape}} in PyTorch")
error = np.linalg.norm(actual.astype(float) - expected) / (np.linalg.norm(expected) or 1)
print(f"relative L2 error {{error:.2g}}, tolerance {case.tolerance:.2g}")
sys.exit(int(not error <= {case.tolerance}))
"""
_CONSTRUCTION = """\
sys.path.insert(0, {directory!r})
net = runpy.{runner}({spec.source!r})[{spec.name!r}]
net = net if isinstance(net, ms.nn.Cell) else net(*{spec.args!r}, **{spec.kwargs!r})
ms.set_context(mode=ms.PYNATIVE_MODE)
cell = dict(net.cells_and_names())[{path!r}]"""


@dataclass(frozen=True)
class _TestCase:
    call: Call
    inputs: list[Array]
    expected: Array
    measurement: str = "output.asnumpy()"
    is_training: bool = False
    tolerance: float = tolerances.LAYER["float32"]


def write_reproducers(
    session: Session, state: ComparisonState, candidates: list[FindingCandidate], findings: list[Finding]
) -> list[Finding]:
    """Returns `findings`, with `script` set for each fault that one call of one cell shows."""
    faults = [
        candidate for candidate in candidates if candidate.finding.is_fault and candidate.finding in findings
    ]
    locations = {
        fault: location for fault in faults if (location := _find_enclosing_output(state.plan, fault))
    }
    output_indices = {location.call_key: location.tensor_index for location in locations.values()}
    captured_cases: dict[CallKey, _TestCase] = {}

    def store_case(captured: CapturedCall) -> None:
        if captured.call.key in output_indices:
            measurement = f"output{captured.tree_path}.asnumpy()"
            captured_cases[captured.call.key] = _TestCase(
                captured.call, captured.inputs, captured.expected, measurement
            )

    if locations:
        capture_calls(session, state, output_indices, store_case)
    findings = list(findings)
    for number, fault in enumerate(faults, 1):
        case = (
            captured_cases.get(locations[fault].call_key)
            if fault in locations
            else _build_probe_case(session, fault)
        )
        script = f"scripts/fault_{number}.py"
        if case and _write_script(
            session, case, fault.finding.cause, Path(str(session.request.run_directory), script)
        ):
            findings[findings.index(fault.finding)] = replace(fault.finding, script=script)
    return findings


def _find_enclosing_output(plan: Plan, fault: FindingCandidate) -> TensorLocation | None:
    """The output of the innermost call that contains the fault and that the reference has too."""
    if not fault.locations:
        return None
    location, path = fault.locations[0], fault.finding.ms_layer
    call = next(call for call in plan.target.calls if call.key == location.call_key)
    for outer in ([call] if location.direction == "output" else []) + plan.target.list_ancestors(call):
        expectation = plan.expectations.get(outer.key)
        contains_layer = path is None or outer.is_root or f"{path}.".startswith(f"{outer.path}.")
        if expectation and expectation.outputs and contains_layer:
            has_equal_shapes = [spec.shape for spec in outer.outputs] == [
                spec.shape for spec in expectation.reference.outputs
            ]
            if has_equal_shapes or not expectation.is_advisory:
                return location if outer is call else TensorLocation(outer.key, "output")
    return None


def _build_probe_case(session: Session, fault: FindingCandidate) -> _TestCase | None:
    """For a fault that the model's own input does not show."""
    target, reference = fault.target, fault.reference
    if not target or not reference:
        return None
    if fault.probe_arrays:
        return _TestCase(target, [fault.probe_arrays[0]], fault.probe_arrays[1])
    probe = get_kind(reference.kind).generate_training_probe(reference.settings)
    if probe is None or (probe.weight_role and probe.weight_role not in target.weights):
        return None
    weight, measurement = None, "(output.asnumpy() == 0).mean()"
    if probe.weight_role:
        name = target.weights[probe.weight_role]
        weight, measurement = (
            session.backend.model.read_weight(name),
            f"cell.{name.removeprefix(join_path(target.path, ''))}.asnumpy()",
        )
    return _TestCase(
        target, [probe.input], probe.compute_expected(weight), measurement, True, probe.tolerance
    )


def _write_script(session: Session, case: _TestCase, cause: str, path: Path) -> bool:
    arguments = session.backend.runner.format_arguments(case.call, 'ms.Tensor(data["input{}"])')
    construction = _format_construction(session, case.call)
    if arguments is None or construction is None:
        return False
    model, prefix = session.backend.model, join_path(case.call.path, "")
    arrays: dict[str, Any] = {
        f"weight/{name.removeprefix(prefix)}": model.read_weight(name)
        for name in model.weights
        if name.startswith(prefix)
    }
    arrays |= {f"input{index}": array for index, array in enumerate(case.inputs)}
    make_directory(path.parent)
    with write_atomically(path.with_suffix(".npz")) as temporary_path:
        np.savez(temporary_path, expected=case.expected, **arrays)
    comment = "".join(character if character.isprintable() else " " for character in cause)
    write_text(path, _SCRIPT.format(cause=comment, construction=construction, arguments=arguments, case=case))
    return True


def _format_construction(session: Session, call: Call) -> str | None:
    """From the user's file where there is one, so that the script passes once the fault is fixed."""
    if not session.request.ms_net:
        layer = build_layer_spec(call)
        return (
            f"from mindspore import nn\n\ncell = {layer}"
            if layer and layer.class_name == call.type_name
            else None
        )
    spec = parse_net(session.request.ms_net, session.options.ms_args)
    directory, runner = (Path(spec.source).parent, "run_path") if spec.is_file else (Path.cwd(), "run_module")
    return _CONSTRUCTION.format(directory=str(directory), runner=runner, spec=spec, path=call.path)
