"""The user's files with edits applied in memory."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ms_pt_compare.patching.edits import Edit, apply_edits
from ms_pt_compare.patching.source_file import Function, SourceFile
from tierkit.models.source_locations import SourceLocation

_parse_file = functools.lru_cache(maxsize=16)(SourceFile)


@dataclass(frozen=True)
class Workspace:
    read_original: Callable[[str], bytes]
    contents: dict[str, bytes] = field(default_factory=dict)
    """Of the files that were edited."""

    def read_file(self, path: str) -> bytes:
        return self.contents.get(path) or self.read_original(path)

    def parse_file(self, source: SourceLocation | None) -> SourceFile | None:
        """None if the file no longer has that line, as for a recording from another machine."""
        if source is None:
            return None
        try:
            file = _parse_file(source.file, self.read_file(source.file))
        except (OSError, SyntaxError, ValueError):
            return None
        lines = [line.strip() for line in file.lines[source.line - 1 : source.line]]
        return file if lines and source.code in ("", *lines) else None

    def find_function(self, source: SourceLocation | None) -> Function | None:
        """The innermost function around `source`, with its file."""
        file = self.parse_file(source)
        node = file.find_function(source.line) if source and file else None
        return (file, node) if file and node else None

    def apply_edits(self, edits: Iterable[Edit]) -> Workspace:
        edits = list(edits)
        contents = {
            path: apply_edits(self.read_file(path), [edit for edit in edits if edit.file == path])
            for path in {edit.file for edit in edits}
        }
        changed = {
            path: text
            for path, text in (self.contents | contents).items()
            if text != self.read_original(path)
        }
        return Workspace(self.read_original, changed)

    def locate_in_original(self, path: str, line: int) -> SourceLocation:
        """An inserted line maps to the line that follows it."""
        original = self.read_original(path)
        matcher = difflib.SequenceMatcher(
            None, original.splitlines(), self.read_file(path).splitlines(), False
        )
        for _, start, end, new_start, new_end in matcher.get_opcodes() if path in self.contents else ():
            if new_start < line <= new_end:
                line = max(min(start + line - new_start, end), start + 1)
                break
        return SourceLocation(path, line, _parse_file(path, original).lines[line - 1].strip())
