"""The actors of one instance on one device group: starting them, running a step, and ending them."""

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from swift.config.devices import DeviceGroup
from swift.config.errors import SwiftError, UsageError
from swift.ray import environment, timeouts, topology
from swift.ray.controller.fork_servers import ForkCommands, ForkServers
from swift.ray.controller.placement import Bundle, Emit, Reservations, is_created
from swift.ray.errors import GroupError, WorkerError, error_for
from swift.ray.lockstep.guard import Guard
from swift.ray.lockstep.judge.lost_nodes import NodeSilence, blame_nodes
from swift.ray.lockstep.observe.monitor import Monitor, RankReading
from swift.ray.lockstep.observe.rank_mailbox import RankMailbox
from swift.ray.lockstep.snapshot import Diagnosis, GroupView
from swift.ray.protocol import DriverEnvironment, JobSpec, RankMessage, RankOutput, WarningText
from swift.ray.rank.actor import RankActor, RankOutcome, RankWork, locate

# The bundle holds the whole GPU. An actor asks for a fraction, only to be told which one it is.
_GPU_FRACTION = 0.001
_Rank: Any = ray.remote(RankActor)
_locate: Any = ray.remote(locate)
_Monitor: Any = ray.remote(Monitor)
_CREATING = threading.Lock()  # Ray exports a class when its first actor is created, and that is not thread-safe.


class RankGroup:
    guard: Guard

    def __init__(self, job: JobSpec, devices: DeviceGroup, folder: Path) -> None:
        self.devices = devices
        self.started = self.interrupted = self.closed = False
        self.turn = threading.Lock()  # Its holder may run a step, or close the group.
        self.roles: tuple[str, ...] = ()
        self.log_prefix: str | None = None
        self.failure: GroupError | None = None
        self.bundles: list[Bundle] = []
        self.forks = ForkCommands()
        self.answered: set[str] = set()  # These nodes answered when the group was closed.
        self.emit: Emit = lambda _: None
        self.on_view: Callable[[GroupView], None] = lambda _: None
        self._job, self._deadlines, self._folder = job, job.options.deadlines, folder
        self._id = uuid.uuid4().hex
        self._actors: list[Any] = []
        self._locations: list[topology.ActorLocation] = []
        self._nodes: dict[str, list[int]] = {}  # This lists each node's ranks.
        self._monitors: dict[str, Any] = {}  # Each node has one.
        self._polls: dict[Any, str] = {}  # This maps each pending reading to its node.
        self._asked: dict[str, float] = {}  # This holds when each node's pending reading was asked for.
        self._lost: set[str] = set()
        self._told_to_stop = False
        self._master: dict[str, str] = {}
        self._mailboxes: dict[int, RankMailbox] = {}
        self._judged = self._last_still = time.monotonic()

    @property
    def rank_nodes(self) -> list[str]:
        return [location.node for location in self._locations]

    @property
    def _interval(self) -> float:
        is_steady = self._judged - self._last_still > timeouts.STEADY_AFTER
        shortest = timeouts.STEADY_POLL_INTERVAL if is_steady else timeouts.POLL_INTERVAL
        return max(shortest, len(self.bundles) / timeouts.POLLED_PER_SECOND)

    def start(self, reservations: Reservations, port: int = 0, servers: ForkServers | None = None) -> None:
        try:
            self.bundles = reservations.bundles(self.devices, self.emit)
            if servers is not None:
                self.forks = servers.commands(self.bundles, self._locate, self._all)
            self._create_actors()
            self._start_monitors()
            self._open_rendezvous(port)
            self._join()
        except SwiftError:
            self.close()
            raise
        self._watch([location.pid for location in self._locations])
        self.started = True

    def answers(self) -> bool:
        """Returns whether all processes of a group that has been idle are still there."""
        asked = [actor.__ray_ready__.remote() for actor in [*self._actors, *self._monitors.values()]]
        with suppress(RayError):
            ray.get(asked, timeout=timeouts.STOP)
            return True
        return False

    def variables(self, driver_env: DriverEnvironment) -> list[dict[str, str]]:
        shared = self._master | {environment.GROUP_MARK: self._id}
        return [
            environment.for_rank(position, location, driver_env.variables, self._job.cluster.private) | shared
            for position, location in zip(topology.positions(self._locations), self._locations, strict=True)
        ]

    def step(self, name: str, work: Sequence[RankWork], folder: Path | None, alone: bool = False) -> list[bytes]:
        """Runs the work on the first ranks. Returns their results, or raises the guard's verdict."""
        guard, self._judged = self.guard, time.monotonic()
        self._asked = dict.fromkeys(self._asked, self._judged)
        guard.begin(name, len(work), alone, self._judged)
        running = {}
        for rank, own in enumerate(work):
            log = folder and folder / "logs" / f"{self.log_prefix}rank-{rank}.log"
            running[self._actors[rank].run.remote(guard.turn, name, own, log)] = rank
        outcomes: dict[int, RankOutcome] = {}
        while True:
            for rank, outcome in self._gather(running):
                outcomes[rank] = outcome
                guard.returned(rank, outcome.snapshot, time.monotonic())
            if not running and not guard.has_failure:
                break
            self._pass_on_interrupt()
            self._poll()
            self._judge()

        if any(outcome.has_mail for outcome in outcomes.values()):
            self._drain()
        if guard.counts_in_doubt():
            running = {actor.inspect.remote(): rank for rank, actor in enumerate(self._actors)}
            while running or guard.has_failure:
                for rank, snapshot in self._gather(running):
                    guard.returned(rank, snapshot, time.monotonic())
                self._poll()
                self._judge()
        self.on_view(guard.view(time.monotonic()))
        return [outcomes[rank].result for rank in range(len(work))]

    def close(self) -> None:
        if self.closed:
            return
        # Monitors go first: they kill the ranks' children too, and a stopped or blocked rank cannot resist them.
        with suppress(RayError):
            closing = {node: monitor.close.remote() for node, monitor in self._monitors.items()}
            deadline = time.monotonic() + timeouts.STOP
            for node, reference in closing.items():
                is_silent = time.monotonic() - self._asked.get(node, deadline) > timeouts.STOP
                with suppress(RayError):
                    ray.get(reference, timeout=0 if is_silent else max(0, deadline - time.monotonic()))
                    self.answered.add(node)
        for actor in [*self._actors, *self._monitors.values()]:
            with suppress(RayError):
                ray.kill(actor)
        self.closed = True

    def _watch(self, pids: list[int]) -> None:
        self.guard = Guard(list(zip(topology.hosts(self._locations), pids, strict=True)), self._deadlines)

    def _inside(self, bundle: Bundle) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(bundle.placement, bundle.index)
        gpus = _GPU_FRACTION if self.devices.device == "GPU" else 0
        return {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": strategy}

    def _locate(self, bundle: Bundle) -> Any:
        with _CREATING:
            return _locate.options(**self._inside(bundle)).remote()

    def _create_actors(self) -> None:
        for index, bundle in enumerate(self.bundles):
            options = self._options(str(index), self.forks.nodes.get(index)) | self._inside(bundle)
            with _CREATING:
                self._actors.append(_Rank.options(**options).remote())
        self._create_monitors(self.forks.by_node)  # Where the nodes are known, these need not wait for the ranks.
        locations = self._all([actor.location.remote() for actor in self._actors])
        order = topology.rank_order(locations)
        self._actors = [self._actors[index] for index in order]
        self._locations = [locations[index] for index in order]

    def _create_monitors(self, nodes: Iterable[str]) -> None:
        root, mark = self._folder if self._job.cluster.private else None, (environment.GROUP_MARK, self._id)
        for node in nodes:
            if node not in self._monitors:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                options = self._options(f"monitor-{len(self._monitors)}", node) | {"scheduling_strategy": there}
                with _CREATING:
                    self._monitors[node] = _Monitor.options(**options).remote(mark, root)

    def _start_monitors(self) -> None:
        for rank, location in enumerate(self._locations):
            self._nodes.setdefault(location.node, []).append(rank)
        self._create_monitors(self._nodes)
        pids = [location.pid for location in self._locations]
        by_node = self._on_each_node(lambda node: self._monitors[node].watch.remote(self._on_node(node, pids)))
        self._mailboxes = {rank: mailbox for node_mailboxes in by_node for rank, mailbox in node_mailboxes.items()}

    def _open_rendezvous(self, port: int) -> None:
        host = environment.LOOPBACK if len(self._nodes) == 1 else self._locations[0].ip
        (bound,) = self._all([self._actors[0].listen.remote(host, port)])
        if isinstance(bound, OSError):
            advice = "Leave out --master_port for a free one."
            raise UsageError(f"Cannot listen at {host}:{port}: {bound.strerror}. {advice}")
        self._master = {"MASTER_ADDR": host, "MASTER_PORT": str(bound)}
        if len(self._nodes) == 1:
            return
        problems = self._on_each_node(lambda node: self._actors[self._nodes[node][0]].reach.remote(host, bound))
        for ranks, problem in zip(self._nodes.values(), problems, strict=True):
            if problem:
                raise UsageError(
                    f"The rendezvous at {host}:{bound} cannot be reached from {self._locations[ranks[0]].name}: "
                    f"{problem}.\nThe nodes need all TCP ports open to each other. Check the firewall."
                )

    def _on_each_node(self, call: Callable[[str], Any]) -> list[Any]:
        return self._all([call(node) for node in self._nodes], [ranks[0] for ranks in self._nodes.values()])

    def _all(self, references: list[Any], ranks: list[int] | None = None) -> list[Any]:
        """Waits for ranks that the guard does not watch yet. The first failure ends the wait."""
        rank_of = dict(zip(references, ranks or range(len(references)), strict=True))
        pending, deadline = references, time.monotonic() + timeouts.START
        while pending:
            done, pending = ray.wait(pending, num_returns=len(pending), timeout=timeouts.STEADY_POLL_INTERVAL)
            for reference in done:
                try:
                    ray.get(reference)
                except RayError as error:
                    raise self._not_started(rank_of[reference], error) from None
            if pending and not all(map(is_created, {bundle.placement for bundle in self.bundles})):
                raise self._not_started(rank_of[pending[0]], "a node was lost")
            if pending and time.monotonic() > deadline:
                raise self._not_started(rank_of[pending[0]], f"no answer in {timeouts.START:.0f} s")
        return list(ray.get(references))

    def _not_started(self, rank: int, why: RayError | str) -> SwiftError:
        where = f" on {self._locations[rank].name}" if self._locations else f" on {self.bundles[rank].node_name()}"
        if isinstance(why, RayTaskError):
            last = str(why).strip().splitlines()[-1]
            return UsageError(f"Rank {rank} cannot start{where}: {last}\nInstall the same packages on every node.")
        summary = f"Rank {rank} did not start{where}: {str(why).strip().splitlines()[0]}"
        return WorkerError(Diagnosis("rank_died", summary, (rank,), (), tuple(str(why).strip().splitlines()[1:])))

    def _on_node(self, node: str, pids: list[int]) -> dict[int, int]:
        return {rank: pids[rank] for rank in self._nodes[node]}

    def _join(self) -> None:
        driver_env = self._job.driver_env
        ranks = enumerate(zip(self._actors, self.variables(driver_env), strict=True))
        self._all([actor.join.remote(self._mailboxes[rank], driver_env, own) for rank, (actor, own) in ranks])

    def _options(self, label: str, node: str | None) -> dict[str, Any]:
        name = f"{self._job.options.exp_name}-{self.devices.name}-{self._id[:12]}-{label}"
        options: dict[str, Any] = {"name": name, "num_cpus": 0}
        if not self._job.cluster.private:
            # The seed must be there when Python starts. A private cluster's workers inherit it, which is faster.
            seed = environment.hash_seed(self._job.driver_env.variables)
            options["runtime_env"] = {"env_vars": {"PYTHONHASHSEED": seed, environment.GROUP_MARK: self._id}}
        if node and node in self.forks.by_node:
            options["runtime_env"] = options.get("runtime_env", {}) | {"py_executable": self.forks.by_node[node]}
        return options

    def _gather(self, running: dict[Any, int]) -> list[tuple[int, Any]]:
        """Take the answers that come within one interval out of `running`, and tell the guard of deaths."""
        if not running:
            time.sleep(self._interval)
            return []
        answers = []
        for reference in ray.wait(list(running), num_returns=len(running), timeout=self._interval)[0]:
            rank = running.pop(reference)
            try:
                answers.append((rank, ray.get(reference)))
            except RayError as error:
                self.guard.lost(rank, str(error), time.monotonic())
        return answers

    def _poll(self, timeout: float | None = None) -> None:
        """Ask every monitor that is not still being asked. One that does not answer holds up no other."""
        for node in self._monitors.keys() - self._asked.keys():
            self._polls[self._monitors[node].read.remote()], self._asked[node] = node, time.monotonic()
        done, _ = ray.wait(list(self._polls), num_returns=len(self._polls), timeout=timeout or self._interval / 2)
        for reference in done:
            node = self._polls.pop(reference)
            del self._asked[node]
            try:
                readings: list[RankReading] = ray.get(reference)
            except RayError as error:
                self._lost.add(node)
                for rank in self._nodes[node]:
                    self.guard.lost(rank, f"Its node's monitor is gone: {error}", time.monotonic())
                continue
            for reading in readings:
                self.guard.observe(reading, time.monotonic())
                if reading.output:
                    self.emit(RankOutput(reading.rank, reading.output))
                if reading.errors:
                    self.emit(RankOutput(reading.rank, reading.errors, stderr=True))
                for payload in reading.messages:
                    self.emit(RankMessage(reading.rank, payload))

    def _drain(self, timeout: float | None = None) -> None:
        """Pass on all that the ranks have written so far. A reading that is under way may predate some of it."""
        for _ in range(2 if self._polls else 1):
            self._poll(timeout or self._deadlines.stall)

    def _judge(self) -> None:
        now = time.monotonic()
        if now - self._judged > timeouts.SILENT + 2 * self._interval:
            self.guard.discount_pause(now - self._judged, now)
            self._asked = dict.fromkeys(self._asked, now)
        self._judged = now
        self.on_view(view := self.guard.view(now))
        if self.guard.has_failure or view.since_work > timeouts.USAGE_WINDOW + self._interval:
            self._last_still = now
        if warning := self.guard.warning(now):
            self.emit(WarningText(warning))
        diagnosis = self.guard.verdict(now)
        if not self._job.cluster.private:
            diagnosis = blame_nodes(
                diagnosis, view, [self._silence(node, now) for node in self._nodes], self._deadlines
            )
        if diagnosis:
            self._drain(timeouts.SETTLE)
            raise error_for(diagnosis)

    def _silence(self, node: str, now: float) -> NodeSilence:
        ranks, seconds = tuple(self._nodes[node]), now - self._asked.get(node, now)
        return NodeSilence(self._locations[ranks[0]].name, ranks, seconds, node in self._lost)

    def _pass_on_interrupt(self) -> None:
        if self.interrupted and not self._told_to_stop:
            self._told_to_stop = True
            for monitor in self._monitors.values():
                monitor.interrupt.remote()
