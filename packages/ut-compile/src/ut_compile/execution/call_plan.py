"""The calls that a check makes, by name, and the axes that the user marks as variable."""

import inspect
from collections import defaultdict
from collections.abc import Sequence

import mindspore as ms
from mindspore import nn

from tierkit.errors import InputError
from ut_compile.execution import arguments
from ut_compile.execution.arguments import Arguments
from ut_compile.schema.options import VariableAxis

FIRST, SAME, NEW_VALUES = "the first call", "an identical call", "new input values"
OTHER_BATCH = "another batch size"
_ANY_RANK = (-2,)


def plan_calls(net: nn.Cell, inputs: Arguments, *, other_batch: bool) -> dict[str, Arguments]:
    calls = {FIRST: inputs, SAME: inputs, NEW_VALUES: arguments.derive_other_values(inputs)}
    declared = [tensor.shape[:1] for tensor in arguments.list_tensors(net.get_inputs() or ())]
    is_batch_variable = not declared or any(shape in ((-1,), _ANY_RANK, (None,)) for shape in declared)
    if other_batch and is_batch_variable and (other := arguments.derive_other_batch(inputs)):
        calls[OTHER_BATCH] = other
    for (axis, size), positions in _group_variable_axes(net, inputs).items():
        # A net may accept only multiples of some number, and only up to some length.
        for new_size in (size + 1, 2 * size) if axis or OTHER_BATCH not in calls else ():
            name = f"size {new_size} on axis {axis} of input {positions[0]}"
            calls[name] = arguments.resize_axis(inputs, positions, axis, new_size)
    return calls


def _group_variable_axes(net: nn.Cell, inputs: Arguments) -> dict[tuple[int, int], list[int]]:
    """The inputs' positions by axis and size. Equal ones, such as a text's and its mask's, vary together."""
    groups = defaultdict(list)
    pairs = zip(net.get_inputs() or (), arguments.list_values(inputs), strict=False)
    for position, (declared, value) in enumerate(pairs):
        if isinstance(declared, ms.Tensor) and isinstance(value, ms.Tensor):
            sizes = [None] * value.ndim if declared.shape == _ANY_RANK else declared.shape
            for axis, (declared_size, size) in enumerate(zip(sizes, value.shape, strict=False)):
                if declared_size in (None, -1):
                    groups[axis, size].append(position)
    return groups


def declare_variable_axes(net: nn.Cell, inputs: Arguments, axes: Sequence[VariableAxis]) -> Arguments:
    """Call `set_inputs`, and return the inputs as the positional arguments that it requires."""
    try:
        bound = arguments.call_with_arguments(inspect.signature(net.construct).bind, inputs)
    except TypeError as error:
        raise InputError(f"the inputs do not fit construct: {error}") from None
    if arguments.list_keywords(inputs):
        bound.apply_defaults()
    if bound.kwargs:
        raise InputError(f"variable axes cannot be combined with the keyword-only {', '.join(bound.kwargs)}")
    names = [*bound.arguments, *[""] * len(bound.args)]
    shapes = {n: list(value.shape) for n, value in enumerate(bound.args) if isinstance(value, ms.Tensor)}
    for key, axis in axes:
        selected = [
            shape
            for position, shape in shapes.items()
            if key in (None, position, names[position]) and -len(shape) <= axis < len(shape)
        ]
        if not selected:
            raise InputError(
                f"no tensor input{'' if key is None else f' {key}'} has the variable axis {axis}"
            )
        for shape in selected:
            shape[axis] = None
    net.set_inputs(
        *(
            ms.Tensor(shape=shapes[position], dtype=value.dtype)
            if None in shapes.get(position, ())
            else value
            for position, value in enumerate(bound.args)
        )
    )
    return bound.args
