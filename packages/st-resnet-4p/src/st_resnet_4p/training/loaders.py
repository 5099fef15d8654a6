"""Each rank's shard of the data, through MindSpore's loaders."""

import os
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import dataset
from mindspore.dataset import transforms, vision

from st_resnet_4p.config.data_sources import Source
from st_resnet_4p.config.plan import Plan

_MEAN = [255 * part for part in (0.485, 0.456, 0.406)]
_DEVIATION = [255 * part for part in (0.229, 0.224, 0.225)]
_CENTER_CROP_FRACTION = 224 / 256


def load_training_batches(plan: Plan, rank: int) -> Any:
    """One epoch. All ranks shuffle alike, and so take disjoint shards."""
    dataset.config.set_seed(plan.profile.run.seed)
    return _create_batches(plan, rank, plan.steps_per_epoch * plan.profile.data.batch, training=True)


def load_held_out_batches(plan: Plan, rank: int) -> Any:
    """The rank's share of the held-out images. The last batch may be short."""
    share = len(range(rank, plan.source.held_out_count, plan.profile.run.ranks))
    return _create_batches(plan, rank, share, training=False)


def _create_batches(plan: Plan, rank: int, count: int, *, training: bool) -> Any:
    data = plan.profile.data
    workers = min(data.workers, os.cpu_count() or 1)
    # MindSpore evens out the shards by repeating images at their ends. The count stops short of those.
    sampler = dataset.DistributedSampler(plan.profile.run.ranks, rank, shuffle=training, num_samples=count)
    images = _open_dataset(plan.source, training, sampler=sampler, num_parallel_workers=workers)
    images = images.map(_build_transforms(plan, training), "image", num_parallel_workers=workers)
    images = images.map(transforms.TypeCast(ms.int32), "label", num_parallel_workers=1)
    return images.batch(data.batch, drop_remainder=training, num_parallel_workers=1)


def _open_dataset(source: Source, training: bool, **options: Any) -> Any:
    path = source.train_path if training else source.held_out_path
    if source.kind == "digits":
        with np.load(path) as arrays:
            return dataset.NumpySlicesDataset(dict(arrays), sampler=options["sampler"])
    if source.kind == "images":
        # Left alone, the loader would number the held-out directory's classes afresh.
        labels = {name: label for label, name in enumerate(source.class_names)}
        return dataset.ImageFolderDataset(path, extensions=source.suffixes, class_indexing=labels, **options)
    loader = dataset.Cifar10Dataset if source.kind == "cifar10" else dataset.MnistDataset
    return loader(path, usage="train" if training else "test", **options)


def _build_transforms(plan: Plan, training: bool) -> list[Any]:
    size, augment, kind = plan.profile.data.image_size, plan.profile.data.augment, plan.source.kind
    if kind == "images" and training and augment:
        steps = [vision.RandomCropDecodeResize(size), vision.RandomHorizontalFlip()]
    elif kind == "images":
        short_side = round(size / _CENTER_CROP_FRACTION) if augment else size
        steps = [vision.Decode(), vision.Resize(short_side), vision.CenterCrop(size)]
    else:
        steps = [] if kind == "cifar10" else [vision.ConvertColor(vision.ConvertMode.COLOR_GRAY2RGB)]
        steps.append(vision.Resize(size))
        if training and augment:
            steps += [vision.RandomCrop(size, size // 8), vision.RandomHorizontalFlip()]
    return [*steps, vision.Normalize(_MEAN, _DEVIATION), vision.HWC2CHW()]
