"""Validation of the API's arguments, so that bad input is refused before any worker starts."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from ms_pt_compare.schema.options import INIT_MODES, PRECISIONS, Options, Request
from tierkit.errors import InputError
from tierkit.models.loading import parse_arguments, parse_net
from tierkit.system.files import StrPath, read_toml
from tierkit.system.suggestions import format_suggestion


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def build_request(
    ms_net: Any,
    pt_net: Any,
    input_shape: Any,
    inputs: Any,
    pairing: Any,
    keywords: dict[str, Any],
    stack: ExitStack,
) -> Request:
    known_names = {field.name for field in fields(Options)}
    for name in keywords.keys() - known_names:
        raise InputError(f"unknown option {name!r}{format_suggestion(name, known_names)}")
    options = Options(**keywords)
    request = Request(
        options, _validate_net(ms_net, options.ms_args), _validate_net(pt_net, options.pt_args), input_shape
    )
    options.ms_python = _resolve_interpreter(options.ms_python, "ms_python", request.ms_net)
    options.pt_python = _resolve_interpreter(options.pt_python, "pt_python", request.pt_net)
    _check_combinations(request, has_inputs=inputs is not None)
    for path in (options.ms_weights, options.save_ms_weights):
        if path and Path(path).suffix not in (".ckpt", ".safetensors"):
            raise InputError(f"{Path(path).name} must end in .ckpt or .safetensors")
    options.pt_weights, options.ms_weights, options.reference = map(
        _resolve_input_path, (options.pt_weights, options.ms_weights, options.reference)
    )
    if options.save_ms_weights:
        request.output_path = options.save_ms_weights = resolve_output_path(options.save_ms_weights)
    if not isinstance(options.input_dtype, str | None):
        dtypes = (
            options.input_dtype if isinstance(options.input_dtype, list | tuple) else [options.input_dtype]
        )
        options.input_dtype = ",".join(getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)
    if options.outputs is not None:
        keys = options.outputs if isinstance(options.outputs, list | tuple) else [options.outputs]
        options.outputs = [part for key in keys for part in str(key).replace(",", " ").split()]
    parse_arguments(options.call_args or "")
    if inputs is not None:
        request.input_files, request.input_template = _store_inputs(inputs, stack)
    request.pairing = dict(pairing if isinstance(pairing, Mapping) else read_toml(pairing) if pairing else {})
    return request


def list_input_paths(request: Request) -> list[StrPath]:
    options = request.options
    sources = [parse_net(net).source for net in (request.ms_net, request.pt_net) if net]
    directory = Path(options.pt_weights or "")
    directory = directory.parent if directory.suffix == ".json" else directory
    return [
        *(directory.iterdir() if options.pt_weights and directory.is_dir() else ()),  # a checkpoint's shards
        *sources,
        *request.input_files,
        *(path for path in (options.pt_weights, options.ms_weights, options.reference) if path),
    ]


def resolve_output_path(path: StrPath) -> str:
    absolute_path = Path(path).expanduser().absolute()
    if absolute_path.is_dir() or not os.access(absolute_path.parent, os.W_OK):
        raise InputError(f"cannot write {absolute_path}")
    return str(absolute_path)


def _resolve_input_path(path: StrPath | None) -> str | None:
    if path and not Path(path).expanduser().exists():
        raise InputError(f"no such file: {path}")
    return str(Path(path).expanduser().absolute()) if path else None


def _validate_net(net: Any, arguments: str | None) -> str | None:
    """The net's name, or None for one that is built."""
    if not is_path(net):
        return None
    parse_net(net, arguments)
    return os.fspath(net)


def _resolve_interpreter(python: str | None, option_name: str, net_name: str | None) -> str | None:
    if not python:
        return None
    path = Path(python).expanduser()
    if not (executable := shutil.which(path) or shutil.which(path / "bin/python")):
        raise InputError(f"cannot run {python}")
    if not net_name:
        raise InputError(f"{option_name} needs a net that is given by name")
    return str(Path(executable).absolute())


def _check_combinations(request: Request, *, has_inputs: bool) -> None:
    options, has_shapes = request.options, request.input_shape is not None
    has_real_weights = options.pt_weights or options.reference or options.init == "keep"
    violations = {
        (
            "--pt-device needs a PyTorch net that is given by name; a built one runs where its weights are"
        ): options.pt_device and not request.pt_net,
        f"init is one of {', '.join(INIT_MODES)}": options.init not in INIT_MODES,
        f"precision is one of {', '.join(PRECISIONS)}": options.precision not in (None, *PRECISIONS),
        "--train and --eval-only contradict each other": options.train and options.eval_only,
        (
            "--save-ms-weights needs real weights: give --pt-weights, or -init keep for the net's own"
        ): options.save_ms_weights and not has_real_weights,
        "--ms-weights needs the checkpoint that it was converted from: give --pt-weights": options.ms_weights
        and not has_real_weights,
        (
            "a recording holds its own inputs and weights; leave out -i, --inputs and --pt-weights"
        ): options.reference and (has_shapes or has_inputs or options.pt_weights or options.call_args),
        "give either the input shapes (-i) or real inputs (--inputs)": not options.reference
        and has_shapes == has_inputs,
    }
    for message, is_violated in violations.items():
        if is_violated:
            raise InputError(message)


def _store_inputs(inputs: Any, stack: ExitStack) -> tuple[list[str], str | None]:
    """The files of the arrays, and how they are nested. A mapping holds keyword arguments."""
    import numpy as np

    from tierkit.models.inputs import ModelInputs
    from tierkit.models.pytree import get_children, map_children

    def convert_tensors(value: Any) -> Any:
        if hasattr(value, "asnumpy") or hasattr(value, "detach"):
            return np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value.numpy(force=True))
        return value if get_children(value) is None else map_children(value, convert_tensors)

    def save_array(array: Any) -> str:
        file = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".npy"))  # noqa: SIM115
        np.save(file.name, convert_tensors(array), allow_pickle=False)
        return file.name

    if isinstance(inputs, Mapping):
        arguments = ModelInputs.from_arguments((), convert_tensors(dict(inputs)))
    else:
        items = inputs if isinstance(inputs, Sequence) and not is_path(inputs) else [inputs]
        arguments = ModelInputs.from_arguments(convert_tensors(list(items)))
        if any(map(is_path, items)) or not arguments.arrays:
            return [os.fspath(item) if is_path(item) else save_array(item) for item in items], None
    return list(map(save_array, arguments.arrays)), arguments.format_template()
