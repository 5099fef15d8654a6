"""Candidate patches that render a structured fix at the call which constructs the layer."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ms_pt_compare.layers.registry import build_layer_spec
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.patching.code_edits import Candidate
from ms_pt_compare.patching.edits import Edit, create_edit
from ms_pt_compare.patching.source_file import SourceFile, get_self_attribute
from ms_pt_compare.patching.workspace import Workspace
from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.fixes import (
    InsertLayer,
    LayerSpec,
    RemoveLayer,
    RemoveStopGradient,
    ReplaceLayer,
    SetArguments,
    SetAttributes,
    WrapInParameter,
    format_literal,
)
from ms_pt_compare.schema.trace import CallSite, get_attribute_name
from tierkit.models.source_locations import SourceLocation, get_location


class _Site:
    """A call in the source, with its arguments bound to the callee's parameters."""

    def __init__(self, file: SourceFile, call: ast.Call, parameters: Sequence[str]):
        self.file, self.call = file, call
        self.positions = dict(zip(parameters, range(len(call.args)), strict=False))
        self.arguments = {name: call.args[index] for name, index in self.positions.items()}
        self.arguments |= {item.arg: item.value for item in call.keywords if item.arg}
        self.parameters = parameters

    def set_argument(self, name: str, code: str) -> Edit:
        argument = self.positions.get(name, name)
        return create_edit(
            self.file, "set-argument", self.call, code, argument=argument, description=f"{name}={code}"
        )


def propose_layer_edits(workspace: Workspace, plan: Plan, findings: list[Finding]) -> Iterator[Candidate]:
    """`findings` are about layers that one line constructs. A candidate fixes as many as it can."""
    fix = findings[0].fix_action
    if isinstance(fix, RemoveStopGradient) or findings[0].kind == "gradient":
        layer = plan.target.layers[findings[0].ms_layer or ""]
        for source in (getattr(fix, "source", None), layer.return_source, findings[0].ms_source):
            yield from _remove_gradient_cuts(workspace, source)
    elif isinstance(fix, WrapInParameter):
        yield from _wrap_in_parameter(workspace, findings[0], fix)
    elif isinstance(fix, InsertLayer):
        yield from _insert_element(workspace, plan, findings[0], fix.spec)
    elif fix and findings[0].ms_layer is not None:
        options = [list(_render_fix(workspace, plan, finding)) for finding in findings]
        for candidates in zip(*options, strict=False):
            yield tuple(dict.fromkeys(edit for edits in candidates for edit in edits))


def _find_sites(workspace: Workspace, stack: Sequence[CallSite]) -> list[_Site]:
    sites = []
    for entry in stack:
        file = workspace.parse_file(get_location(entry.file, entry.line))
        calls = [
            call
            for call in (file.list_calls(entry.line) if file else ())
            if entry.end in (None, (call.end_lineno, call.end_col_offset))
        ]
        if not (file and calls):
            break
        sites.append(_Site(file, calls[0], entry.parameters))
    return sites


def _render_fix(workspace: Workspace, plan: Plan, finding: Finding) -> Iterator[Candidate]:
    fix, layer = finding.fix_action, plan.target.layers[finding.ms_layer or ""]
    if isinstance(fix, SetAttributes):
        yield from _set_attributes(workspace, plan, finding, fix)
    if not (sites := _find_sites(workspace, layer.construction_stack)):
        return
    removals: Candidate = ()
    if isinstance(fix, ReplaceLayer) and fix.removed_layer:
        stack = plan.target.layers[fix.removed_layer].construction_stack
        removals = tuple(_remove_layer(site) for site in _find_sites(workspace, stack)[:1])
    if isinstance(fix, RemoveLayer):
        yield (_remove_layer(sites[0]),)
    elif (
        arguments := fix.arguments if isinstance(fix, SetArguments) else getattr(fix, "changed_arguments", {})
    ):
        yield from ((*edits, *removals) for edits in _set_arguments(sites, arguments))
    elif isinstance(fix, ReplaceLayer):
        call = next(call for call in plan.target.calls if call.path == layer.path)
        yield (_replace_layer(sites[0], build_layer_spec(call), fix.spec), *removals)


def _set_arguments(sites: list[_Site], arguments: dict[str, Any]) -> Iterator[Candidate]:
    """A helper's parameter is set where the helper is called; then everything is tried in place."""
    codes = {name: format_literal(value, collapse_tuple=True) for name, value in arguments.items()}
    codes |= {name: format_literal(value) for name, value in arguments.items() if name == "normalized_shape"}
    site, kernel = sites[0], sites[0].arguments.get("kernel_size")
    codes = {
        name: code
        for name, code in codes.items()
        if name not in site.arguments
        or ast.unparse(site.arguments[name]) != ast.unparse(ast.parse(code, mode="eval"))
    }
    has_fixed_padding = isinstance(site.arguments.get("padding"), ast.Constant | None)
    if "padding" in codes and has_fixed_padding and isinstance(kernel, ast.Name | ast.Attribute):
        padding, dilation = f"{site.file.get_text(kernel)} // 2", site.arguments.get("dilation")
        padding += f" * {site.file.get_text(dilation)}" if isinstance(dilation, ast.Name) else ""
        yield tuple(site.set_argument(*item) for item in (codes | {"padding": padding}).items())
    yield tuple(_set_at_origin(sites, name, code) for name, code in codes.items())
    yield tuple(site.set_argument(name, code) for name, code in codes.items())


def _set_at_origin(sites: list[_Site], name: str, code: str) -> Edit:
    value = sites[0].arguments.get(name)
    if isinstance(value, ast.Name) and sites[1:] and value.id in sites[1].parameters:
        return _set_at_origin(sites[1:], value.id, code)
    return sites[0].set_argument(name, code)


def _set_attributes(
    workspace: Workspace, plan: Plan, finding: Finding, fix: SetAttributes
) -> Iterator[Candidate]:
    layer = plan.target.layers[finding.ms_layer or ""]
    file, function = workspace.find_function(layer.return_source) or (None, None)
    if not (file and function):
        return
    sites, at_origin, in_place = _find_sites(workspace, layer.construction_stack), [], []
    for node in ast.walk(file.parents[function]):
        if isinstance(node, ast.Assign) and (name := get_self_attribute(node.targets[0])) in fix.attributes:
            code = format_literal(fix.attributes[name])
            in_place.append(create_edit(file, "replace", node.value, code))
            is_parameter = isinstance(node.value, ast.Name) and sites and node.value.id in sites[0].parameters
            at_origin.append(
                _set_at_origin(sites, ast.unparse(node.value), code) if is_parameter else in_place[-1]
            )
    yield from map(tuple, (at_origin, in_place))


def _replace_layer(site: _Site, current: LayerSpec | None, spec: LayerSpec) -> Edit:
    """An argument that keeps its value keeps its code, since the line may build layers of several sizes."""
    if spec.expression:
        return create_edit(site.file, "replace", site.call, f"lambda x: {spec.expression}")
    codes = {
        repr(value): _Code(site.file.get_text(site.arguments[name]))
        for name, value in (current.arguments if current else {}).items()
        if name in site.arguments and not isinstance(site.arguments[name], ast.Constant)
    }
    arguments = {name: codes.get(repr(value), value) for name, value in spec.arguments.items()}
    return create_edit(site.file, "replace", site.call, str(replace(spec, arguments=arguments)))


class _Code:
    """An argument that is written as it stands."""

    def __init__(self, text: str):
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _is_element(site: _Site) -> bool:
    parent = site.file.parents[site.call]
    return isinstance(parent, ast.List) or (isinstance(parent, ast.Call) and len(parent.args) > 1)


def _remove_layer(site: _Site) -> Edit:
    if _is_element(site):
        return create_edit(site.file, "remove", site.call)
    return create_edit(site.file, "replace", site.call, str(RemoveLayer.spec))


def _insert_element(
    workspace: Workspace, plan: Plan, finding: Finding, spec: LayerSpec
) -> Iterator[Candidate]:
    """For a layer that is missing from a sequential container."""
    path = finding.pt_layer or ""
    if not get_attribute_name(path).isdigit():
        return
    prefix, index = path.removesuffix(get_attribute_name(path)), int(get_attribute_name(path))
    for kind, neighbour in (("insert-after", index - 1), ("insert-before", index + 1)):
        if layer := plan.target.layers.get(plan.target_paths.get(f"{prefix}{neighbour}") or ""):
            for site in filter(_is_element, _find_sites(workspace, layer.construction_stack)[:1]):
                yield (create_edit(site.file, kind, site.call, str(spec)),)  # type: ignore[arg-type]


def _wrap_in_parameter(workspace: Workspace, finding: Finding, fix: WrapInParameter) -> Iterator[Candidate]:
    if finding.ms_source and (file := workspace.parse_file(finding.ms_source)):
        for node in file.parents:
            if isinstance(node, ast.Assign) and node.lineno == finding.ms_source.line:
                yield (create_edit(file, "replace", node.value, fix.format_code(file.get_text(node.value))),)


def _remove_gradient_cuts(workspace: Workspace, source: SourceLocation | None) -> Iterator[Candidate]:
    """In the function around `source`, each call that makes a tensor without a history."""
    file, function = workspace.find_function(source) or (None, None)
    for call in ast.walk(function) if function else ():
        if file and isinstance(call, ast.Call) and call.args:
            name = ast.unparse(call.func)
            if name.rpartition(".")[2] in ("stop_gradient", "Parameter", "Tensor"):
                code = file.get_text(call.args[0]).removesuffix(".asnumpy()")
                yield (create_edit(file, "replace", call, code, reason=f"{name} cuts the gradient"),)
