"""Check Model.fit on a small image classifier, then see the check catch a common mistake."""

import mindspore as ms
import numpy as np
from mindspore import nn

from st_fit import BrokenPromiseError, check_fit


def make_dataset(count: int, seed: int) -> ms.dataset.Dataset:
    """Noise images, labelled by their brighter half. Shuffled, with a last short batch."""
    images = np.random.default_rng(seed).normal(size=(count, 1, 8, 8)).astype(np.float32)
    labels = (images[..., :4].sum((1, 2, 3)) > images[..., 4:].sum((1, 2, 3))).astype(np.int32)
    return ms.dataset.NumpySlicesDataset((images, labels), ["image", "label"], shuffle=True).batch(16)


def make_model(network: nn.Cell, learning_rate: float | list[float]) -> ms.train.Model:
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    optimizer = nn.Momentum(network.trainable_params(), learning_rate, momentum=0.9)
    return ms.train.Model(network, loss, optimizer, metrics={"accuracy", "loss"})


def make_network() -> nn.Cell:
    return nn.SequentialCell(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dense(256, 2))


if __name__ == "__main__":
    train, valid = make_dataset(100, seed=0), make_dataset(40, seed=1)
    print(check_fit(make_model(make_network(), 0.01), train, valid))

    print("\nWith a warm-up whose floor division keeps the learning rate at 0:")
    warm_up = [0.01 * (step // 100) for step in range(100)]
    try:
        check_fit(make_model(make_network(), warm_up), train, valid)
    except BrokenPromiseError as error:
        print(error.report.broken)
    else:
        raise SystemExit("the mistake went unnoticed")
