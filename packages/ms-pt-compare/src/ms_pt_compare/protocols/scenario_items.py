"""A scenario and the reference's outputs for it, as the items of a response."""

from collections.abc import Iterator
from typing import Any

from ms_pt_compare.protocols.reference import EmitItem, Reference, RequestType
from ms_pt_compare.schema.scenario import ModelOutputs, Scenario
from tierkit.models.inputs import ModelInputs

_LAST_KEY = "about"


def emit_scenario(index: int, scenario: Scenario, outputs: ModelOutputs, emit: EmitItem) -> None:
    groups: dict[str, dict[Any, Any]] = {
        "input": dict(enumerate(scenario.inputs.arrays)),
        "previous": dict(enumerate(scenario.previous_inputs.arrays if scenario.previous_inputs else ())),
        "weight": scenario.weights,
        "output": outputs.arrays,
    }
    for group, arrays in groups.items():
        for name, array in arrays.items():
            emit(f"{index}/{group}/{name}", array)
    about = {"description": scenario.description, "is_extreme": scenario.is_extreme, "texts": outputs.texts}
    emit(f"{index}/{_LAST_KEY}/", about)


def receive_scenarios(
    reference: Reference, inputs: ModelInputs
) -> Iterator[tuple[int, Scenario, ModelOutputs]]:
    """`inputs` are those of the user, which give the other arguments of each call."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in reference.request_items(RequestType.SCENARIOS):
        index, group, name = key.split("/", 2)
        if group != _LAST_KEY:
            groups.setdefault(group, {})[name] = value
            continue
        current, previous = ([*groups.get(group, {}).values()] for group in ("input", "previous"))
        scenario = Scenario(
            value["description"],
            inputs.replace_arrays(current),
            inputs.replace_arrays(previous) if previous else None,
            groups.get("weight", {}),
            value["is_extreme"],
        )
        yield int(index), scenario, ModelOutputs(groups.get("output", {}), value["texts"])
        groups = {}
