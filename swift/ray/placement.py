"""Reserves devices. Ray leaves a placement group that cannot fit pending for ever, so every wait here ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from swift.config.devices import DeviceGroup, DeviceGroups
from swift.ray import cluster, timeouts, topology
from swift.ray.errors import PlacementError
from swift.ray.protocol import Job, Notice

_FIRST_NOTICE = 1.0


@dataclass(frozen=True)
class Bundle:
    """The reservation for one rank."""

    placement: PlacementGroup
    index: int


class Reservations:
    """The job's devices. A device group is reserved at its first use, and all instances on it share that."""

    def __init__(self, job: Job, groups: DeviceGroups, emit: Callable[[Notice], None]) -> None:
        self._job, self._groups, self._emit = job, groups, emit
        self._held: dict[str, list[PlacementGroup]] = {}

    def bundles(self, group: DeviceGroup) -> list[Bundle]:
        if group.name not in self._held:
            try:
                self._reserve(group)
            except BaseException:
                self._remove(group.name)
                raise
        return [Bundle(held, index) for held in self._held[group.name] for index in range(held.bundle_count)]

    def close(self) -> None:
        for name in list(self._held):
            self._remove(name)

    def _remove(self, name: str) -> None:
        for placement in self._held.pop(name, []):
            remove_placement_group(placement)

    def _reserve(self, group: DeviceGroup) -> None:
        cpus = sum(cluster.capacity("CPU")) if self._job.cpus_may_be_shared else None
        blocks = topology.blocks(self._groups, group, cpus)
        shared = self._job.cluster.shared

        def shortage() -> str:
            return topology.shortage(blocks, cluster.capacity(group.device), cluster.free(group.device))

        if not shared and not topology.fits(blocks, cluster.capacity(group.device)):
            raise PlacementError(f"Device group {group.name!r} does not fit: {shortage()}.\nAsk for fewer ranks.")

        # On a shared cluster even an impossible request is made, since that is what tells an autoscaler to grow.
        self._held[group.name] = pending = [
            placement_group([{block.device: block.share}] * block.ranks, "STRICT_PACK" if block.one_node else "PACK")
            for block in blocks
        ]
        limit = max(self._job.deadlines.placement, _FIRST_NOTICE) if shared else timeouts.RESERVE
        if self._job.cluster.private:
            limit = timeouts.START  # It was started to fit, so it can only be slow.
        start, next_notice = time.monotonic(), _FIRST_NOTICE
        while pending := [placement for placement in pending if not _created(placement)]:
            waited = time.monotonic() - start
            if shared and waited >= next_notice:
                self._emit(Notice(f"Waiting for room for {group.name!r} ({waited:.0f} of {limit:g} s): {shortage()}."))
                next_notice += timeouts.PLACEMENT_NOTICE
            if waited >= limit:
                advice = "add nodes, or wait longer with --placement_timeout" if shared else "or free some devices"
                raise PlacementError(
                    f"Device group {group.name!r} found no room in {limit:g} s: {shortage()}.\n"
                    f"Ask for fewer ranks, {advice}."
                )
            time.sleep(timeouts.POLL_INTERVAL / 4)


def _created(placement: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(placement)["state"] == "CREATED")
