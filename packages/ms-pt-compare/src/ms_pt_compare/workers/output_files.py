"""Protection of the user's files from `record --to` and `--save-ms-weights`.

A worker never writes to the requested path. It writes to a temporary one that the calling process owns, so
that a failed or killed worker replaces nothing and leaves nothing behind.
"""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tierkit.system.files import write_atomically


@contextmanager
def stage_recording(path: Path) -> Iterator[int]:
    """Yield the descriptor of an unnamed file, which is copied to `path` if the block succeeds."""
    with tempfile.TemporaryFile(dir=path.parent) as staged_file:
        yield staged_file.fileno()
        staged_file.seek(0)
        with write_atomically(path.resolve()) as temporary_path, temporary_path.open("wb") as output_file:
            shutil.copyfileobj(staged_file, output_file)


@contextmanager
def stage_checkpoint(path: Path) -> Iterator[Path]:
    """Yield a path in a directory that does not exist yet. A file there replaces `path` on success."""
    staged_path = path.resolve().with_name(f".{uuid.uuid4().hex}") / path.name
    try:
        yield staged_path
        if staged_path.exists():
            staged_path.replace(path.resolve())
    finally:
        shutil.rmtree(staged_path.parent, ignore_errors=True)
