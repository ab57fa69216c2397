"""Pure functions of devices: default groups, what to reserve, whether it fits, and the order of ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from swift.config.devices import DEFAULT_ROLE, Device, DeviceGroup, DeviceGroups
from swift.ray.errors import PlacementError

DEFAULT_CPU_RANKS = 2
RANK_MEMORY = 300 * 2**20  # A Ray worker takes this much once it has imported torch.
_SMALLEST_SHARE = 0.001


@dataclass(frozen=True)
class Block:
    """Ranks that are reserved together, each with `share` of one device."""

    device: Device
    ranks: int
    share: float = 1.0
    one_node: bool = False


@dataclass(frozen=True)
class ActorLocation:
    node: str
    ip: str
    host: str
    pid: int
    gpu: str | None
    cores: int
    interface: str | None = None  # This network interface holds `ip`.
    node_rank: int | None = None  # This is NODE_RANK, if the job's nodes formed the cluster.
    variables: Mapping[str, str] = field(default_factory=dict)  # The node's own values override the driver's.

    @property
    def name(self) -> str:
        where = f"{self.host} ({self.ip})"
        return f"node {where}" if self.node_rank is None else f"node {self.node_rank} at {where}"


@dataclass(frozen=True)
class Position:
    """A rank's place in its group. `gpus` are all of the group's on its node, and `local_rank` indexes them."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    nodes: int
    gpus: tuple[str, ...]


def default_groups(
    count: int | None, gpus: int, use_cpu: bool, nodes: int = 1, roles: Sequence[str] = ()
) -> DeviceGroups:
    """Returns one group for 'default' and all `roles`: `count` ranks per node, every GPU, or two CPU ranks."""
    total, workers = count and count * nodes, tuple(dict.fromkeys((DEFAULT_ROLE, *roles)))
    if gpus and not use_cpu:
        return DeviceGroups((DeviceGroup("default", "GPU", tuple(range(total or gpus)), workers),), count)
    return DeviceGroups((DeviceGroup("default", "CPU", tuple(range(total or DEFAULT_CPU_RANKS)), workers),))


def fit_machine(groups: DeviceGroups, gpus: Sequence[str], memory: int) -> list[str]:
    """Returns the GPUs that a private cluster takes. Raises if one machine cannot hold the groups."""
    indices = sorted(index for group in groups.groups if group.device == "GPU" for index in group.ranks)
    if indices and indices[-1] >= len(gpus):
        raise PlacementError(
            f"The ranks do not fit: {_count(indices[-1] + 1, 'GPU')} needed, {len(gpus)} available on this machine.\n"
            "Ask for fewer ranks or for CPU ranks, check CUDA_VISIBLE_DEVICES, or join a cluster with --ray_address."
        )
    ranks = sum(group.size for group in groups.groups)
    if ranks * RANK_MEMORY > memory:
        raise PlacementError(
            f"The ranks do not fit: {ranks} CPU processes and {ranks * RANK_MEMORY / 2**30:.1f} GiB of memory needed, "
            f"{memory / 2**30:.1f} GiB available on this machine.\nAsk for at most {memory // RANK_MEMORY} ranks."
        )
    return [gpus[index] for index in indices]


def blocks(groups: DeviceGroups, group: DeviceGroup, cpus_to_share: float | None) -> list[Block]:
    """Returns what to reserve for a group. With `cpus_to_share`, the job's CPU ranks share that many CPUs."""
    if group.device == "CPU":
        if cpus_to_share is None or cpus_to_share < 1:
            return [Block("CPU", group.size)]
        ranks = sum(other.size for other in groups.groups if other.device == "CPU")
        per_cpu = math.ceil(ranks / int(cpus_to_share))
        return [Block("CPU", group.size, max(1000 // per_cpu / 1000, _SMALLEST_SHARE))]
    if groups.nproc_per_node is None:
        return [Block("GPU", group.size)]
    by_node = Counter(index // groups.nproc_per_node for index in sorted(group.ranks))
    return [Block("GPU", ranks, one_node=True) for ranks in by_node.values()]


def fits(wanted: Sequence[Block], nodes: Sequence[float]) -> bool:
    """Returns whether blocks of one kind of device fit on nodes with these amounts of it, were the nodes empty."""
    room = [math.floor(amount / wanted[0].share + 1e-6) for amount in nodes]
    for block in sorted((block for block in wanted if block.one_node), key=lambda block: -block.ranks):
        enough = [node for node, free in enumerate(room) if free >= block.ranks]
        if not enough:
            return False
        room[min(enough, key=room.__getitem__)] -= block.ranks
    return sum(block.ranks for block in wanted if not block.one_node) <= sum(room)


def shortage(wanted: Sequence[Block], nodes: Sequence[float], free: float) -> str:
    """Describes how many devices are needed and how many are available."""
    needed = _count(round(sum(block.ranks * block.share for block in wanted), 2), wanted[0].device)
    text = f"{needed} needed, {free:g} available of {sum(nodes):g} on {_count(len(nodes), 'node')}"
    together = max((block.ranks for block in wanted if block.one_node), default=0)
    if together > max(nodes, default=0) > 0:
        text += f"; {together} must be on one node, and the largest has {max(nodes):g}"
    return text


def rank_order(locations: Sequence[ActorLocation]) -> list[int]:
    """Returns the indices of the actors, by node and then by GPU, so that a node's ranks are contiguous."""

    def key(index: int) -> tuple[int, str, int, str]:
        gpu = locations[index].gpu or ""
        # The length comes first, so that GPU 10 follows GPU 9.
        return locations[index].node_rank or 0, locations[index].node, len(gpu), gpu

    return sorted(range(len(locations)), key=key)


def hosts(locations: Sequence[ActorLocation]) -> list[str]:
    """Returns host names for reports. Containers on different nodes often share a host name."""
    alike = len({location.host for location in locations}) < len({location.ip for location in locations})
    return [f"{location.host} ({location.ip})" if alike else location.host for location in locations]


def positions(locations: Sequence[ActorLocation]) -> list[Position]:
    """Returns the position of each actor, given their locations in rank order."""
    nodes: defaultdict[str, list[int]] = defaultdict(list)
    for rank, location in enumerate(locations):
        nodes[location.node].append(rank)
    result = []
    for node_rank, ranks in enumerate(nodes.values()):
        gpus = tuple(gpu for rank in ranks if (gpu := locations[rank].gpu) is not None)
        for local_rank, rank in enumerate(ranks):
            result.append(Position(rank, len(locations), local_rank, len(ranks), node_rank, len(nodes), gpus))
    return result


def _count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"
