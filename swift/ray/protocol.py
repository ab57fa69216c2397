"""What the driver and its controller say to each other.

The driver sends one request and reads events until a `Reply` or an exception. The user's objects stay packed
as bytes on the way, so the controller never imports the user's code.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift.config.devices import DeviceGroups
from swift.ray.binding import Address
from swift.ray.lockstep.snapshot import Diagnosis
from swift.ray.timeouts import Deadlines


@dataclass(frozen=True)
class Cluster:
    """Where the ranks run."""

    address: str | None = None  # None starts a private cluster.
    shared: bool = False  # Others use it too, so room may appear and CPUs are reserved in earnest.
    namespace: str | None = None
    runtime_env: dict[str, Any] = field(default_factory=dict)
    node_ip: str | None = None  # Ours, in a cluster that the job's nodes have formed.
    variables: dict[str, str] = field(default_factory=dict)  # What the controller needs to get in.

    @property
    def private(self) -> bool:
        return self.address is None


@dataclass(frozen=True)
class DriverEnvironment:
    """What a rank takes over from the driver."""

    cwd: str | None
    path: tuple[str, ...]
    variables: dict[str, str]
    libraries: tuple[str, ...] = ()  # The parts of `path` that belong to the driver's Python installation.


@dataclass(frozen=True)
class JobSpec:
    """The first request. The reply is the job's device groups, with defaults filled in."""

    cluster: Cluster
    groups: DeviceGroups | None
    count: int | None
    nodes: int
    use_cpu: bool
    cpus_may_be_shared: bool
    deadlines: Deadlines
    exp_name: str
    start_ahead: bool
    driver_env: DriverEnvironment


@dataclass(frozen=True)
class BuildInstance:
    """Give an instance ranks on one device group, and run its `__init__` there."""

    key: int
    device_group: str
    class_name: str
    roles: tuple[str, ...]
    payload: bytes
    driver_env: DriverEnvironment
    folder: Path | None


@dataclass(frozen=True)
class RunStep:
    """Run a step. The reply is the packed results, in rank order."""

    key: int
    name: str
    address: Address
    payloads: list[bytes]
    alone: bool  # execute='first'
    first_result_only: bool
    folder: Path | None


@dataclass(frozen=True)
class Script:
    """What follows `python` on a command line."""

    target: str
    arguments: tuple[str, ...] = ()
    module: bool = False
    port: int = 0  # MASTER_PORT; 0 takes a free one.
    restarts: int = 0
    max_restarts: int = 0

    @property
    def name(self) -> str:
        return os.path.basename(self.target.rstrip(os.sep))


@dataclass(frozen=True)
class RunScript:
    """Run a script on a device group. The reply comes when all of its processes have ended."""

    script: Script
    device_group: str
    driver_env: DriverEnvironment
    environment: dict[str, str]  # All of the driver's, for ranks on its own host.
    host: str
    folder: Path | None


@dataclass(frozen=True)
class SignalScript:
    """Pass a signal to the running script. It has no reply of its own."""

    signal: int


@dataclass(frozen=True)
class AbortGroup:
    """End the group that ran the last step, for a fault that the driver found. The answer is the error."""

    diagnosis: Diagnosis
    folder: Path | None


@dataclass(frozen=True)
class Regroup:
    """Find devices for a group that has failed. The reply is the job's device groups as they now are."""

    device_group: str
    at_least: int | None
    folder: Path | None


@dataclass(frozen=True)
class ReleaseInstance:
    """End ranks whose instance is gone. There is no reply."""

    key: int


@dataclass(frozen=True)
class RequestResult:
    value: Any


@dataclass(frozen=True)
class RankMessage:
    rank: int
    payload: bytes


@dataclass(frozen=True)
class RankOutput:
    rank: int
    text: str
    stderr: bool = False


@dataclass(frozen=True)
class WarningText:
    text: str


ControllerRequest = BuildInstance | RunStep | RunScript | AbortGroup | Regroup
ControllerEvent = RankMessage | RankOutput | WarningText
