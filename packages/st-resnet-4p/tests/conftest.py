from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from st_resnet_4p.config.data_sources import Source
from st_resnet_4p.config.plan import Plan
from st_resnet_4p.config.profile_loading import gather_values
from tierkit import mindspore_setup

TEN_CLASSES = Source("digits", "", "", train_count=1437, held_out_count=360)


@pytest.fixture
def make_plan(tmp_path):
    def make(job="momentum", changes=None, *, profile="digits", source=TEN_CLASSES, tier="cpu"):
        return Plan(job, tier, gather_values(profile, changes), source, tmp_path, [[0]])

    return make


@pytest.fixture
def ms():
    with mindspore_setup.use_execution_mode("graph"):
        yield mindspore_setup.start_mindspore("cpu")


@pytest.fixture
def make_images(tmp_path):
    """An ImageNet-style directory in which every image is one flat grey of its own, 4 apart."""

    def make(train, held_out):
        root, list_gray_levels = Path(tmp_path, "my images"), iter(range(0, 256, 4))
        for split, counts in (("train", train), ("val", held_out)):
            for name, count in counts.items():
                (root / split / name).mkdir(parents=True)
                for number in range(count):
                    image = Image.fromarray(np.full((40, 48, 3), next(list_gray_levels), np.uint8))
                    image.save(root / split / name / f"{number}.{'JPEG' if number % 2 else 'png'}")
        return root

    return make
