"""A patch as a unified diff, and its application to the user's files."""

import difflib
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ms_pt_compare.patching.workspace import Workspace
from tierkit.models.source_locations import is_installed_file
from tierkit.system.files import write_atomically


def find_base_directory(workspace: Workspace) -> Path:
    """Where `git apply` must run: the working directory if it contains the files, else their common
    parent."""
    directories = [Path(path).resolve().parent for path in workspace.contents]
    common_directory = Path(os.path.commonpath(directories))
    return Path.cwd() if common_directory.is_relative_to(Path.cwd()) else common_directory


def format_diff(workspace: Workspace, *, is_reversed: bool = False) -> bytes:
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for path in sorted(workspace.contents)
        for line in _diff_file(workspace, path, is_reversed)
    )


def _diff_file(workspace: Workspace, path: str, is_reversed: bool) -> Iterator[bytes]:
    name = os.fsencode(Path(path).resolve().relative_to(find_base_directory(workspace)))
    contents = [workspace.read_original(path), workspace.contents[path]]
    old, new = (io.BytesIO(content).readlines() for content in contents[:: -1 if is_reversed else 1])
    return difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)


def find_obstacle(workspace: Workspace) -> str:
    """Why the patch must not be applied; empty if it may be. It is applied to all files or to none."""
    for path in workspace.contents:
        file = Path(path).resolve()
        if is_installed_file(path) or is_installed_file(str(file)):
            return f"{path} belongs to an installed package"
        if not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
            return f"{path} is not writable"
        if file.read_bytes() != workspace.read_original(path):
            return f"{path} changed during the run"
    return ""


def write_sources(workspace: Workspace) -> None:
    for path, content in workspace.contents.items():
        file = Path(path).resolve()
        with write_atomically(file) as temporary_path:
            temporary_path.write_bytes(content)
            shutil.copymode(file, temporary_path)
        # Python takes cached bytecode as current if the size and the second of the last change are equal.
        for cached_file in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            cached_file.unlink(missing_ok=True)
