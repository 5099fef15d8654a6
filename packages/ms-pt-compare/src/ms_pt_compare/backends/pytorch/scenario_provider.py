"""The reference's responses about everything beyond the user's input. Each is computed once."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch

from ms_pt_compare.backends.common.decoding import run_decode_step
from ms_pt_compare.backends.pytorch.input_search import SampledRun, sample_model
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.random_sites import RandomSiteRun, find_random_sites
from ms_pt_compare.backends.pytorch.scenarios import ScenarioSelector, enter_scenario, run_layer_alone
from ms_pt_compare.backends.pytorch.tensors import to_array
from ms_pt_compare.pairing.output_matching import is_cache_path
from ms_pt_compare.protocols.reference import EmitItem
from ms_pt_compare.protocols.scenario_items import emit_scenario
from ms_pt_compare.schema.options import Options
from ms_pt_compare.schema.scenario import ModelOutputs, Scenario
from tierkit.errors import InputError
from tierkit.system.serialization import serialize_dataclass

_MAX_RECORDED_ELEMENTS = 1 << 23  # of all scenarios' intermediate tensors together: 32 MB


class ScenarioProvider:
    def __init__(
        self, model: TorchModel, run: SampledRun, options: Options, report_progress: Callable[[], None]
    ):
        self._model, self._options, self._report_progress = model, options, report_progress
        self._selector = ScenarioSelector(model, run, options.seed)
        self._scenarios = [Scenario("the given input", run.inputs)]
        self._runs = {0: run}
        self._scenario_outputs: list[ModelOutputs] | None = None
        self._random_site_run: RandomSiteRun | None = None

    def get_scenario(self, index: int) -> Scenario:
        return self._scenarios[index]

    def get_run(self, index: int) -> SampledRun:
        if index not in self._runs:
            with enter_scenario(self._model, self._scenarios[index]):
                self._runs[index] = sample_model(
                    self._model, self._scenarios[index].inputs, self._report_progress
                )
        return self._runs[index]

    def list_recordable_scenarios(self) -> list[int]:
        indices, remaining_count = [], _MAX_RECORDED_ELEMENTS
        for index in range(1, len(self._scenarios)):
            count = sum(math.prod(node.shape) for node in self.get_run(index).tracer.trace.nodes)
            if count <= remaining_count:
                indices.append(index)
                remaining_count -= count
        return indices

    def emit_scenarios(self, emit: EmitItem) -> None:
        """They are selected once, so that a patched port gets the same ones."""
        if self._scenario_outputs is not None:
            for index, outputs in enumerate(self._scenario_outputs, 1):
                emit_scenario(index, self._scenarios[index], outputs, emit)
            return
        self._scenario_outputs = []
        for scenario, outputs in self._selector.select_scenarios():
            self._report_progress()
            emit_scenario(len(self._scenarios), scenario, outputs, emit)
            self._scenarios.append(scenario)
            self._scenario_outputs.append(outputs)

    def find_random_sites(self) -> RandomSiteRun | None:
        """None if the model raises in training mode."""
        if self._random_site_run is None:
            try:
                run = find_random_sites(self._model, self._selector.smallest_inputs, self._options.seed)
            except InputError:
                return None
            self._model.random_paths = {site.path for site in run.sites if site.is_layer}
            self._random_site_run = run
        return self._random_site_run

    def emit_random_sites(self, emit: EmitItem) -> None:
        if (run := self.find_random_sites()) is None:
            emit("failed", True)
            return
        for index, array in enumerate(self._selector.smallest_inputs.arrays):
            emit(f"input/{index}", array)
        emit("sites", serialize_dataclass(run.sites))
        emit("inline", run.inline_paths)

    def emit_decode_step(self, emit: EmitItem) -> None:
        model, run = self._model, self._runs[0]
        names = run.inputs.list_parameter_names(model.net.forward)
        if "input_ids" not in names or not any(map(is_cache_path, run.tracer.trace.root.output_paths)):
            return
        ids = run.inputs.arrays[names.index("input_ids")]
        with (
            suppress(InputError),
            model.enter_execution_context(run.inputs),
            model.line_coverage.record_lines(),
        ):
            output = run_decode_step(model.net, ids, lambda array: torch.tensor(array, device=model.device))
            if output is not None:
                emit("ids", ids)
                emit("output", to_array(output))

    def emit_coverage(self, emit: EmitItem) -> None:
        if self._options.train and (run := self.find_random_sites()):
            self._selector.called_paths |= run.called_paths
        paths = self._selector.list_unreached_layers()
        for path in paths:
            self._report_progress()
            if arrays := run_layer_alone(self._model, path, self._runs[0]):
                emit(f"input/{path}", arrays[0])
                emit(f"output/{path}", arrays[1])
        emit("unreached", paths)
        emit("unexecuted-lines", serialize_dataclass(self._model.line_coverage.list_unexecuted_lines()))
