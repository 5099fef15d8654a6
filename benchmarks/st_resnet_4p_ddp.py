"""The peer of bench_st_resnet_4p.py: ResNet-50 under PyTorch DDP over gloo.

Usage: st_resnet_4p_ddp.py RANKS BATCH IMAGE_SIZE STEPS. It prints the mean milliseconds of a step.
"""

import os
import sys
import tempfile
import time

import torch
from torch import distributed, nn

from st_resnet_4p.launcher.placement import assign_cores

WARM_UP_STEPS = 2


def build_conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, narrow: int, stride: int):
        super().__init__()
        self.branch = nn.Sequential(
            build_conv_norm(inputs, narrow, 1),
            nn.ReLU(inplace=True),
            build_conv_norm(narrow, narrow, 3, stride),
            nn.ReLU(inplace=True),
            build_conv_norm(narrow, 4 * narrow, 1),
        )
        self.shortcut = (
            nn.Identity() if inputs == 4 * narrow else build_conv_norm(inputs, 4 * narrow, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def build_resnet50(classes: int) -> nn.Module:
    layers, channels = (
        [build_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, ceil_mode=True)],
        64,
    )
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            layers.append(Bottleneck(channels, 64 * 2**stage, 2 if stage and not index else 1))
            channels = 256 * 2**stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def join_group(net: nn.Module, rank: int, ranks: int, rendezvous_path: str) -> nn.Module:
    """With the same share of the cores as a MindSpore rank gets."""
    cores = sorted(os.sched_getaffinity(0))
    share = assign_cores(cores, ranks)[rank]
    os.sched_setaffinity(0, share)
    torch.set_num_threads(len(share))
    distributed.init_process_group("gloo", f"file://{rendezvous_path}/store", world_size=ranks, rank=rank)
    return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True, forward_sync_buffers=False)


def train_rank(rank: int, ranks: int, batch: int, size: int, steps: int, rendezvous_path: str) -> None:
    net = join_group(build_resnet50(classes=10), rank, ranks, rendezvous_path)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9)
    images, labels = torch.randn(batch, 3, size, size), torch.randint(10, (batch,))
    ends = []
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    if rank == 0:
        timed = steps - WARM_UP_STEPS
        print(1000 * (ends[-1] - ends[WARM_UP_STEPS - 1]) / timed, flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    settings = [int(word) for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(train_rank, (*settings, directory), nprocs=settings[0])
