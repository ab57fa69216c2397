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
from swift.llm.infer.engines.backends import KEY, Backend, EnginePlacement
from swift.llm.infer.engines.splits import EngineLayout
from swift.llm.infer.supervision.replica import Endpoint, EngineOutput, EngineStatus
from swift.pipelines.launch import ROLE, ROLLOUT_ROLE
from swift.ray import GroupError, RayHelper, environment
from swift.ray.driver import discovery
from swift.ray.supervised_process import SupervisedProcess
from swift.system.resources import usable_cores

T = TypeVar("T")

_STATUS_LIFETIME = 0.2  # One poll of all ranks serves every replica for this many seconds.


@dataclass(frozen=True)
class EngineDevice:
    rank: int
    node: int
    ip: str
    gpu: str | None
    free_ports: tuple[int, int]


@dataclass(frozen=True)
class EngineLaunch:
    backend: Backend
    placement: EnginePlacement
    variables: Mapping[str, str]
    log: Path


class _Host:
    def __init__(self) -> None:
        self._engine: SupervisedProcess | None = None

    @property
    def _rank(self) -> int:
        return int(os.environ["RANK"]) if swift.ray.in_rank() else 0

    def device(self) -> EngineDevice:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            ports = first.getsockname()[1], second.getsockname()[1]
        if not swift.ray.in_rank():
            return EngineDevice(0, 0, environment.LOOPBACK, None, ports)
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        gpu = gpus and gpus.split(",")[int(os.environ["LOCAL_RANK"])]
        return EngineDevice(self._rank, int(os.environ["GROUP_RANK"]), swift.ray.node_ip(), gpu, ports)

    def start(self, launches: Mapping[int, EngineLaunch]) -> None:
        if launch := launches.get(self._rank):
            words, own = launch.backend.command(launch.placement)
            # An engine that saw a launcher's variables would wait for that launcher's store.
            variables = environment.without_launchers(os.environ) | {"PYTHONUNBUFFERED": "1", **own, **launch.variables}
            if group := os.environ.get(environment.GROUP_MARK):
                variables[environment.GROUP_MARK] = group
            given = variables.get("no_proxy") or variables.get("NO_PROXY")
            bypass = ",".join(filter(None, [given, "127.0.0.1,localhost"]))
            self._engine = SupervisedProcess(words, variables | {"no_proxy": bypass, "NO_PROXY": bypass}, launch.log)

    def poll(self) -> EngineStatus | None:
        if self._engine is None:
            return None
        if (code := self._engine.exit_code) is None:
            return EngineStatus(swift.ray.node_name(), busy_seconds=self._engine.effort())
        number, ending = -code if code < 0 else code - 128, f"exited with code {code}"
        if number == signal.SIGKILL:
            ending = "was killed by SIGKILL, as happens when memory runs out"
        elif number in list(signal.Signals):
            ending = f"was killed by {signal.Signals(number).name}"
        return EngineStatus(swift.ray.node_name(), ending, code == UsageError.exit_code)

    def end(self, ranks: range, with_stacks: bool = False) -> EngineOutput | None:
        if self._rank not in ranks or (engine := self._engine) is None:
            return None
        stacks, self._engine = engine.stacks() if with_stacks else [], None
        engine.end()
        return EngineOutput(swift.ray.node_name(), str(engine.log), engine.log_tail(), tuple(stacks))


@RayHelper.worker(group=ROLE)
class EngineHost(_Host):
    device = RayHelper.function(group=ROLE)(_Host.device)
    start = RayHelper.function(group=ROLE)(_Host.start)
    poll = RayHelper.function(group=ROLE)(_Host.poll)
    end = RayHelper.function(group=ROLE)(_Host.end)


@RayHelper.worker(group=ROLLOUT_ROLE)
class RolloutHost(_Host):
    device = RayHelper.function(group=ROLLOUT_ROLE)(_Host.device)
    start = RayHelper.function(group=ROLLOUT_ROLE)(_Host.start)
    poll = RayHelper.function(group=ROLLOUT_ROLE)(_Host.poll)
    end = RayHelper.function(group=ROLLOUT_ROLE)(_Host.end)


class EngineHosts:
    """The driver's handle on the hosts. Without Ray, this process is the only one, and uses `gpu_count` GPUs or all."""

    def __init__(
        self,
        backend: Backend,
        layout: EngineLayout,
        on_ray: bool,
        on_gpu: bool,
        logs: Path,
        gpu_count: int | None,
        role: str = ROLE,
    ) -> None:
        self._gpu_count, self._role = gpu_count, role
        self._backend, self._layout, self._on_ray, self._on_gpu, self._logs = backend, layout, on_ray, on_gpu, logs
        self._key = secrets.token_hex(16)
        self._thread = ThreadPoolExecutor(1)  # Steps block, and never overlap.
        self._host: _Host | None = None
        self._lost: GroupError | None = None
        self._seen: tuple[float, list[EngineStatus | None]] = 0.0, []

    async def start(self, replica: int) -> Endpoint:
        return await self._in_turn(self._start, replica)

    async def poll(self, replica: int) -> list[EngineStatus]:
        return await self._in_turn(self._poll, replica)

    async def end(self, replica: int, with_stacks: bool) -> list[EngineOutput]:
        ended = await self._in_turn(self._step, "end", self._ranks(replica), with_stacks)
        return list(filter(None, ended)) or [EngineOutput("", "", str(self._lost or ""))]

    def close(self) -> None:
        """Ray's ranks end their own children."""
        self._thread.shutdown(wait=not self._on_ray, cancel_futures=True)
        if self._host is not None and not self._on_ray:
            self._host.end(range(1))

    def _start(self, replica: int) -> Endpoint:
        if self._host is None:
            if self._lost:
                RayHelper.regroup(role=self._role)
            self._host = EngineHost() if self._role == ROLE else RolloutHost()
        self._step("end", self._ranks(replica))
        devices = [device for device in self._step("device") if device.rank in self._ranks(replica)]
        if not devices:  # The group is lost, which the next poll reports.
            return Endpoint(f"http://{environment.LOOPBACK}:0", self._key)
        nodes, head = [list(own) for _, own in groupby(devices, lambda device: device.node)], devices[0]
        if len({len(own) for own in nodes}) > 1:
            counts = " and ".join(str(len(own)) for own in nodes)
            raise UsageError(f"Replica {replica} would have {counts} devices on its nodes. vLLM needs equal numbers.")
        address = environment.LOOPBACK if _is_here(head.ip) else head.ip
        port, master = head.free_ports[0], (head.ip, head.free_ports[1])
        launches = {}
        for number, own in enumerate(nodes):
            placement = EnginePlacement(address, port, number, len(nodes), master, 1 / self._layout.devices)
            suffix = f"-node-{number}" if len(nodes) > 1 else ""
            log = self._logs / f"engine-{replica}{suffix}.log"
            variables = self._variables(own, alone=len(nodes) == 1)
            launches[own[0].rank] = EngineLaunch(self._backend, placement, variables, log)
        self._step("start", launches)
        self._seen = 0.0, []
        return Endpoint(f"http://{address}:{port}", self._key)

    def _variables(self, devices: list[EngineDevice], alone: bool) -> dict[str, str]:
        variables = {KEY: self._key, "VLLM_HOST_IP": environment.LOOPBACK if alone else devices[0].ip}
        if alone:  # The host name's address may be one that the host itself cannot reach.
            variables["VLLM_LOOPBACK_IP"] = environment.LOOPBACK
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self._on_ray or not self._on_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(device.gpu for device in devices if device.gpu)
        elif self._gpu_count:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(discovery.local_gpus()[: self._gpu_count])
        if not self._on_gpu and not self._on_ray and self._layout.devices > 1:
            cores = max(1, usable_cores() // self._layout.devices)
            variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(cores))
        return variables

    def _poll(self, replica: int) -> list[EngineStatus]:
        if time.monotonic() - self._seen[0] > _STATUS_LIFETIME:
            self._seen = time.monotonic(), self._step("poll")
        own = [status for rank, status in enumerate(self._seen[1]) if status and rank in self._ranks(replica)]
        return own or [EngineStatus("its node", "was lost with the job's Ray actors")]

    def _ranks(self, replica: int) -> range:
        return range(replica * self._layout.devices_per_replica, (replica + 1) * self._layout.devices_per_replica)

    def _step(self, name: str, *arguments: object) -> list[Any]:
        """Returns nothing once the group has failed. Each replica then finds itself dead, and one regroups."""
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
