"""Where the ranks run: on which nodes, cards and cores, and with what environment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tierkit.errors import InputError, NotCheckedError
from tierkit.hardware.devices import Tier

LOOPBACK = "127.0.0.1"
_VISIBLE_CARDS = {"ascend": "ASCEND_RT_VISIBLE_DEVICES", "gpu": "CUDA_VISIBLE_DEVICES"}
_HCCL_BASE_PORT = 60_000
_HCCL_PORTS_FOR_A_CARD = 32


@dataclass(frozen=True)
class Nodes:
    """msrun's settings for several machines. The default is this machine alone."""

    local_ranks: int | None = None
    node_rank: int = 0
    master_addr: str = LOOPBACK
    master_port: int | None = None

    def get_local_ranks(self, ranks: int) -> range:
        local = self.local_ranks or ranks
        if ranks % local:
            raise InputError(f"{ranks} ranks cannot be distributed as {local} on each node")
        if self.node_rank >= ranks // local:
            raise InputError(f"--node-rank must be below the number of nodes, {ranks // local}")
        if local < ranks and self.master_port is None:
            raise InputError("several nodes need the same --master-addr and --master-port on each")
        if local == ranks and self.master_addr != LOOPBACK:
            raise InputError("--master-addr is for several nodes; give --local-ranks too")
        return range(self.node_rank * local, (self.node_rank + 1) * local)


@dataclass(frozen=True)
class Placement:
    """One job's part of this machine."""

    job: str
    cards: list[int]
    cores: list[list[int]]


def plan_rounds(jobs: Sequence[str], ranks: int, tier: Tier, cores: Sequence[int]) -> list[list[Placement]]:
    """The jobs, grouped into those that run at once: all of them if there are cards enough, else one."""
    cards = [card.device_id for card in tier.cards]
    if tier.name != "cpu" and len(cards) < ranks:
        raise NotCheckedError(f"{ranks} ranks need {ranks} cards, and this machine shows {len(cards)}")
    if len(cards) < ranks * len(jobs):
        return [[Placement(job, cards[:ranks], assign_cores(cores, ranks))] for job in jobs]
    shares = assign_cores(cores, ranks * len(jobs))
    parts = [slice(index * ranks, (index + 1) * ranks) for index in range(len(jobs))]
    return [[Placement(job, cards[part], shares[part]) for job, part in zip(jobs, parts, strict=True)]]


def assign_cores(cores: Sequence[int], ranks: int) -> list[list[int]]:
    """As many for each rank, so that all round their sums alike. With too few, ranks take them in turn."""
    each = max(len(cores) // ranks, 1)
    return [[cores[(rank * each + index) % len(cores)] for index in range(each)] for rank in range(ranks)]


def build_environment(
    job_placement: Placement, tier: str, *, one_machine: bool, user_values: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """What a job's processes need besides the user's own variables."""
    defaults = {
        "OPENBLAS_NUM_THREADS": str(len(job_placement.cores[0])),
        # mccl allocates each message anew. Kept in the heap, that memory need not be faulted in again.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**27),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        # The coordinator enforces timeouts. MindSpore's would end a rank that waits for a slow one to
        # compile.
        "MS_NODE_TIMEOUT": "86400",
        "MS_CPU_COMM_OP_TIMEOUT": "86400",
    }
    if one_machine:
        defaults |= {"MS_WORKER_IP": LOOPBACK, "NCCL_SOCKET_IFNAME": "lo"}
    if tier == "ascend":
        defaults["HCCL_IF_BASE_PORT"] = str(_HCCL_BASE_PORT + _HCCL_PORTS_FOR_A_CARD * job_placement.cards[0])
    needed = {name: value for name, value in defaults.items() if name not in user_values}
    if name := _VISIBLE_CARDS.get(tier):
        # A card's number is its index among those that the user left visible.
        visible = user_values[name].split(",") if name in user_values else range(max(job_placement.cards) + 1)
        needed[name] = ",".join(str(visible[card]).strip() for card in job_placement.cards)
    return needed
