"""The ranks that hold an engine's devices. On each node, a replica's first rank starts its process there."""

import asyncio
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar, cast

import swift.ray
from swift.config.errors import UsageError
from swift.llm.infer.engines.backends import KEY, Backend, Place
from swift.llm.infer.engines.splits import Layout
from swift.llm.infer.supervision.replica import Endpoint, Remains, Vitals
from swift.pipelines.launch import ROLE
from swift.ray import GroupError, RayHelper, environment
from swift.ray.driver import discovery
from swift.ray.supervised_process import SupervisedProcess
from swift.system.resources import usable_cores

T = TypeVar("T")

_FRESH = 0.2  # Seconds for which one look at all ranks serves every replica.


@dataclass(frozen=True)
class Seat:
    rank: int
    node: int
    ip: str
    gpu: str | None
    ports: tuple[int, int]
    """That are free."""


@dataclass(frozen=True)
class Order:
    backend: Backend
    place: Place
    variables: Mapping[str, str]
    log: Path


@RayHelper.worker(group=ROLE)
class EngineHost:
    def __init__(self) -> None:
        self._engine: SupervisedProcess | None = None

    @property
    def _rank(self) -> int:
        return int(os.environ["RANK"]) if swift.ray.in_rank() else 0

    @RayHelper.function(group=ROLE)
    def seat(self) -> Seat:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = first.getsockname()[1], second.getsockname()[1]
        if not swift.ray.in_rank():
            return Seat(0, 0, environment.LOOPBACK, None, ports)
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        gpu = gpus and gpus.split(",")[int(os.environ["LOCAL_RANK"])]
        return Seat(self._rank, int(os.environ["GROUP_RANK"]), swift.ray.node_ip(), gpu, ports)

    @RayHelper.function(group=ROLE)
    def start(self, orders: Mapping[int, Order]) -> None:
        if order := orders.get(self._rank):
            words, own = order.backend.command(order.place)
            # An engine that saw a launcher's variables would wait for that launcher's store.
            variables = environment.without_launchers(os.environ) | {"PYTHONUNBUFFERED": "1", **own, **order.variables}
            if group := os.environ.get(environment.GROUP_MARK):
                variables[environment.GROUP_MARK] = group
            bypass = ",".join(
                filter(None, [variables.get("no_proxy") or variables.get("NO_PROXY"), "127.0.0.1,localhost"])
            )
            self._engine = SupervisedProcess(words, variables | {"no_proxy": bypass, "NO_PROXY": bypass}, order.log)

    @RayHelper.function(group=ROLE)
    def look(self) -> Vitals | None:
        if self._engine is None:
            return None
        if (code := self._engine.exit_code) is None:
            return Vitals(swift.ray.node_name(), effort=self._engine.effort())
        number = -code if code < 0 else code - 128
        killed = f"was killed by {signal.Signals(number).name}" if number in list(signal.Signals) else None
        hint = ", as happens when memory runs out" * (number == signal.SIGKILL)
        return Vitals(swift.ray.node_name(), f"{killed}{hint}" if killed else f"exited with code {code}", code == 2)

    @RayHelper.function(group=ROLE)
    def end(self, ranks: range, with_stacks: bool = False) -> Remains | None:
        if self._rank not in ranks or (engine := self._engine) is None:
            return None
        stacks, self._engine = engine.stacks() if with_stacks else [], None
        engine.end()
        return Remains(swift.ray.node_name(), str(engine.log), engine.log_tail(), tuple(stacks))


class EngineHosts:
    """The driver's side. Without Ray, this process is the only rank, and its engine `takes` some GPUs or all."""

    def __init__(
        self, backend: Backend, layout: Layout, on_ray: bool, on_gpu: bool, logs: Path, takes: int | None
    ) -> None:
        self._takes = takes
        self._backend, self._layout, self._on_ray, self._on_gpu, self._logs = backend, layout, on_ray, on_gpu, logs
        self._key = secrets.token_hex(16)
        self._thread = ThreadPoolExecutor(1)  # Steps block, and never overlap.
        self._host: EngineHost | None = None
        self._lost: GroupError | None = None
        self._seen: tuple[float, list[Vitals | None]] = 0.0, []

    async def start(self, replica: int) -> Endpoint:
        return await self._in_turn(self._start, replica)

    async def look(self, replica: int) -> list[Vitals]:
        return await self._in_turn(self._look, replica)

    async def end(self, replica: int, with_stacks: bool) -> list[Remains]:
        ended = await self._in_turn(self._step, "end", self._ranks(replica), with_stacks)
        return list(filter(None, ended)) or [Remains("", "", str(self._lost or ""))]

    def close(self) -> None:
        """Ray's ranks end their own children."""
        self._thread.shutdown(wait=not self._on_ray, cancel_futures=True)
        if self._host is not None and not self._on_ray:
            self._host.end(range(1))

    def _start(self, replica: int) -> Endpoint:
        if self._host is None:
            if self._lost:
                RayHelper.regroup()
            self._host = EngineHost()
        self._step("end", self._ranks(replica))
        seats = [seat for seat in self._step("seat") if seat.rank in self._ranks(replica)]
        if not seats:  # The next look tells of it.
            return Endpoint(f"http://{environment.LOOPBACK}:0", self._key)
        nodes, head = [list(own) for _, own in groupby(seats, lambda seat: seat.node)], seats[0]
        if len({len(own) for own in nodes}) > 1:
            counts = " and ".join(str(len(own)) for own in nodes)
            raise UsageError(
                f"Replica {replica} would have {counts} devices on its nodes, and vLLM needs equal numbers."
            )
        address = environment.LOOPBACK if _is_here(head.ip) else head.ip
        orders = {}
        for number, own in enumerate(nodes):
            place = Place(
                address, head.ports[0], number, len(nodes), (head.ip, head.ports[1]), 1 / self._layout.devices
            )
            log = self._logs / f"engine-{replica}{f'-node-{number}' * (len(nodes) > 1)}.log"
            orders[own[0].rank] = Order(self._backend, place, self._variables(own, alone=len(nodes) == 1), log)
        self._step("start", orders)
        self._seen = 0.0, []
        return Endpoint(f"http://{address}:{head.ports[0]}", self._key)

    def _variables(self, seats: list[Seat], alone: bool) -> dict[str, str]:
        variables = {KEY: self._key, "VLLM_HOST_IP": environment.LOOPBACK if alone else seats[0].ip}
        if alone:  # The host name's address may be one that the host itself cannot reach.
            variables |= {
                "VLLM_LOOPBACK_IP": environment.LOOPBACK,
                "GLOO_SOCKET_IFNAME": "lo",
                "NCCL_SOCKET_IFNAME": "lo",
            }
        if self._on_ray or not self._on_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpu for seat in seats if seat.gpu)
        elif self._takes:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(discovery.local_gpus()[: self._takes])
        if not self._on_gpu and not self._on_ray and self._layout.devices > 1:
            cores = max(1, usable_cores() // self._layout.devices)
            variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(cores))
        return variables

    def _look(self, replica: int) -> list[Vitals]:
        if time.monotonic() - self._seen[0] > _FRESH:
            self._seen = time.monotonic(), self._step("look")
        own = [vitals for rank, vitals in enumerate(self._seen[1]) if vitals and rank in self._ranks(replica)]
        return own or [Vitals("its node", "was lost with the job's Ray actors")]

    def _ranks(self, replica: int) -> range:
        return range(replica * self._layout.of_a_replica, (replica + 1) * self._layout.of_a_replica)

    def _step(self, name: str, *arguments: object) -> list[Any]:
        """Nothing, once the group has failed. Each replica then finds itself dead, and the first starts a new group."""
        try:
            results = getattr(self._host, name)(*arguments) if self._host else []
        except GroupError as error:
            if error.exit_code == UsageError.exit_code:
                raise
            self._host, self._lost, results = None, error, []
        return cast(list[Any], results) if self._on_ray else [results]

    async def _in_turn(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def _is_here(ip: str) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((ip, 0))
        return True
    return False
