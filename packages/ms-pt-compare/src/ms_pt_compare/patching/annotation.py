"""The findings of the user's source, with what the patch search has learned about them."""

from collections.abc import Iterator
from dataclasses import replace

from ms_pt_compare.diagnosis.candidates import get_layer_key
from ms_pt_compare.patching.search import PatchSearch, Step
from ms_pt_compare.patching.source_file import contains_line
from ms_pt_compare.patching.workspace import Workspace
from ms_pt_compare.schema.findings import Finding
from tierkit.models.source_locations import SourceLocation


def annotate_findings(findings: list[Finding], search: PatchSearch) -> list[Finding]:
    """A fault gets the line and the edit that removed it. Those that it hid are added."""
    updated: dict[object, list[Finding]] = {}
    for step in search.steps:
        for fault in step.faults:
            updated.setdefault(get_layer_key(fault), []).extend(_describe_edits(step, fault))
    original_keys = {get_layer_key(finding) for finding in findings if finding.is_fault}
    results = []
    for finding in findings:
        replacements = updated.pop(get_layer_key(finding), None) if finding.is_fault else None
        if replacements and finding.input_file:
            replacements = [replace(item, input_file=finding.input_file) for item in replacements]
        results += [replace(item, script=finding.script) for item in replacements or [finding]]
    remaining = [
        fault for fault in list_remaining_faults(search) if get_layer_key(fault) not in original_keys
    ]
    return [*results, *(item for group in updated.values() for item in group), *remaining]


def list_remaining_faults(search: PatchSearch) -> list[Finding]:
    return [_locate_in_original(search.trial.workspace, fault) for fault in search.trial.result.faults]


def _locate_in_original(workspace: Workspace, finding: Finding) -> Finding:
    source = finding.ms_source
    if source is None or source.file not in workspace.contents:
        return finding
    return replace(finding, ms_source=workspace.locate_in_original(source.file, source.line))


def _bypasses_line(step: Step, source: SourceLocation | None) -> bool:
    """Whether several later statements of that function were rewritten, so that its result goes unused."""
    _, function = step.trial.workspace.find_function(source) or (None, None)
    return bool(function and source and len(step.edits) > 1) and all(
        source and edit.file == source.file and edit.line > source.line and contains_line(function, edit.line)
        for edit in step.edits
    )


def _describe_edits(step: Step, fault: Finding) -> Iterator[Finding]:
    """One finding for each difference between the two sources that had to be removed."""
    workspace, fault = step.trial.workspace, replace(fault, confirmed=True)
    differences = [edit for edit in step.edits if edit.reason]
    if len(differences) == 1 and _bypasses_line(step, fault.ms_source) and fault.ms_source:
        source = workspace.locate_in_original(fault.ms_source.file, fault.ms_source.line)
        yield replace(fault, fix=differences[0].description, ms_source=source)
        return
    if not differences:
        # Of the calls that construct this layer, the one that was edited.
        layer = step.trial.plan.target.layers.get(fault.ms_layer or "")
        sites = [(site.file, site.line) for site in layer.construction_stack] if layer else []
        edit = next((edit for edit in step.edits if (edit.file, edit.line) in sites), step.edits[0])
        yield replace(fault, ms_source=workspace.locate_in_original(edit.file, edit.line))
    for edit in differences:
        lines = [(other.file, other.line) for other in step.edits]
        is_own_line = (
            len(differences) == 1
            and fault.ms_source
            and (fault.ms_source.file, fault.ms_source.line) in lines
        )
        source = fault.ms_source if is_own_line and fault.ms_source else SourceLocation(edit.file, edit.line)
        is_code = fault.kind in ("code", "layer")
        cause = fault.cause if is_own_line or not is_code else ""
        yield replace(
            fault,
            cause=cause
            if edit.reason.removeprefix("it ") in cause
            else "; ".join(filter(None, (cause, edit.reason))),
            fix=fault.fix if fault.fix and not is_code else edit.description,
            ms_source=workspace.locate_in_original(source.file, source.line),
            pt_source=edit.reference_source or fault.pt_source,
        )
