"""A net's inputs: shapes and types as people type them, random values, and .npy or .npz files."""

import ast
import inspect
import math
import re
import unicodedata
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from tierkit.errors import InputError
from tierkit.models.pytree import Placeholder, create_template, fill_template, list_leaves, map_leaves
from tierkit.system.files import StrPath
from tierkit.system.suggestions import format_suggestion

_DTYPES = {
    **{name: name for name in ("float16", "float32", "float64", "bool")},
    **{name: name for name in ("int8", "int16", "int32", "int64", "uint8")},
    **{"fp16": "float16", "f16": "float16", "half": "float16"},
    **{"fp32": "float32", "f32": "float32", "float": "float32"},
    **{"fp64": "float64", "f64": "float64", "double": "float64"},
    **{"int": "int32", "i32": "int32", "long": "int64", "i64": "int64", "bool_": "bool", "boolean": "bool"},
}
# Each input is held more than once: by this process, by a framework, and as the first layer's output.
_COPIES_IN_MEMORY = 4
_ARRAY_MARK = "\0array "
_INTEGER_NAME = re.compile(r"(^|_)(ids|mask|labels)$")


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    dtype: str = "float32"
    name: str | None = None
    """For a keyword argument."""


@dataclass(frozen=True)
class ModelInputs:
    """The `(args, kwargs)` of one call, flattened once: the arrays, and a template that holds the rest."""

    arrays: list[NDArray[Any]]
    template: tuple[tuple[Any, ...], dict[str, Any]]

    @classmethod
    def from_arguments(cls, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> "ModelInputs":
        arguments = tuple(args), kwargs or {}
        return cls(list_leaves(arguments, np.ndarray), create_template(arguments, np.ndarray))

    def replace_arrays(self, arrays: Sequence[NDArray[Any]]) -> "ModelInputs":
        return ModelInputs(list(arrays), self.template)

    def call_model(self, model: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        """Call `model` with one of `tensors` in the position of each array."""
        args, kwargs = fill_template(self.template, list(tensors))
        return model(*args, **kwargs)

    @classmethod
    def from_template_text(cls, arrays: list[NDArray[Any]], text: str) -> "ModelInputs":
        def restore_placeholder(item: str) -> Any:
            return Placeholder(item.removeprefix(_ARRAY_MARK)) if item.startswith(_ARRAY_MARK) else item

        return cls(arrays, map_leaves(ast.literal_eval(text), str, restore_placeholder))

    def format_template(self) -> str:
        """The template as a Python literal."""
        text = repr(map_leaves(self.template, Placeholder, lambda index: f"{_ARRAY_MARK}{index}"))
        try:
            ast.literal_eval(text)
        except (ValueError, SyntaxError):
            raise InputError(
                "the inputs may hold only tensors, arrays, numbers, strings, None, lists, tuples and dicts"
            ) from None
        return text

    def add_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> "ModelInputs":
        """The same call with further arguments, which hold no array."""
        return ModelInputs(self.arrays, ((*self.template[0], *args), self.template[1] | kwargs))

    def name_arrays(self) -> dict[str, NDArray[Any]]:
        """Keys for an .npz file: a keyword argument's name, or else NumPy's name for a position."""
        names = {
            int(value): name for name, value in self.template[1].items() if isinstance(value, Placeholder)
        }
        return {names.get(index, f"arr_{index}"): array for index, array in enumerate(self.arrays)}

    def list_parameter_names(self, function: Callable[..., Any]) -> list[str]:
        """For each array, the parameter of `function` that it is passed to or nested in."""
        positional_names = [*inspect.signature(function).parameters, *[""] * len(self.template[0])]
        arguments = [*zip(positional_names, self.template[0], strict=False), *self.template[1].items()]
        return [name for name, value in arguments for _ in list_leaves(value, Placeholder)]

    def __str__(self) -> str:
        return ", ".join(f"{array.dtype}{list(array.shape)}" for array in self.arrays)


def parse_inputs(shapes: str | Sequence[Any], dtypes: str | Sequence[Any] | None = None) -> list[InputSpec]:
    """Read the values of `-i` and `-dtype`, as text or as lists. One type serves all inputs.

    In `"[2,8], attention_mask=[2,8]"` the second is a keyword argument. Names such as `input_ids` imply
    int64.
    """
    keywords = re.findall(r"(\w+)\s*=", shapes) if isinstance(shapes, str) else []
    parsed = _parse_shapes(re.sub(r"\w+\s*=", "", str(shapes)) if keywords else shapes)
    if len(set(keywords)) < len(keywords) or len(keywords) > len(parsed):
        raise InputError(
            f"cannot read the input shapes {shapes!r}: give each name once, with its shape in brackets"
        )
    parameters = [None] * (len(parsed) - len(keywords)) + keywords
    default_names = ["int64" if _INTEGER_NAME.search(name or "") else "float32" for name in parameters]
    names = _parse_dtypes(dtypes) if dtypes else default_names
    if len(names) == 1:
        names *= len(parsed)
    if len(names) != len(parsed):
        raise InputError(f"{len(names)} input types were given for {len(parsed)} input shapes")
    specs = list(map(InputSpec, parsed, names, parameters))
    _check_input_size(sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs))
    return specs


def generate_inputs(specs: Sequence[InputSpec], *, seed: int = 0, int_limit: int = 2) -> list[NDArray[Any]]:
    """Seeded values: standard normal floats, fair booleans, and integers from 0 to below `int_limit`."""
    generator = np.random.default_rng(seed)

    def generate_array(spec: InputSpec) -> Any:
        dtype = np.dtype(spec.dtype)
        if dtype.kind == "f":
            return generator.standard_normal(spec.shape, dtype=np.float32)
        if len(spec.shape) == 2 and "attention_mask" in (spec.name or ""):
            return generate_padding_mask(spec.shape)
        limit = 2 if dtype.kind == "b" else min(int_limit, np.iinfo(dtype).max + 1)
        return generator.integers(0, limit, spec.shape, dtype=dtype)

    return [np.asarray(generate_array(spec), dtype=spec.dtype) for spec in specs]


def generate_padding_mask(shape: tuple[int, ...]) -> NDArray[Any]:
    """The first row is full, and the others are padded on the right."""
    lengths = shape[1] - np.arange(shape[0]) * 2 % shape[1]
    return np.arange(shape[1]) < lengths[:, None]


def read_array_names(paths: Sequence[StrPath]) -> list[str]:
    """The key of each array that `load_inputs` returns; empty for that of a .npy file."""
    names = []
    for path in (Path(path).expanduser() for path in paths):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names += [name.removesuffix(".npy") for name in archive.namelist()]
        else:
            names.append("")
    return names


def bind_inputs(arrays: Sequence[NDArray[Any]], names: Sequence[str | None]) -> ModelInputs:
    """An array without a name is positional."""
    pairs = list(zip(names, arrays, strict=True))
    return ModelInputs.from_arguments(
        [array for name, array in pairs if not name], {name: array for name, array in pairs if name}
    )


def load_inputs(paths: Sequence[StrPath]) -> list[NDArray[Any]]:
    """The arrays of .npy and .npz files, in the order given and stored. Pickled data is refused."""
    arrays = [array for path in paths for array in _load_file(Path(path).expanduser())]
    if not arrays:
        raise InputError(f"no arrays in {', '.join(map(str, paths))}")
    return arrays


def _load_file(path: Path) -> list[NDArray[Any]]:
    try:
        _check_input_size(path.stat().st_size)
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = [loaded]
        else:
            with loaded:
                _check_input_size(sum(member.file_size for member in loaded.zip.infolist()))
                arrays = list(loaded.values())
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not a complete .npy or .npz file of numbers (pickles are refused)"
        ) from None
    if not all(isinstance(array, np.ndarray) and array.dtype.kind in "biuf" for array in arrays):
        raise InputError(f"{path} holds something other than arrays of real numbers or booleans")
    return [array.astype(array.dtype.newbyteorder("="), order="C", copy=False) for array in arrays]


def _parse_shapes(shapes: str | Sequence[Any]) -> list[tuple[int, ...]]:
    value: Any = shapes
    if isinstance(shapes, str):
        text = unicodedata.normalize("NFKC", shapes).strip().strip("'\"")
        text = re.sub(r"(?<=\d)(\s*[xX*\N{MULTIPLICATION SIGN}]\s*|\s+)(?=\d)", ",", text)
        text = re.sub(r"(?<=[\])])\s*;?\s*(?=[\[(])", ",", text)
        if ";" in text:
            text = ",".join(f"[{part}]" for part in text.split(";") if part.strip())
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            value = None
    if isinstance(value, int):
        value = [value]
    if isinstance(value, list | tuple) and value:
        nested = value if all(isinstance(item, list | tuple) for item in value) else [value]
        if all(type(size) is int and size > 0 for shape in nested for size in shape):
            return [tuple(shape) for shape in nested]
    raise InputError(
        f"cannot read the input shapes {shapes!r}: give sizes above zero, as in [[2,3,64,64],[2,8]]"
    )


def _parse_dtypes(dtypes: str | Sequence[Any]) -> list[str]:
    text = dtypes if isinstance(dtypes, str) else ",".join(getattr(t, "__name__", str(t)) for t in dtypes)
    names = []
    for word in re.findall(r"[\w.]+", unicodedata.normalize("NFKC", text)):
        name = word.lower().rpartition(".")[2]  # np.float32, torch.long
        if name not in _DTYPES:
            hint = (
                format_suggestion(name, _DTYPES) or f"; use one of {', '.join(sorted(set(_DTYPES.values())))}"
            )
            raise InputError(f"unknown input type {word!r}{hint}")
        names.append(_DTYPES[name])
    return names


def _check_input_size(size: int) -> None:
    available = psutil.virtual_memory().available
    if size * _COPIES_IN_MEMORY > available:
        raise InputError(
            f"the inputs are too large: {size // 2**20:,} MiB, where the limit is 1/{_COPIES_IN_MEMORY} "
            f"of the {available // 2**20:,} MiB of free memory"
        )
