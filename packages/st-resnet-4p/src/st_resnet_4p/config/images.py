"""Listing and validation of image directories. MindSpore's loader silently skips a file that it cannot
read, and a truncated JPEG kills its process."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from tierkit.errors import InputError

_LOADER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
# Pillow has no plugin for the last of these, which phones write.
_IMAGE_SUFFIXES = {*Image.registered_extensions(), ".jfif", ".jxl", ".avif", ".heic", ".heif"} - {
    ".pdf",
    ".h5",
}
_JPEG_START, _JPEG_END, _PNG_START, _PNG_END = b"\xff\xd8", b"\xff\xd9", b"\x89PNG", b"IEND\xaeB`\x82"
_MAX_LISTED_COUNT = 5


def list_images(split_directory: Path) -> dict[str, list[Path]]:
    """The images of each class. Raises `InputError` for an image that the loader would skip."""
    images: dict[str, list[Path]] = {}
    skipped_paths = []
    for directory_name, subdirectories, file_names in os.walk(split_directory, followlinks=True):
        directory = Path(directory_name)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for path in (directory / name for name in sorted(file_names)):
            suffix = path.suffix.lower()
            if directory.parent == split_directory and suffix in _LOADER_SUFFIXES:
                if path.name.startswith("._"):
                    raise InputError(f"{path} is macOS metadata, which the loader would take for an image")
                images.setdefault(directory.name, []).append(path)
            elif suffix in _IMAGE_SUFFIXES:
                skipped_paths.append(path)
    requirement = "it needs one directory for each class, with JPEG, PNG or BMP files directly in it"
    if not images:
        raise InputError(f"no images in {split_directory}: {requirement}")
    if skipped_paths:
        raise InputError(f"the loader would skip {_format_paths(skipped_paths)}: {requirement}")
    return images


def check_images(paths: list[Path]) -> None:
    """Raise `InputError` if any file is damaged."""
    worker_count = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(worker_count) as pool:
        shards = (paths[index::worker_count] for index in range(worker_count))
        damaged = pool.map(lambda shard: [path for path in shard if not _is_complete_image(path)], shards)
        if damaged_paths := sorted(path for shard in damaged for path in shard):
            raise InputError(
                f"cannot decode {_format_paths(damaged_paths)}: damaged, truncated or not an image"
            )


def _is_complete_image(path: Path) -> bool:
    """Decodes only a file without the usual first and last bytes, so that ImageNet takes seconds."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_PNG_START))
            file.seek(-len(_PNG_END), os.SEEK_END)
            end = file.read()
        if (start.startswith(_JPEG_START) and end.endswith(_JPEG_END)) or (start, end) == (
            _PNG_START,
            _PNG_END,
        ):
            return True
        with Image.open(path, formats=["JPEG", "PNG", "BMP"]) as image:
            image.load()
    except (OSError, SyntaxError, ValueError):
        return False
    return True


def _format_paths(paths: list[Path]) -> str:
    remaining_count = len(paths) - _MAX_LISTED_COUNT
    return ", ".join(map(str, paths[:_MAX_LISTED_COUNT])) + (
        f" and {remaining_count} more" if remaining_count > 0 else ""
    )
