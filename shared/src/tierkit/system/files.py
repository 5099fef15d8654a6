"""Reading the files that users write, and atomic writes, so that a killed process leaves no partial file."""

import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tierkit.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

StrPath = str | os.PathLike[str]
FileVersions = dict[str, tuple[int, ...] | None]


def read_text(path: StrPath) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_toml(path: StrPath) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def read_json(path: StrPath, *, schema: int = 1) -> dict[str, Any]:
    """Read one of this project's JSON files, whose `schema` must be from 1 up to the given number."""
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("schema"), int):
        raise InputError(f'{path} has no "schema" number')
    if not 1 <= document["schema"] <= schema:
        raise InputError(f"{path} has schema {document['schema']}; this release reads up to {schema}")
    return document


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON: NumPy numbers become Python numbers, and NaN and infinity become null."""
    return json.dumps(to_json_value(value), indent=indent, allow_nan=False)


def to_json_value(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return to_json_value(value.tolist()) if hasattr(value, "tolist") else value


def write_json(path: StrPath, document: Mapping[str, Any], *, schema: int = 1) -> None:
    write_text(path, to_json({"schema": schema, **document}, indent=1) + "\n")


def write_text(path: StrPath, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a path to write to, with the same suffix, and move it onto `path` once the block succeeds."""
    target = Path(path)
    temporary_path = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def check_output_path(
    path: StrPath,
    *,
    inputs: Iterable[StrPath] = (),
    is_earlier_output: Callable[[Path], bool] = lambda _: False,
    overwrite: bool | None = None,
) -> None:
    """Raise `InputError` unless the command may write to `path`.

    One of `inputs` is never replaced, by whatever path or link. Any other existing file is replaced only if
    `is_earlier_output` accepts it or `overwrite` is true; None means that the command has no such flag.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if not target.exists():
        return
    for input_path in (Path(input_path).expanduser() for input_path in inputs):
        if input_path.exists() and input_path.samefile(target):
            raise InputError(f"cannot write {path}: it is the input {input_path}; choose another path")
    if not overwrite and not is_earlier_output(target):
        advice = "choose another path" + ("" if overwrite is None else ", or pass --overwrite")
        raise InputError(f"{path} exists and is not an earlier output of this kind; {advice}")


def make_directory(path: StrPath) -> Path:
    """Create the directory if it does not exist, and return its absolute path."""
    directory = Path(path).expanduser().absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the directory {path}: {error.strerror}") from None
    return directory


def create_run_directory(parent: StrPath) -> Path:
    """Create `parent/YYYYmmddHHMMSS`, with a suffix if that name is taken."""
    root, stamp = make_directory(parent), time.strftime("%Y%m%d%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{index}" for index in itertools.count(2)))
    while True:
        directory = root / next(names)
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot create a directory in {parent}: {error.strerror}") from None
        return directory


def read_file_versions(paths: Iterable[StrPath]) -> FileVersions:
    """Values that change whenever a file is saved; None for a missing file."""
    versions: FileVersions = {}
    for path in map(str, paths):
        try:
            status = os.stat(path)  # noqa: PTH116
            versions[path] = status.st_mtime_ns, status.st_size, status.st_ino
        except OSError:
            versions[path] = None
    return versions
