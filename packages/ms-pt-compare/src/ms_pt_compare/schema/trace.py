"""A model and one run of it as plain data, in terms that both frameworks share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tierkit.models.source_locations import SourceLocation
from tierkit.system.serialization import map_field

Shape = tuple[int, ...]
Settings = dict[str, Any]
Direction = Literal["input", "output"]
CUSTOM = "custom"
"""The kind of a layer whose code is the user's, or that only holds other layers."""
IDENTITY = "identity"
RANDOM_VALUES = "random"
RUNNING_STATISTICS = ("running_mean", "running_var")


class CallKey(NamedTuple):
    """Identifies a call in any run of its model."""

    path: str
    function_name: str
    invocation: int


ROOT_KEY = CallKey("", "", 0)


class TensorLocation(NamedTuple):
    """An input or output tensor of one of the target's calls."""

    call_key: CallKey
    direction: Direction
    tensor_index: int = 0


@dataclass
class Weight:
    name: str
    shape: Shape
    owner: str
    role: str
    """Its attribute in the owner, as PyTorch spells it: weight, bias, running_mean."""
    is_trainable: bool = map_field("trainable")
    is_constant: bool = map_field("constant", default=False)
    """A table or mask that the model's own code fills, and that training does not change."""
    is_persistent: bool = True
    """Whether a checkpoint of its model holds it."""
    is_derived: bool = False
    """Its layer computes it from its other weights, as under weight normalization."""
    is_random: bool | None = None
    """For a constant, whether the constructor draws it or a checkpoint has changed it; None if unknown."""
    initial_value: str = ""
    """The number that all elements have after construction, or `RANDOM_VALUES`; empty if unknown."""
    source: SourceLocation | None = None
    """For a constant, the line that assigns it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class CallSite(NamedTuple):
    file: str
    line: int
    end: tuple[int, int] | None
    """The line and the byte offset at which the call ends; None before Python 3.11."""
    parameters: tuple[str, ...]
    """Of the function or the constructor that it calls."""


@dataclass
class Layer:
    path: str
    type_name: str = map_field("type")
    kind: str = CUSTOM
    parent_path: str | None = map_field("parent", default=None)
    weights: dict[str, str] = field(default_factory=dict)
    """The names of its direct weights, by role."""
    definition_source: SourceLocation | None = map_field("made_at", default=None)
    construction_stack: tuple[CallSite, ...] = map_field(None, default=())
    """The user's calls that led to its construction, innermost first."""
    return_source: SourceLocation | None = map_field("returns_at", default=None)
    """The last `return` of its forward code, if that code is the user's."""
    mentions_dropout: bool = False
    """Only recordings of schema 1 set it, and nothing reads it."""
    files: tuple[str, ...] = ()
    """The user's files that hold its code."""
    is_mint: bool = False
    """It is one of `mindspore.mint.nn`'s own layers, which take PyTorch's arguments."""
    operators: dict[str, Settings] = field(default_factory=dict)
    """The MindSpore primitives that it keeps as attributes."""
    is_unregistered: bool = map_field("unregistered", default=False)
    """It is held in a plain list or dict, where the framework does not see it."""

    @property
    def is_custom(self) -> bool:
        return self.kind == CUSTOM


@dataclass
class TensorSpec:
    """An input or output tensor of a call."""

    node: int
    """Equal values mean the same tensor. For the reference it is an index into `Trace.nodes`."""
    shape: Shape
    dtype: str
    tree_path: str = map_field("place", default="")
    """Its position in the nested arguments or results, such as `[0]['logits']`."""

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclass(eq=False)
class Call:
    """One call of a layer, or of a PyTorch function that has an equivalent layer."""

    index: int
    parent_index: int = map_field("parent")
    path: str = ""
    invocation: int = map_field("nth", default=0)
    """How many calls of the same layer or function precede it."""
    type_name: str = map_field("type", default="")
    kind: str = CUSTOM
    settings: Settings = field(default_factory=dict)
    """For a custom layer, its numeric attributes."""
    weights: dict[str, str] = field(default_factory=dict)
    inputs: list[TensorSpec] = field(default_factory=list)
    outputs: list[TensorSpec] = field(default_factory=list)
    output_structure: Any = map_field("skeleton", default=0)
    """How the reference nests its outputs: their indices, in tuples."""
    source: SourceLocation | None = None
    is_function: bool = map_field("function", default=False)
    has_children: bool = False
    text_outputs: dict[str, str] | None = None
    """For the root call, the strings that it returns, by tree path."""
    argument_template: Any = map_field(None, default=None)
    """The target's `(args, kwargs)`, with a placeholder for each tensor."""
    output_template: Any = map_field(None, default=None)
    """The same for the result of the target's root call."""

    @property
    def key(self) -> CallKey:
        return CallKey(self.path, self.type_name if self.is_function else "", self.invocation)

    @property
    def is_root(self) -> bool:
        return self.index == 0

    @property
    def is_custom(self) -> bool:
        return self.kind == CUSTOM

    @property
    def is_identity(self) -> bool:
        return bool(self.inputs and self.outputs) and self.inputs[0].node == self.outputs[0].node

    @property
    def output_paths(self) -> list[str]:
        return [spec.tree_path for spec in self.outputs]


@dataclass
class Node:
    """One tensor of the reference's run, and the operation that produced it."""

    operation: str
    parents: tuple[int, ...]
    shape: Shape
    call_index: int = map_field("call")
    """The innermost call during which it was produced."""
    source: SourceLocation | None = None
    weights: tuple[str, ...] = ()
    scalars: tuple[Any, ...] = ()
    """The numbers among the operation's arguments."""


@dataclass
class Trace:
    layers: dict[str, Layer]
    weights: dict[str, Weight]
    calls: list[Call]
    nodes: list[Node] = field(default_factory=list)

    @property
    def root(self) -> Call:
        """The call of the model itself, whose path is empty."""
        return self.calls[0]

    def list_ancestors(self, call: Call) -> list[Call]:
        """The calls that enclose `call`, innermost first."""
        ancestors = []
        while call.parent_index >= 0:
            call = self.calls[call.parent_index]
            ancestors.append(call)
        return ancestors

    def get_source(self, call: Call) -> SourceLocation | None:
        """The line that constructs a built-in layer; for a function or custom layer, its computation."""
        layer = self.layers[call.path]
        if call.is_function:
            return call.source
        return (layer.return_source if call.is_custom else None) or layer.definition_source or call.source


def get_attribute_name(path: str) -> str:
    return path.rpartition(".")[2]


def join_path(parent_path: str, name: str) -> str:
    return f"{parent_path}.{name}" if parent_path else name


def is_within(path: str, parent_path: str) -> bool:
    """Whether `path` is `parent_path` or one of its descendants."""
    return not parent_path or f"{path}.".startswith(f"{parent_path}.")


def format_path(path: str) -> str:
    return path or "the net"
