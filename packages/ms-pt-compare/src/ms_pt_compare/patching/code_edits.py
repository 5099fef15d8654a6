"""Candidate patches for a fault in a cell's own code."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ms_pt_compare.layers.registry import build_layer_spec
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.patching.edits import Edit, create_edit
from ms_pt_compare.patching.source_diff import FunctionDiff
from ms_pt_compare.patching.source_file import Function, SourceFile, contains_line, get_self_attribute
from ms_pt_compare.patching.workspace import Workspace
from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.fixes import format_literal
from ms_pt_compare.schema.trace import get_attribute_name
from tierkit.models.source_locations import SourceLocation

Candidate = tuple[Edit, ...]
_AXES = (0, 1, -1, 2, -2)


@dataclass(frozen=True)
class _FunctionPair:
    target: Function
    reference: Function
    target_path: str
    reference_path: str


def propose_code_edits(workspace: Workspace, plan: Plan, finding: Finding) -> Iterator[Candidate]:
    """The likeliest first: single edits near the finding's line, then all edits of a function together."""
    source = finding.ms_source or SourceLocation("", 0)
    pairs = _list_function_pairs(workspace, plan, finding)
    for inlines_all in (False, True):
        diffs = [
            (
                FunctionDiff(
                    pair.target, pair.reference, _map_attributes(plan, pair), inlines_all=inlines_all
                ),
                pair,
            )
            for pair in pairs
        ]
        for diff, pair in diffs:
            edits = list(diff.list_minimal_edits())
            line = source.line if pair.target[0].path == source.file else 0
            own_edits = [edit for edit in edits if edit.line == line]
            others = sorted(edits, key=lambda edit: (edit.line > line, abs(edit.line - line)))
            for edit in dict.fromkeys([*own_edits, *diff.list_operator_rewrites(line), *others]):
                yield _add_definitions(plan, pair, edit)
            if len(edits) > 1:
                yield tuple(item for edit in reversed(edits) for item in _add_definitions(plan, pair, edit))
    for diff, pair in diffs[:1]:
        yield from (_add_definitions(plan, pair, edit) for edit in diff.list_statement_rewrites(source.line))
    if file := workspace.parse_file(source):
        yield from _vary_axes(file, source.line)


def _list_function_pairs(workspace: Workspace, plan: Plan, finding: Finding) -> list[_FunctionPair]:
    """The two lines' functions; then, for the layer and its parent, the call, its helpers and the
    constructor."""
    pairs: dict[ast.AST, _FunctionPair] = {}

    def add_pair(target: Function | None, reference: Function | None, paths: tuple[str, str]) -> None:
        if target and reference and target[1] not in pairs:
            pairs[target[1]] = _FunctionPair(target, reference, *paths)
            for name in _list_called_names(target[1]):
                add_pair(_find_helper(target, name), _find_helper(reference, name), paths)

    path = (
        plan.target_paths.get(_find_custom_layer(plan, finding.pt_layer or ""))
        if finding.ms_layer is None
        else finding.ms_layer
    )
    while path is not None and len(pairs) < 8:
        layer = plan.target.layers[path]
        reference_path = plan.reference_paths.get(
            path, finding.pt_layer if path == finding.ms_layer else None
        )
        if reference_path is not None and layer.return_source:
            paths, is_first = (path, reference_path), not pairs
            target = workspace.find_function(layer.return_source)
            reference = workspace.find_function(plan.reference.layers[reference_path].return_source)
            add_pair(target, reference, paths)
            if target and reference:
                add_pair(_find_helper(target, "__init__"), _find_helper(reference, "__init__"), paths)
            if not is_first:
                break
            add_pair(
                workspace.find_function(finding.ms_source), workspace.find_function(finding.pt_source), paths
            )
        path = layer.parent_path
    line = finding.ms_source.line if finding.ms_source else 0
    return sorted(pairs.values(), key=lambda pair: not contains_line(pair.target[1], line))


def _find_custom_layer(plan: Plan, reference_path: str) -> str:
    """The innermost layer of the reference that is paired and whose code is the user's."""
    while reference_path and not (
        reference_path in plan.target_paths and plan.reference.layers[reference_path].return_source
    ):
        reference_path = plan.reference.layers[reference_path].parent_path or ""
    return reference_path


def _list_called_names(function: ast.FunctionDef) -> list[str]:
    callees = [node.func for node in ast.walk(function) if isinstance(node, ast.Call)]
    names = (getattr(callee, "id", None) or getattr(callee, "attr", "") for callee in callees)
    return [name for name in dict.fromkeys(names) if name != "__init__"]


def _find_helper(caller: Function, name: str) -> Function | None:
    """A method of the caller's class, or else the file's only function of that name."""
    file, function = caller
    matches = [node for node in file.functions if node.name == name]
    matches = [node for node in matches if file.parents[node] is file.parents[function]] or matches
    return (file, matches[0]) if len(matches) == 1 else None


def _map_attributes(plan: Plan, pair: _FunctionPair) -> dict[str, str]:
    """The port's code for each attribute of the reference's layer."""
    call = next((call for call in plan.reference.calls if call.path == pair.reference_path), None)
    attributes = {name: format_literal(value) for name, value in (call.settings if call else {}).items()}
    file, function = pair.target
    names = {
        *map(get_self_attribute, ast.walk(file.parents[function])),
        *_list_missing_layers(plan, pair),
        "training",
    }
    attributes |= {name: f"self.{name}" for name in names if name}
    for path, reference_path in plan.reference_paths.items():
        name = get_attribute_name(reference_path)
        parent_paths = plan.target.layers[path].parent_path, plan.reference.layers[reference_path].parent_path
        if parent_paths == (pair.target_path, pair.reference_path) and name not in names:
            attributes[name] = f"self.{get_attribute_name(path)}"
    return attributes


def _list_missing_layers(plan: Plan, pair: _FunctionPair) -> dict[str, str]:
    """The code that builds each child of the reference's layer which the port does not define."""
    file, function = pair.target
    defined_names = set(map(get_self_attribute, ast.walk(file.parents[function])))
    return {
        get_attribute_name(call.path): str(spec)
        for call in plan.reference.calls
        if plan.reference.layers[call.path].parent_path == pair.reference_path and not call.is_function
        if call.path not in plan.target_paths and get_attribute_name(call.path) not in defined_names
        if (spec := build_layer_spec(call)) and not spec.expression
    }


def _add_definitions(plan: Plan, pair: _FunctionPair, edit: Edit) -> Candidate:
    """An edit that calls a missing layer must also build it, and one that drops a layer must not build it."""
    constructor = _find_helper(pair.target, "__init__")
    if constructor is None or constructor[1] is pair.target[1]:
        return (edit,)
    file, body = constructor[0], constructor[1].body
    used_names = set(map(get_self_attribute, ast.walk(ast.parse(edit.code))))
    definitions = [
        create_edit(file, "insert-after", body[-1], f"self.{name} = {code}")
        for name, code in (_list_missing_layers(plan, pair) if any(used_names) else {}).items()
        if name in used_names
    ]
    layers = _remove_unused_assignments(file, constructor[1], file.parents[constructor[1]], edit)
    return (
        edit,
        *definitions,
        *layers,
        *_remove_unused_assignments(file, pair.target[1], pair.target[1], edit),
    )


def _remove_unused_assignments(
    file: SourceFile, function: ast.AST, scope: ast.AST, edit: Edit
) -> Iterator[Edit]:
    """Those in `function` whose only uses in `scope` are in the code that `edit` drops."""

    def get_name(node: ast.AST) -> str | None:
        return get_self_attribute(node) if scope is not function else getattr(node, "id", None)

    kept_names = set(map(get_name, ast.walk(ast.parse(edit.code))))
    for statement in ast.walk(function) if edit.kind in ("replace", "remove") else ():
        match statement:
            case ast.Assign(targets=[target], value=ast.Call()) if (
                name := get_name(target)
            ) and name not in kept_names:
                spans = [file.get_span(node) for node in ast.walk(scope) if get_name(node) == name]
                is_dropped = [edit.span[0] <= span[0] < edit.span[1] for span in spans]
                if is_dropped.count(False) == 1 and any(is_dropped):
                    yield create_edit(file, "remove", statement)


def _vary_axes(file: SourceFile, line: int) -> Iterator[Candidate]:
    """For code that has no counterpart in the reference's source, from `line` backwards."""
    function = file.find_function(line)
    nodes = (
        [node for node in ast.walk(function) if getattr(node, "lineno", line + 1) <= line] if function else []
    )
    for node in sorted(nodes, key=lambda node: -vars(node)["lineno"]):
        parent = file.parents[node]
        is_argument = isinstance(parent, ast.Call | ast.keyword | ast.Subscript)
        if is_argument and isinstance(node, ast.Constant | ast.UnaryOp):
            text = file.get_text(node)
            for axis in _AXES if text in map(str, _AXES) else ():
                if str(axis) != text:
                    yield (
                        create_edit(
                            file, "replace", node, str(axis), reason=f"it has {text} where {axis} is needed"
                        ),
                    )
