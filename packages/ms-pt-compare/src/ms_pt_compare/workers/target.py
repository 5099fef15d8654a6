"""The target's side of a comparison: a run of the user's source, then runs of patched copies."""

import gc
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ms_pt_compare.backends.mindspore.backend import open_backend
from ms_pt_compare.execution.progress import ProgressCallback
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.pipeline import compare_models
from ms_pt_compare.protocols.reference import Reference
from ms_pt_compare.schema.options import BuiltModel, Request
from ms_pt_compare.schema.result import Patch, Result
from ms_pt_compare.workers.reloading import SourceLoader
from tierkit.errors import InputError
from tierkit.models.inputs import ModelInputs
from tierkit.system.files import write_atomically

if TYPE_CHECKING:
    from ms_pt_compare.patching.search import PatchSearch


@dataclass
class TargetRunner:
    request: Request
    built: BuiltModel
    reference: Reference
    inputs: ModelInputs | None
    loader: SourceLoader
    callback: ProgressCallback

    def run_comparison(self) -> Result:
        """Only a model that is given by name can be built again from a patched source."""
        result, state = self._compare_source(self.request, {})
        if not (result.faults and self.request.ms_net):
            return result
        search = self._search_patch(result, state)
        return self._report_patch(result, search) if search.steps else result

    def _compare_source(
        self, request: Request, overlay: Mapping[str, bytes]
    ) -> tuple[Result, ComparisonState]:
        def report_progress(stage: str, step_count: int, total: int) -> None:
            self.callback(f"trying a patch: {stage}" if overlay and stage else stage, step_count, total)

        with (
            self.loader.import_sources(overlay) if request.ms_net else nullcontext(),
            open_backend(request, self.built) as backend,
        ):
            return compare_models(Session(backend, self.reference, request, report_progress), self.inputs)

    def _search_patch(self, result: Result, state: ComparisonState) -> "PatchSearch":
        from ms_pt_compare.patching.search import PatchSearch, Trial  # LibCST is slow to import
        from ms_pt_compare.patching.workspace import Workspace

        options = replace(self.request.options, scripts=False, dump=False, save_ms_weights=None)
        request = replace(self.request, options=options, run_directory=None, output_path=None)

        def run_trial(workspace: Workspace) -> Trial | None:
            gc.collect(1)  # the previous model is held only by reference cycles
            try:
                return Trial(workspace, *self._compare_source(request, workspace.contents))
            except InputError:
                return None

        search = PatchSearch(Trial(Workspace(self.loader.read_original), result, state), run_trial)
        search.run_search()
        return search

    def _report_patch(self, result: Result, search: "PatchSearch") -> Result:
        from ms_pt_compare.patching import annotation, patch_file

        workspace, options = search.trial.workspace, self.request.options
        findings, diff = (
            annotation.annotate_findings(result.findings, search),
            patch_file.format_diff(workspace),
        )
        obstacle = patch_file.find_obstacle(workspace) if options.fix else ""
        patch = Patch(
            diff.decode(errors="replace"),
            str(patch_file.find_base_directory(workspace)),
            search.trial.result.verdict,
            annotation.list_remaining_faults(search),
            is_applied=options.fix and not obstacle,
            obstacle=obstacle,
        )
        self._write_diff("fix.patch", diff)
        if not patch.is_applied:
            fixed_error = search.trial.result.output_error if not patch.remaining_faults else None
            return replace(
                result,
                findings=findings,
                patch=patch,
                fixed_output_error=fixed_error or result.fixed_output_error,
            )
        self._write_diff("reverse.patch", patch_file.format_diff(workspace, is_reversed=True))
        patch_file.write_sources(workspace)
        result = search.trial.result
        if options.scripts or options.dump or options.save_ms_weights:
            result = self._compare_source(self.request, workspace.contents)[0]
        fixed_faults = [item for item in findings if item.is_fault and item not in patch.remaining_faults]
        return replace(
            result, patch=replace(patch, fixed_faults=[item for item in fixed_faults if item.confirmed])
        )

    def _write_diff(self, name: str, diff: bytes) -> None:
        if self.request.run_directory:
            with write_atomically(Path(self.request.run_directory, name)) as temporary_path:
                temporary_path.write_bytes(diff)
