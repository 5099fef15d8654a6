"""The kind, the weights and the settings of a MindSpore cell, in terms that both frameworks share."""

import functools
import re
from typing import Any

from mindspore import mint, nn

from ms_pt_compare.backends.common.introspection import get_numeric_attributes, list_source_lines
from ms_pt_compare.layers.registry import KINDS, get_family, get_weight_role, normalize_settings, parse_kind
from ms_pt_compare.schema.trace import CUSTOM, Settings, Shape, join_path
from tierkit.mindspore_support.private_api import (
    get_cell_attribute_names,
    get_child_cells,
    get_direct_tensors,
    get_primitives,
)
from tierkit.mindspore_support.tensors import get_dtype_name

_CONTAINER_KINDS = ("sequentialcell", "celllist", "celldict")
_BATCH_STATISTICS = {True: "batch", False: "frozen", None: None}


@functools.cache
def _find_builtin_class(cell_type: Any) -> Any:
    """MindSpore's class whose `construct` this class has, unless it overrides it."""
    base = next(base for base in cell_type.__mro__ if base.__module__.startswith("mindspore."))
    return base if base is not nn.Cell and cell_type.construct is base.construct else None


def is_mint_layer(cell: nn.Cell) -> bool:
    base = _find_builtin_class(cell.__class__)
    name = base.__name__.removesuffix("Ext") if base else ""
    return base is not None and getattr(mint.nn, name, None) is base is not getattr(nn, name, None)


def get_kind_and_rank(cell: nn.Cell) -> tuple[str, int]:
    base = _find_builtin_class(cell.__class__)
    if base is None or "construct" in vars(cell):
        return CUSTOM, 0
    kind, rank = parse_kind(base.__name__)
    return (
        (kind, rank)
        if kind in KINDS or not (kind in _CONTAINER_KINDS or get_child_cells(cell))
        else (CUSTOM, 0)
    )


def find_weights(cell: nn.Cell, *, recursive: bool = True) -> dict[str, tuple[str, Any]]:
    """Each floating-point weight's attribute path and tensor, by role."""
    weights: dict[str, tuple[str, Any]] = {}
    for path, owner in cell.cells_and_names() if recursive else [("", cell)]:
        for attribute, tensor in get_direct_tensors(owner).items():
            if "float" in get_dtype_name(tensor):
                role = join_path(path if path == "out_proj" else "", get_weight_role(attribute))
                weights[attribute if role in weights else role] = join_path(path, attribute), tensor
    return weights


def read_settings(cell: nn.Cell, input_shape: Shape = ()) -> Settings:
    kind, rank = get_kind_and_rank(cell)
    if kind == CUSTOM:
        return get_numeric_attributes(cell, get_cell_attribute_names())
    if kind not in KINDS:
        return {}
    cell = getattr(cell, "bn2d", cell)  # BatchNorm3d wraps a BatchNorm2d
    arguments = _read_arguments(cell, kind)
    if get_family(kind) == "dropout" and "p" not in arguments and hasattr(cell, "keep_prob"):
        return {"p": round(1 - cell.keep_prob, 9), "rank": rank} | (
            {"keep_prob": cell.keep_prob} if kind == "dropout" else {}
        )
    arguments |= (
        _read_window(cell, kind, rank)
        if hasattr(cell, "pad_mode")
        else _translate_arguments(cell, kind, arguments, input_shape)
    )
    return normalize_settings(kind, rank, arguments, input_shape)


def _read_arguments(cell: nn.Cell, kind: str) -> Settings:
    """PyTorch's parameters, from the cell's attributes or its primitives'. A weight is given as its shape."""
    arguments = {}
    for name in (*KINDS[kind].parameters, "padding_mode"):
        ms_name = KINDS[kind].ms_names.get(name, name)
        values = [vars(cell).get(ms_name), vars(cell).get(name), _get_primitive_attribute(cell, ms_name)]
        value = next((value for value in values if value is not None), None)
        if isinstance(value, int | float | str | tuple | list) and (
            name != "bias" or get_family(kind) == "recurrent"
        ):
            arguments[name] = value
    arguments |= {
        role: tuple(tensor.shape) for role, (_, tensor) in find_weights(cell, recursive=False).items()
    }
    if "bias" in arguments and get_family(kind) != "recurrent" and vars(cell).get("has_bias") is False:
        del arguments["bias"]  # one that was assigned afterwards is not added
    if get_family(kind) == "norm":
        arguments["affine"] = bool(cell.trainable_params())
    elif get_family(kind) == "recurrent":
        arguments["input_size"] = next(iter(get_direct_tensors(cell).values())).shape[-1]
    return arguments


def _translate_arguments(cell: nn.Cell, kind: str, arguments: Settings, input_shape: Shape) -> Settings:
    """The arguments that MindSpore stores in another form."""
    match kind:
        case "gelu" if isinstance(arguments.get("approximate"), bool):
            return {"approximate": "tanh" if arguments["approximate"] else "none"}
        case "layernorm" if hasattr(cell, "begin_norm_axis") and input_shape:
            return {"normalized_shape": input_shape[cell.begin_norm_axis :]}
        case "batchnorm":
            return {"statistics": _BATCH_STATISTICS[getattr(cell, "use_batch_statistics", None)]}
        case "rnn":
            return {"nonlinearity": "relu" if "relu" in cell.rnn.cell.__name__ else "tanh"}
        case "rrelu":
            return {"lower": float(cell.lower), "upper": float(cell.upper)}
        case _ if get_family(kind) == "pad" and isinstance(arguments.get("padding"), list):
            return {"padding": tuple(size for ends in reversed(arguments["padding"]) for size in ends)}
    return {}


def _read_window(cell: nn.Cell, kind: str, rank: int) -> Settings:
    """The classic layers store their sizes with leading axes that the user did not pass."""

    def take_trailing(value: Any, count: int = rank) -> Any:
        return tuple(value[-count:]) if isinstance(value, tuple | list) else value

    mode = cell.pad_mode.lower()
    arguments = {
        name: take_trailing(getattr(cell, name, 1)) for name in ("kernel_size", "stride", "dilation")
    }
    if get_family(kind) == "pool":
        pad_list = _get_primitive_attribute(cell, "pad_list")
        padding = (
            take_trailing(pad_list, 2 * rank)
            if pad_list
            else take_trailing(_get_primitive_attribute(cell, "pads"))
        )
        arguments["dilation"] = take_trailing(_get_primitive_attribute(cell, "dilation") or 1)
        if mode == "same":
            arguments["count_include_pad"] = False
    else:
        padding = take_trailing(cell.padding, 2 * rank)
        arguments |= {
            "output_padding": 0,
            "appended_zeros": take_trailing(getattr(cell, "output_padding", 0)),
        }
    return {**arguments, "padding": padding if mode == "pad" else mode}


def _get_primitive_attribute(cell: nn.Cell, name: str) -> Any:
    tables = (
        table for primitive in get_primitives(cell).values() for table in (primitive.attrs, vars(primitive))
    )
    return next((table[name] for table in tables if name in table), None)


def find_operators(cell: nn.Cell) -> dict[str, Settings]:
    """Each primitive's class, under "type", and numeric attributes: those that the cell holds, and one with
    a surprising default that `construct` may create and call at once."""
    operators = {
        f"self.{name}": {
            **{
                key: value
                for key, value in (vars(primitive) | primitive.attrs).items()
                if type(value) in (int, float)
            },
            "type": type(primitive).__name__,
        }
        for name, primitive in get_primitives(cell).items()
    }
    code = "\n".join(line.code for line in list_source_lines(type(cell).construct))
    for match in re.finditer(r"\b(?:ops|P)\.L2Normalize\((axis=)?-?\d*\)", code):
        operators[match[0]] = {"type": "L2Normalize", "epsilon": 1e-4}
    return operators
