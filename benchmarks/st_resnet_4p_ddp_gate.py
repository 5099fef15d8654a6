"""ResNet-50 on the digits under PyTorch DDP, until the accuracy gate; data, initialization and evaluation
are st-resnet-4p's.

Usage: st_resnet_4p_ddp_gate.py RANKS SEED RATE MOMENTUM. It prints the steps, and their seconds.
"""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from st_resnet_4p_convergence import GATE
from st_resnet_4p_ddp import Bottleneck, build_resnet50, join_group
from torch import distributed, nn

from st_resnet_4p.config.data_sources import find_source

GLOBAL_BATCH, MAX_STEP_COUNT = 128, 22
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None] * 255


def load_digits(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as arrays:
        images, labels = torch.tensor(arrays["image"]).reshape(-1, 1, 8, 8), torch.tensor(arrays["label"])
    return (nn.functional.interpolate(images.float(), 32, mode="bilinear") - MEAN) / DEVIATION, labels.long()


def build_network() -> nn.Module:
    net = build_resnet50(classes=10)
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
        elif isinstance(module, Bottleneck):
            nn.init.constant_(module.branch[-1][1].weight, 0.1)
    nn.init.normal_(net[-1].weight, std=0.01)
    nn.init.zeros_(net[-1].bias)
    return net


@torch.no_grad()
def measure_accuracy(net: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    """With the mean of the ranks' BatchNorm statistics."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    statistics = [buffer for buffer in net.buffers() if buffer.is_floating_point()]
    total = torch.cat(statistics) / ranks
    distributed.all_reduce(total)
    for buffer, part in zip(statistics, total.split([len(item) for item in statistics]), strict=True):
        buffer.data.copy_(part)
    correct_count = (net.eval()(images[rank::ranks]).argmax(1) == labels[rank::ranks]).sum()
    net.train()
    distributed.all_reduce(correct_count)
    return float(correct_count) / len(labels)


def train_rank(rank: int, ranks: int, seed: int, rate: float, momentum: float, directory: str) -> None:
    torch.manual_seed(seed)
    net = join_group(build_network(), rank, ranks, directory)
    source = find_source("", Path(tempfile.mkdtemp(dir=directory)))
    (images, labels), held_out = load_digits(source.train_path), load_digits(source.held_out_path)
    optimizer = torch.optim.SGD(net.parameters(), rate, momentum)
    epochs = [torch.randperm(len(labels)).split(GLOBAL_BATCH)[:-1] for _ in range(3)]
    durations = []
    for step, batch in enumerate([batch for epoch in epochs for batch in epoch][: MAX_STEP_COUNT + 1]):
        start_time, shard = time.perf_counter(), batch[rank::ranks]
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[shard]), labels[shard]).backward()
        seconds = time.perf_counter() - start_time
        if step and measure_accuracy(net.module, *held_out) >= GATE:
            break
        start_time = time.perf_counter()
        optimizer.step()
        durations.append(seconds + time.perf_counter() - start_time)
    if rank == 0:  # the first step is a warm-up, and counts as the slowest of the others
        is_reached = len(durations) <= MAX_STEP_COUNT
        print(*((len(durations), sum(durations[1:]) + max(durations[1:])) if is_reached else (math.inf,) * 2))
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    settings = [*map(int, sys.argv[1:3]), *map(float, sys.argv[3:])]
    with tempfile.TemporaryDirectory() as work_directory:
        torch.multiprocessing.spawn(train_rank, (*settings, work_directory), nprocs=settings[0])
