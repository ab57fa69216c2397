"""What the driver and its controller say to each other.

Each request has a connection to itself, on which the driver reads events until the result or an exception.
The user's objects stay pickled on the way, so the controller never imports the user's code.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift.config.devices import DeviceGroups
from swift.ray.dispatch import Address
from swift.ray.lockstep.snapshot import Diagnosis
from swift.ray.timeouts import GuardTimeouts

REQUEST_SOCKET = "requests"  # It lies in the job's private folder, which only its owner can enter.


@dataclass(frozen=True)
class Cluster:
    address: str | None = None  # None starts a private cluster.
    shared: bool = False  # Others use it too, so room may appear later and each CPU rank reserves a whole CPU.
    namespace: str | None = None
    runtime_env: dict[str, Any] = field(default_factory=dict)
    node_ip: str | None = None  # This node's address, in a cluster that the job's nodes have formed.
    variables: dict[str, str] = field(default_factory=dict)  # The controller needs these to authenticate.

    @property
    def private(self) -> bool:
        return self.address is None


@dataclass(frozen=True)
class DriverEnvironment:
    """What a rank takes over from the driver."""

    cwd: str | None
    path: tuple[str, ...]
    variables: dict[str, str]
    libraries: tuple[str, ...] = ()  # These parts of `path` belong to the driver's Python installation.


@dataclass(frozen=True)
class RayOptions:
    """The arguments of `RayHelper.initialize`."""

    groups: DeviceGroups | None
    count: int | None
    nodes: int
    roles: tuple[str, ...]
    address: str | Cluster | None
    private: bool
    use_cpu: bool
    deadlines: GuardTimeouts
    forward_env: tuple[str, ...]
    exp_name: str
    start_ahead: bool
    preload: tuple[str, ...] = ()


@dataclass(frozen=True)
class JobSpec:
    """The first message. The controller answers with the device groups, which it chooses if `groups` is None."""

    options: RayOptions
    cluster: Cluster
    groups: DeviceGroups | None
    driver_env: DriverEnvironment


@dataclass(frozen=True)
class Script:
    """What follows `python` on a command line."""

    target: str
    arguments: tuple[str, ...] = ()
    module: bool = False
    port: int = 0  # This is MASTER_PORT, and 0 takes a free one.
    restarts: int = 0
    max_restarts: int = 0

    @property
    def name(self) -> str:
        return os.path.basename(self.target.rstrip(os.sep))


@dataclass(frozen=True)
class ControllerRequest:
    role: str
    folder: Path | None


@dataclass(frozen=True)
class BuildInstance(ControllerRequest):
    """Gives an instance ranks on one device group, and runs its `__init__` there."""

    key: int
    roles: tuple[str, ...]
    payload: bytes
    driver_env: DriverEnvironment
    released: tuple[int, ...]  # These instances are gone, and must have freed their devices first.


@dataclass(frozen=True)
class RunStep(ControllerRequest):
    """Runs a step. The result is a list of each rank's pickled result."""

    key: int
    name: str
    address: Address
    payloads: list[bytes]
    alone: bool  # The step has execute='first'.
    first_result_only: bool


@dataclass(frozen=True)
class RunScript(ControllerRequest):
    """Runs a script until all of its processes have ended."""

    script: Script
    driver_env: DriverEnvironment
    environment: dict[str, str]  # Ranks on the driver's `host` get all of its variables.
    host: str


@dataclass(frozen=True)
class AbortGroup(ControllerRequest):
    """Ends the ranks that ran the role's last step, for a fault that the driver found. The answer is the error."""

    diagnosis: Diagnosis


@dataclass(frozen=True)
class Regroup(ControllerRequest):
    """Finds devices for a role that has failed. The result is its device group as that now is."""

    at_least: int | None
    multiple_of: int = 1


@dataclass(frozen=True)
class HoldMemory(ControllerRequest):
    """Holds files in host memory for each of the role's ranks. The result is a list of each rank's files."""

    count: int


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


ControllerEvent = RankMessage | RankOutput | WarningText
