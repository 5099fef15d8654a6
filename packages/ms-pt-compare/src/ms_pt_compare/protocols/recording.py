"""The recording format: a zip file of .npy arrays and one JSON index."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ms_pt_compare.protocols.reference import Items, ReferenceProvider, RequestType, create_key_filter
from ms_pt_compare.schema.options import Options
from tierkit.errors import InputError

RECORDING_SCHEMA = 2
# Schema 1 lacks these, and the responses for further scenarios.
_OPTIONAL_REQUESTS = (
    RequestType.SCENARIOS,
    RequestType.RANDOM_SITES,
    RequestType.COVERAGE,
    RequestType.DECODE_STEP,
    RequestType.ROUNDING,
)
_SCENARIO_REQUESTS = (RequestType.TRACE, RequestType.VALUES, RequestType.ROUNDING)
_INDEX_NAME = "ms-pt-compare.json"
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
)


def _list_request_types(options: Options) -> dict[RequestType, str]:
    """The requests that a comparison with these options makes, each with the flag that causes it."""
    flags = dict.fromkeys(
        (RequestType.TRACE, RequestType.WEIGHTS, RequestType.VALUES, RequestType.PROBES), "-pt"
    )
    if options.precision:
        flags[RequestType(options.precision)] = f"--precision {options.precision}"
    if options.train:
        flags |= dict.fromkeys(
            (RequestType.TRAINING_TRACE, RequestType.TRAINING_VALUES, RequestType.STEPS), "--train"
        )
    return flags


def write_recording(descriptor: int, provider: ReferenceProvider, options: Options) -> None:
    with os.fdopen(descriptor, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as archive:
        responses = {
            request_type.value: _write_response(archive, provider, request_type, 0)
            for request_type in (*_list_request_types(options), *_OPTIONAL_REQUESTS)
        }
        responses |= {
            _get_topic(request_type, index): _write_response(archive, provider, request_type, index)
            for index in provider.list_recordable_scenarios()
            for request_type in _SCENARIO_REQUESTS
        }
        archive.writestr(
            _INDEX_NAME, json.dumps({"schema": RECORDING_SCHEMA, "topics": responses}), zipfile.ZIP_DEFLATED
        )


def _get_topic(request_type: RequestType, scenario_index: int) -> str:
    return f"{request_type.value}-{scenario_index}" if scenario_index else request_type.value


def _write_response(
    archive: zipfile.ZipFile, provider: ReferenceProvider, request_type: RequestType, scenario_index: int
) -> list[Any]:
    """Returns the index entries: `[key, value]`, or `[key]` for an array in the archive."""
    entries: list[Any] = []

    def store_item(key: str, value: Any) -> None:
        is_array = isinstance(value, np.ndarray)
        if is_array:
            with archive.open(
                f"{_get_topic(request_type, scenario_index)}/{len(entries)}.npy", "w", force_zip64=True
            ) as member:
                np.save(member, value, allow_pickle=False)
        entries.append([key] if is_array else [key, value])

    provider.handle_request(request_type, create_key_filter(None), store_item, scenario_index)
    return entries


def is_recording(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _INDEX_NAME in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


class RecordedReference:
    def __init__(self, path: str, options: Options):
        self._path = path
        with self._translate_errors():
            self._archive = zipfile.ZipFile(path)
            index = json.loads(self._archive.read(_INDEX_NAME))
            if not 1 <= index["schema"] <= RECORDING_SCHEMA:
                raise InputError(
                    f"{path} has schema {index['schema']}; this release reads up to {RECORDING_SCHEMA}"
                )
            self._responses: dict[str, list[Any]] = index["topics"]
            if self._archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        for request_type, flag in _list_request_types(options).items():
            if request_type.value not in self._responses:
                raise InputError(f"{path} was recorded without {flag}; record it again with that flag")

    def request_items(
        self, request_type: RequestType, keys: Collection[str] | None = None, scenario_index: int = 0
    ) -> Items:
        is_requested, topic = create_key_filter(keys), _get_topic(request_type, scenario_index)
        with self._translate_errors():
            for index, (key, *value) in enumerate(self._responses[topic]):
                if is_requested(key) or is_requested(key.partition("/")[0]):
                    yield key, value[0] if value else self._read_array(f"{topic}/{index}.npy")

    def has_response(self, request_type: RequestType, scenario_index: int = 0) -> bool:
        return _get_topic(request_type, scenario_index) in self._responses

    def close(self) -> None:
        self._archive.close()

    def _read_array(self, name: str) -> Any:
        return np.load(io.BytesIO(self._archive.read(name)), allow_pickle=False)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        except _CORRUPTION_ERRORS as error:
            raise InputError(
                f"{self._path} is damaged, or was not written by `ms-pt-compare record` ({error})"
            ) from None
