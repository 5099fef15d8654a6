"""Repeated imports of the user's code in one process, from edited files or from patched copies in memory."""

import importlib
import linecache
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import Any
from unittest import mock

from ms_pt_compare.workers.code_swap import swap_code
from tierkit.models.source_locations import clear_source_caches, is_installed_file, is_user_file

_MIN_SWAPPED_MODULE_COUNT = 50  # a smaller package is imported again


class SourceLoader:
    def __init__(self, report_file: Callable[[str], None]):
        """`report_file` is called before each of the user's files is read."""
        self._report_file, self._framework_modules = report_file, set(sys.modules)
        self._originals: dict[str, bytes] = {}
        self._previous_contents: dict[str, bytes | None] = {}
        """Of an earlier comparison; None for a file that has had several."""
        self._overlay: dict[str, bytes] = {}

    def read_original(self, path: str) -> bytes:
        """The file as it was when this comparison first read it."""
        if path not in self._originals:
            self._report_file(path)
            content = self._originals[path] = Path(path).read_bytes()
            if self._previous_contents.setdefault(path, content) != content:
                self._previous_contents[path] = None
        return self._originals[path]

    def unload_user_modules(self) -> None:
        """Even an unchanged module may hold state from the last comparison."""
        self._unload_modules([path for path in self._originals if not is_installed_file(path)])
        self._originals.clear()

    @contextmanager
    def import_sources(self, overlay: Mapping[str, bytes]) -> Iterator[None]:
        """Within the block, an import of a path in `overlay` gets that content instead of the file's."""
        paths = [path for path in {*overlay, *self._overlay} if overlay.get(path) != self._overlay.get(path)]
        self._unload_modules([path for path in paths if not self._swap_code(path, overlay)])
        self._overlay, get_code = dict(overlay), SourceFileLoader.get_code
        for path, content in overlay.items():
            linecache.cache[path] = len(content), None, decode_source(content).splitlines(keepends=True), path

        def get_current_code(loader: SourceFileLoader, name: str) -> Any:
            path = loader.path
            if is_user_file(path) and not is_installed_file(path):
                self.read_original(path)
            if (
                path in overlay or self._previous_contents.get(path, b"") is None
            ):  # its bytecode may look current
                return loader.source_to_code(overlay.get(path) or self.read_original(path), path)
            return get_code(loader, name)

        with mock.patch.object(SourceFileLoader, "get_code", get_current_code):
            yield

    def _swap_code(self, path: str, overlay: Mapping[str, bytes]) -> bool:
        """Whether the file is part of a large package, and its functions could be replaced where they are."""
        names = [name for name, file in self._list_module_files().items() if file == path]
        prefix = f"{names[0].partition('.')[0]}." if names else ""
        if not names or sum(name.startswith(prefix) for name in sys.modules) < _MIN_SWAPPED_MODULE_COUNT:
            return False
        linecache.cache.pop(path, None)
        clear_source_caches()
        return swap_code(
            path, *(item.get(path) or self.read_original(path) for item in (self._overlay, overlay))
        )

    def _list_module_files(self) -> dict[str, str]:
        return {
            name: getattr(module, "__dict__", {}).get("__file__") or ""  # getattr would wake a lazy module
            for name, module in sys.modules.items()
            if name not in self._framework_modules
        }

    def _unload_modules(self, changed_paths: Collection[str]) -> None:
        """A module enters `sys.modules` last when its import ends, so its dependents follow it there."""
        files = self._list_module_files()
        packages: set[str] = set()
        for name, path in files.items():
            if path in changed_paths or (
                packages and path in self._originals and not is_installed_file(path)
            ):
                packages.add(name.partition(".")[0])
        for name in files:
            if name.partition(".")[0] in packages:
                del sys.modules[name]
        for path in changed_paths:
            linecache.cache.pop(path, None)
        if changed_paths:
            clear_source_caches()
            importlib.invalidate_caches()
