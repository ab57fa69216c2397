"""One device group's fork servers, one on each of its nodes. They outlive the ranks, which makes a restart warm."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from swift.ray import environment, topology
from swift.ray.controller.node_actors import NodeActors
from swift.ray.controller.placement import Bundle
from swift.ray.protocol import JobSpec
from swift.ray.rank.fork_server import ForkServerHost, Preload, ServerState

_Host: Any = ray.remote(ForkServerHost)

Wait = Callable[[list[Any], list[int]], list[Any]]  # It waits for references, and blames these bundles for a failure.


@dataclass(frozen=True)
class ForkCommands:
    """A node without a command gets ordinary workers."""

    by_node: Mapping[str, str] = field(default_factory=dict)
    nodes: Mapping[int, str] = field(default_factory=dict)  # These are by the bundle's place in the group.
    warning: str | None = None


class ForkServers:
    def __init__(self, job: JobSpec) -> None:
        self._job = job
        self._lock = threading.Lock()
        self._hosts = NodeActors(_Host)
        self._located: tuple[list[Bundle], list[topology.ActorLocation]] = [], []

    def commands(self, bundles: list[Bundle], locate: Callable[[Bundle], Any], wait: Wait) -> ForkCommands:
        """Starts the servers that are missing, and waits for their imports."""
        with self._lock:
            if self._located[0] != bundles:
                self._located = bundles, wait(list(map(locate, bundles)), list(range(len(bundles))))
            locations = self._located[1]
            order = topology.rank_order(locations)
            positions = zip(order, topology.positions([locations[index] for index in order]), strict=True)
            firsts = {index: position for index, position in positions if position.local_rank == 0}
            asked = [self._ensure(locations[index], position) for index, position in firsts.items()]
            answers: list[ServerState] = wait(asked, list(firsts))
        states = {locations[index].node: state for index, state in zip(firsts, answers, strict=True)}
        by_node = {node: state.command for node, state in states.items() if state.command}
        found = ForkCommands(by_node, {index: location.node for index, location in enumerate(locations)})
        for location in locations:
            if problem := states[location.node].problem:
                return replace(found, warning=f"Restarts will be slower on {location.name}: {problem}.")
        return found

    def close(self) -> None:
        self._hosts.keep_only(())

    def _ensure(self, location: topology.ActorLocation, position: topology.Position) -> Any:
        job = self._job
        own = environment.for_rank(position, location, job.driver_env.variables, job.cluster.private)
        preload = Preload(job.options.preload, job.driver_env, environment.without_launchers(own))
        return self._hosts.on(location.node).ensure.remote(preload)
