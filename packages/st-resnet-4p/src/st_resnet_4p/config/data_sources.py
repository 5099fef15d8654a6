"""Recognising and counting a data directory before any rank starts. No framework is needed for that."""

import gzip
import os
import shutil
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from st_resnet_4p.config.images import check_images, list_images
from tierkit.errors import InputError

_HELD_OUT_NAMES = ("val", "validation", "valid", "test")
_MNIST_FILES = {
    "train-images-idx3-ubyte": 16,
    "train-labels-idx1-ubyte": 8,
    "t10k-images-idx3-ubyte": 16,
    "t10k-labels-idx1-ubyte": 8,
}  # with the bytes of each one's header
_CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_RECORD = 1 + 3 * 32 * 32
_CIFAR_RECORDS_IN_A_FILE = 10_000
_HELD_OUT_DIGITS = 360


@dataclass(frozen=True)
class Source:
    """Data in the form that MindSpore's loaders read."""

    kind: str
    """digits, images, cifar10 or mnist"""
    train_path: str
    held_out_path: str
    train_count: int
    held_out_count: int
    class_names: list[str] = field(default_factory=lambda: list("0123456789"))
    suffixes: list[str] = field(default_factory=list)


def find_source(path: str, work_directory: Path) -> Source:
    """The data at `path`, or the digits if that is empty. What must be unpacked goes into
    `work_directory`."""
    if not path:
        return _load_digits(work_directory)
    if path.startswith("$"):
        variable, _, rest = path[1:].partition("/")
        if not (root := os.environ.get(variable.strip("{}"), "").strip()):
            raise InputError(f"no data: set {variable.strip('{}')} to the data directory, or give --data")
        path = str(Path(root, rest))
    directory = Path(path).expanduser().absolute()
    try:
        return _detect_source(directory, work_directory)
    except OSError as error:
        raise InputError(f"cannot read the data at {error.filename or directory}: {error.strerror}") from None


def _detect_source(directory: Path, work_directory: Path) -> Source:
    entries = {entry.name.lower(): entry for entry in _list_visible_entries(directory)}
    if not entries:
        raise InputError(f"the data directory {directory} is empty")
    if "cifar-10-batches-bin" in entries:
        return _detect_source(entries["cifar-10-batches-bin"], work_directory)
    if entries.keys() & _CIFAR_FILES:
        return _inspect_cifar(directory)
    if entries.keys() & {"data_batch_1", "cifar-10-batches-py"}:
        raise InputError(f"{directory} holds CIFAR-10 as Python pickles; use its binary version")
    unpacked_names = {name.removesuffix(".gz").replace(".", "-"): entry for name, entry in entries.items()}
    if unpacked_names.keys() & _MNIST_FILES:
        return _unpack_mnist(directory, unpacked_names, work_directory)
    held_out = next((entries[name] for name in _HELD_OUT_NAMES if name in entries), None)
    if "train" in entries and held_out:
        return _inspect_images(entries["train"], held_out)
    raise InputError(
        f"cannot tell what data {directory} holds: expected train/CLASS/ "
        "and val/CLASS/ directories of images, "
        "CIFAR-10's .bin files, or the four idx files of (Fashion-)MNIST"
    )


def _list_visible_entries(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))


def _load_digits(work_directory: Path) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    order = np.random.default_rng(0).permutation(len(images))  # the same split whatever the run's seed
    train, held_out = order[_HELD_OUT_DIGITS:], order[:_HELD_OUT_DIGITS]
    paths = work_directory / "train.npz", work_directory / "held_out.npz"
    for path, selected in zip(paths, (train, held_out), strict=True):
        np.savez(path, image=images[selected], label=digits.target[selected].astype(np.int32))
    return Source("digits", str(paths[0]), str(paths[1]), len(train), len(held_out))


def _inspect_cifar(directory: Path) -> Source:
    for name in _CIFAR_FILES:
        if (directory / name).stat().st_size != _CIFAR_RECORD * _CIFAR_RECORDS_IN_A_FILE:
            raise InputError(
                f"{directory / name} does not hold CIFAR-10's {_CIFAR_RECORDS_IN_A_FILE:,} images"
            )
    return Source(
        "cifar10", str(directory), str(directory), 5 * _CIFAR_RECORDS_IN_A_FILE, _CIFAR_RECORDS_IN_A_FILE
    )


def _unpack_mnist(directory: Path, files: dict[str, Path], work_directory: Path) -> Source:
    counts = []
    for name, header_size in _MNIST_FILES.items():
        if name not in files:
            raise InputError(f"{directory} lacks {name}")
        opener = gzip.open if files[name].suffix.lower() == ".gz" else open
        try:
            with opener(files[name], "rb") as packed, (work_directory / name).open("w+b") as unpacked:
                shutil.copyfileobj(packed, unpacked)
                size = unpacked.tell()
                unpacked.seek(4)
                (count,) = struct.unpack(">I", unpacked.read(4))
        except (EOFError, gzip.BadGzipFile, zlib.error, struct.error):
            raise InputError(f"{files[name]} is damaged or cut short") from None
        if size != header_size + count * (28 * 28 if "images" in name else 1):
            raise InputError(f"{files[name]} is damaged or cut short")
        counts.append(count)
    if counts[0::2] != counts[1::2]:
        raise InputError(f"{directory} has different numbers of images and of labels")
    return Source("mnist", str(work_directory), str(work_directory), counts[0], counts[2])


def _inspect_images(train: Path, held_out: Path) -> Source:
    trained, tested = list_images(train), list_images(held_out)
    if unknown_classes := tested.keys() - trained.keys():
        raise InputError(f"{held_out} has the class {min(unknown_classes)!r}, of which {train} has no image")
    if len(trained) < 2:
        raise InputError(f"{train} has only one class, which any net would get right")
    splits = [[path for paths in split.values() for path in paths] for split in (trained, tested)]
    check_images([*splits[0], *splits[1]])
    suffixes = sorted({path.suffix for split in splits for path in split})
    return Source(
        "images", str(train), str(held_out), len(splits[0]), len(splits[1]), list(trained), suffixes
    )
