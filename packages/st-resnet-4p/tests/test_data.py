import gzip
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from st_resnet_4p.command import main
from st_resnet_4p.config.data_sources import find_source
from tierkit.errors import InputError


def list_gray_levels(images):
    """The grey levels that normalised, flat images had."""
    return np.rint((images[:, 0].mean(axis=(1, 2)) * 0.229 + 0.485) * 255).astype(int).tolist()


def load_shards(batches_of, plan, epochs=1):
    """For each epoch and rank, the (grey, label) of every image."""
    loaders = [
        batches_of(plan, rank).create_tuple_iterator(num_epochs=epochs, output_numpy=True)
        for rank in range(4)
    ]
    return [
        [
            [pair for x, y in loader for pair in zip(list_gray_levels(x), y.tolist(), strict=True)]
            for loader in loaders
        ]
        for _ in range(epochs)
    ]


def write_mnist(directory, *, packed):
    directory.mkdir()
    for split, count in (("train", 19), ("t10k", 7)):
        numbers = np.arange(count, dtype=np.uint8)
        files = {
            "images-idx3": struct.pack(">4I", 2051, count, 28, 28) + np.repeat(4 * numbers, 784).tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + (numbers % 10).tobytes(),
        }
        for name, content in files.items():
            path = directory / f"{split}-{name}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(content) if packed else content)
    return directory


@pytest.fixture(params=["images", "mnist", "packed mnist", "arrays"])
def small_source(request, tmp_path, make_images):
    """19 training and 7 held-out images, which four ranks cannot share evenly."""
    if request.param == "images":
        return find_source(str(make_images({"a": 6, "b": 6, "c": 7}, {"b": 3, "c": 4})), tmp_path)
    if request.param != "arrays":
        return find_source(str(write_mnist(tmp_path / "data", packed="packed" in request.param)), tmp_path)
    digits = find_source("", tmp_path)
    for path, count in ((digits.train_path, 19), (digits.held_out_path, 7)):
        images = np.repeat(4 * np.arange(count, dtype=np.uint8), 64).reshape(count, 8, 8, 1)
        np.savez(path, image=images, label=np.zeros(count, np.int32))
    return replace(digits, train_count=19, held_out_count=7)


def test_shards_are_disjoint_and_each_held_out_image_counts_once(small_source, make_plan, ms):
    from st_resnet_4p.training.loaders import load_held_out_batches, load_training_batches

    plan = make_plan(changes={"data.batch": 2}, source=small_source)
    first, second = load_shards(load_training_batches, plan, epochs=2)
    for epoch in (first, second):
        assert [len(shard) for shard in epoch] == [4] * 4
        assert len({pair for shard in epoch for pair in shard}) == 16
    assert first != second
    held_out = [pair for shard in load_shards(load_held_out_batches, plan)[0] for pair in shard]
    assert len(held_out) == len(set(held_out)) == 7
    if small_source.kind == "images":  # val/ lacks class 0, and keeps train/'s numbers
        assert sorted(label for _, label in held_out) == [1] * 3 + [2] * 4


def test_the_digits_are_split_without_overlap(tmp_path):
    source = find_source("", tmp_path)
    train, held_out = (
        {image.tobytes() for image in np.load(path)["image"]}
        for path in (source.train_path, source.held_out_path)
    )
    assert (len(train), len(held_out), len(train | held_out)) == (1437, 360, 1797)


def test_cifar_10(tmp_path, make_plan, ms):
    from st_resnet_4p.training.loaders import load_held_out_batches

    directory = tmp_path / "data/cifar-10-batches-bin"
    directory.mkdir(parents=True)
    for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
        (directory / f"{name}.bin").write_bytes((b"\x07" + b"\x28" * 3072) * 10_000)
    plan = make_plan(changes={"run.ranks": 1000}, source=find_source(str(directory.parent), tmp_path))
    ((images, labels),) = load_held_out_batches(plan, 999).create_tuple_iterator(
        num_epochs=1, output_numpy=True
    )
    assert (list_gray_levels(images), labels.tolist()) == ([40] * 10, [7] * 10)
    (directory / "data_batch_3.bin").write_bytes(b"cut short")
    with pytest.raises(InputError, match="data_batch_3"):
        find_source(str(directory), tmp_path)
    shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        ({"a": 0, "b": 0}, {"a": 1}, "no images in .*train"),
        ({"a": 1, "b": 1}, {"a": 0}, "no images in .*val"),
        ({"a": 1, "b": 1}, {"z": 1}, "the class 'z'"),
        ({"a": 1}, {"a": 1}, "only one class"),
        ({"a": 1, "b": 1}, {}, "expected train/CLASS/ and val/CLASS/"),
    ],
)
def test_a_wrong_image_directory_is_named(train, held_out, message, make_images, tmp_path):
    with pytest.raises(InputError, match=message):
        find_source(str(make_images(train, held_out)), tmp_path)


@pytest.mark.parametrize("packed", [False, True])
def test_a_cut_mnist_file_is_named(packed, tmp_path):
    (path,) = write_mnist(tmp_path / "data", packed=packed).glob("t10k-images*")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"t10k-images.* cut short"):
        find_source(str(path.parent), tmp_path)


def test_pickled_cifar_is_refused(tmp_path):
    (tmp_path / "data_batch_1").touch()
    with pytest.raises(InputError, match="binary version"):
        find_source(str(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("name", "image_format", "kept_fraction"),
    [
        ("val/cat/new.webp", "WEBP", 1),
        ("train/bird/only.TIFF", "TIFF", 1),
        ("val/cat/nested/new.png", "PNG", 1),
        ("val/cat/renamed.jpg", "WEBP", 1),
        ("train/dog/cut.jpg", "JPEG", 0.5),
        ("train/dog/cut.png", "PNG", 0.5),
        ("train/dog/empty.jpg", "JPEG", 0),
    ],
)
def test_the_command_names_an_image_that_the_loader_cannot_read(
    make_images, capsys, name, image_format, kept_fraction
):
    root = make_images({"cat": 2, "dog": 2}, {"cat": 2, "dog": 2})
    (root / "val/cat/Thumbs.db").write_bytes(b"not an image")
    path = root / name
    path.parent.mkdir(exist_ok=True)
    Image.effect_noise((64, 64), 50).save(path, image_format)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    assert main(["--data", str(root), "-o", str(root.parent / "out")]) == 2
    message = capsys.readouterr().err
    assert (str(path) in message, "Thumbs" in message) == (True, False)
