"""Reserves devices. Ray leaves a placement group that cannot fit pending for ever, so every wait here ends."""

import threading
import time
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from swift.config.devices import DeviceGroup, DeviceGroups
from swift.ray import timeouts, topology
from swift.ray.controller import cluster
from swift.ray.errors import PlacementError
from swift.ray.protocol import ControllerEvent, JobSpec, WarningText

Emit = Callable[[ControllerEvent], None]

_FIRST_NOTICE = 1.0


@dataclass(frozen=True)
class Bundle:
    """The reservation for one rank."""

    placement: PlacementGroup
    index: int

    def node_name(self) -> str:
        held = ray.util.placement_group_table(self.placement)["bundles_to_node_id"].get(self.index)
        nodes = (node for node in ray.nodes() if node["NodeID"] == held)
        names = (f"node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in nodes)
        return next(names, "its node")


class Reservations:
    """The job's devices. A device group is reserved at its first use, and all instances on it share that."""

    def __init__(self, job: JobSpec, groups: DeviceGroups) -> None:
        self._job, self._groups = job, groups
        self._held: dict[str, list[PlacementGroup]] = {}
        self._locks = {group.name: threading.Lock() for group in groups.groups}
        # Each node that fell silent has a ping here, because Ray takes a minute to drop it.
        self._silent_nodes: dict[str, Any] = {}
        may_share_cpus = job.options.groups is None or not job.cluster.shared or job.cluster.node_ip
        # The CPUs are counted once, or the ranks of a lost node would crowd onto the others.
        self._cpus = sum(cluster.capacity("CPU")) if may_share_cpus else None

    def bundles(self, group: DeviceGroup, emit: Emit) -> list[Bundle]:
        with self._locks[group.name]:
            if group.name not in self._held:
                self._reserve(group, emit)
            return [Bundle(held, index) for held in self._held[group.name] for index in range(held.bundle_count)]

    def renew(
        self,
        wanted: DeviceGroup,
        used: list[Bundle],
        answered: Set[str],
        in_use: bool,
        sizes: Sequence[int],
        emit: Emit,
    ) -> DeviceGroup:
        """Keeps the devices if all their nodes `answered` the failed ranks that `used` them.

        Otherwise it finds others, or settles for one of `sizes`. That ends all ranks on the old ones, so a group
        that has shrunk does not grow back while it is `in_use` by another role.
        """
        with self._locks[wanted.name]:
            held = self._held.get(wanted.name, [])
            size = sum(placement.bundle_count for placement in held)
            silent = {node for placement in held for node in _nodes_of(placement)} - answered
            is_replaced = bool(used) and used[0].placement not in held  # Another role has regrouped since.
            is_healthy = all(map(is_created, held)) and (self._job.cluster.private or is_replaced or not silent)
            if held and is_healthy and (size == wanted.size or in_use or is_replaced):
                return replace(wanted, ranks=wanted.ranks[:size])
            self._silent_nodes |= {node: cluster.ping(node) for node in silent}
            return self._reserve(wanted, emit, sizes, renews=True)

    def close(self) -> None:
        for name in list(self._held):
            self._remove(name)

    def _remove(self, name: str) -> None:
        for placement in self._held.pop(name, []):
            remove_placement_group(placement)

    def _reserve(self, wanted: DeviceGroup, emit: Emit, sizes: Sequence[int] = (), renews: bool = False) -> DeviceGroup:
        shared, subject = self._job.cluster.shared, f"Device group {wanted.name!r}"
        if not shared and not sizes and not topology.fits(self._blocks(wanted), cluster.capacity(wanted.device)):
            raise PlacementError(f"{subject} does not fit: {self._shortage(wanted)}.\nAsk for fewer ranks.")
        limit = max(self._job.options.deadlines.placement, _FIRST_NOTICE) if shared else timeouts.RESERVE
        if self._job.cluster.private:
            limit = timeouts.START  # It was started to fit, so it can only be slow.
        start, next_notice, next_cut = time.monotonic(), _FIRST_NOTICE, min(timeouts.REGROUP, limit / 2)
        # On a shared cluster even an impossible request is made, since that is what tells an autoscaler to grow.
        group = self._request(wanted)
        while not all(map(is_created, self._held[group.name])):
            waited = time.monotonic() - start
            if self._a_node_came_back():
                group = self._request(wanted)
            elif sizes and waited >= next_cut:
                next_cut += timeouts.REGROUP
                if (smaller := self._most_that_fits(wanted, sizes)) != group:
                    group = self._request(smaller)
            if shared and waited >= next_notice:
                clock = f"{waited:.0f} of {limit:g} s"
                emit(WarningText(f"Waiting for room for {wanted.name!r} ({clock}): {self._shortage(wanted)}."))
                next_notice += timeouts.PLACEMENT_NOTICE
            if waited >= limit:
                self._remove(group.name)
                fewer = "Allow fewer ranks with --min_ranks" if renews else "Ask for fewer ranks"
                advice = "add nodes, or wait longer with --placement_timeout" if shared else "or free some devices"
                shortage = self._shortage(wanted)
                raise PlacementError(f"{subject} found no room in {limit:g} s: {shortage}.\n{fewer}, {advice}.")
            time.sleep(timeouts.POLL_INTERVAL / 4)
        return group

    def _blocks(self, group: DeviceGroup) -> list[topology.Block]:
        return topology.blocks(self._groups, group, self._cpus)

    def _request(self, group: DeviceGroup) -> DeviceGroup:
        self._remove(group.name)
        elsewhere = {"ray.io/node-id": f"!in({','.join(self._silent_nodes)})"}
        self._held[group.name] = [
            placement_group(
                [{block.device: block.share}] * block.ranks,
                "STRICT_PACK" if block.one_node else "PACK",
                bundle_label_selector=[elsewhere] * block.ranks if self._silent_nodes else None,
            )
            for block in self._blocks(group)
        ]
        return group

    def _most_that_fits(self, wanted: DeviceGroup, sizes: Sequence[int]) -> DeviceGroup:
        nodes = cluster.capacity(wanted.device, without=self._silent_nodes.keys())
        ours = sum(placement.bundle_count for placement in self._held[wanted.name] if is_created(placement))
        unused = int(cluster.free(wanted.device) / self._blocks(wanted)[0].share + 1e-6)
        smaller = (replace(wanted, ranks=wanted.ranks[:size]) for size in reversed(sizes) if size <= ours + unused)
        return next((group for group in smaller if topology.fits(self._blocks(group), nodes)), wanted)

    def _a_node_came_back(self) -> bool:
        back = False
        for node, ping in list(self._silent_nodes.items()):
            with suppress(RayError):  # No answer yet, or Ray has dropped the node.
                ray.get(ping, timeout=0)
                self._silent_nodes.pop(node, None)
                back = True
        return back

    def _shortage(self, group: DeviceGroup) -> str:
        nodes = cluster.capacity(group.device, without=self._silent_nodes.keys())
        return topology.shortage(self._blocks(group), nodes, min(cluster.free(group.device), sum(nodes)))


def is_created(placement: PlacementGroup) -> bool:
    """This turns false again once one of the placement group's nodes has died."""
    return bool(ray.util.placement_group_table(placement)["state"] == "CREATED")


def _nodes_of(placement: PlacementGroup) -> set[str]:
    return set(filter(None, ray.util.placement_group_table(placement)["bundles_to_node_id"].values()))
