"""Checks of the model's structure: swapped layers, weight sharing, registration and the output count."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ms_pt_compare.diagnosis.candidates import build_layer_finding
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.layers.families.dropout import is_stochastic_class
from ms_pt_compare.pairing.call_groups import CallPair, normalize_name
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.schema.findings import Finding, create_fault
from ms_pt_compare.schema.fixes import Instruction
from ms_pt_compare.schema.trace import TensorLocation, format_path


class _Renaming(NamedTuple):
    """A pair whose paths end alike, cut back to the last components that differ."""

    target_path: str
    reference_path: str
    pair: CallPair


def check_swapped_layers(state: ComparisonState) -> Iterator[Finding]:
    """Siblings that the tensors' values have paired with each other's namesakes."""
    for siblings in _find_renamings(state.plan):
        new_names = {name: normalize_name(renaming.reference_path) for name, renaming in siblings.items()}
        for name, (target_path, reference_path, pair) in siblings.items():
            if not _is_in_cycle(name, new_names):
                continue
            call = pair.target.call
            cause = (
                f"it is used instead of PyTorch's {reference_path}, "
                "so a checkpoint would give it the wrong weights"
            )
            fix = Instruction(f"call {siblings[new_names[name]].target_path} here")
            yield replace(
                build_layer_finding(
                    state.plan, call, pair.reference.call, "swapped", cause, fix, ms_source=call.source
                ),
                ms_layer=target_path,
                pt_layer=next(
                    siblings[other].reference_path for other in siblings if new_names[other] == name
                ),
                confirmed=TensorLocation(call.key, "output") in state.result.comparisons,
            )
    for pair in state.plan.constraints.pairs:
        for group in (pair.target, pair.reference):
            order = [normalize_name(call.path) for call in group.calls]
            if sorted(order) == sorted("qkv") and order != list("qkv"):
                cause = f"the parts of the fused layer are used in the order {', '.join(order)}, not q, k, v"
                yield build_layer_finding(state.plan, pair.target.call, pair.reference.call, "swapped", cause)


def _find_renamings(plan: Plan) -> list[dict[str, _Renaming]]:
    """For each pair of parents, the renamings by the target's name."""
    renamings: dict[tuple[str, str], dict[str, _Renaming]] = defaultdict(dict)
    for pair in plan.pairs:
        if (
            not pair.is_one_to_one
            or not pair.target.signature
            or plan.constraints.translate_path(pair.target.name)
        ):
            continue
        target, reference = pair.target.name.split("."), pair.reference.name.split(".")
        while target and reference and normalize_name(target[-1]) == normalize_name(reference[-1]):
            del target[-1], reference[-1]
        if target and reference:
            siblings = renamings[".".join(target[:-1]), ".".join(reference[:-1])]
            siblings.setdefault(
                normalize_name(target[-1]), _Renaming(".".join(target), ".".join(reference), pair)
            )
    return list(renamings.values())


def _is_in_cycle(start: str, successors: dict[str, str]) -> bool:
    name = start
    for _ in successors:
        name = successors.get(name, name)
        if name == start:
            return True
    return False


def check_weight_sharing(plan: Plan) -> Iterator[Finding]:
    mappings = plan.weight_map.by_name
    for pair, name, mapping in plan.weight_map.conflicts:
        first, second = (item.sources[0].rpartition(".")[0] for item in (mappings[name], mapping))
        cause = f"one set of weights is used for both {first} and {second}, which are separate in PyTorch"
        call, fix = pair.target.call, Instruction("give this call a layer of its own")
        yield build_layer_finding(
            plan, call, pair.reference.call, "shared", cause, fix, ms_source=call.source
        )
    first_names: dict[object, str] = {}
    for name, mapping in mappings.items():
        source, owner = plan.get_source_weight(name), plan.target.weights[name].owner
        if first_names.setdefault(mapping, name) != name and source.is_trainable:
            first_owner = format_path(plan.target.weights[first_names[mapping]].owner)
            yield create_fault(
                "untied",
                owner,
                plan.reference_paths.get(owner, source.owner),
                f"PyTorch ties its weights to those of {first_owner}, and here they are separate",
                Instruction("use one Parameter for both"),
                ms_source=plan.target.layers[owner].definition_source,
                training_only=True,
            )


def check_registration(plan: Plan) -> Iterator[Finding]:
    layers = plan.target.layers
    for path in (path for path, layer in layers.items() if layer.is_unregistered):
        subtree = (layer for layer in layers.values() if f"{layer.path}.".startswith(f"{path}."))
        if any(layer.weights or is_stochastic_class(layer.type_name) for layer in subtree):
            yield create_fault(
                "unregistered",
                path,
                plan.reference_paths.get(path),
                "it is held in a plain list or dict, so it is missing from "
                "the net's parameters and ignores set_train",
                Instruction("hold it in nn.CellList or nn.CellDict"),
                ms_source=layers[path].definition_source,
            )
