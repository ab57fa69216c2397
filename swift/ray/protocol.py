"""What the driver and its controller say to each other.

The driver sends one request and reads events until a `Reply` or an exception. The user's objects stay packed
as bytes on the way, so the controller never imports the user's code.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift.config.devices import DeviceGroups
from swift.ray.binding import Address
from swift.ray.timeouts import Deadlines


@dataclass(frozen=True)
class Cluster:
    """Where the ranks run."""

    address: str | None = None  # None starts a private cluster.
    shared: bool = False  # Others use it too, so room may appear and CPUs are reserved in earnest.
    namespace: str | None = None
    runtime_env: dict[str, Any] = field(default_factory=dict)

    @property
    def private(self) -> bool:
        return self.address is None


@dataclass(frozen=True)
class Surroundings:
    """What a rank takes over from the driver."""

    cwd: str | None
    path: tuple[str, ...]
    variables: dict[str, str]


@dataclass(frozen=True)
class Job:
    """The first request. The reply is the job's device groups, with defaults filled in."""

    cluster: Cluster
    groups: DeviceGroups | None
    count: int | None
    use_cpu: bool
    cpus_may_be_shared: bool
    deadlines: Deadlines
    exp_name: str
    surroundings: Surroundings


@dataclass(frozen=True)
class Build:
    """Give an instance ranks on one device group, and run its `__init__` there."""

    key: int
    device_group: str
    class_name: str
    roles: tuple[str, ...]
    payload: bytes
    surroundings: Surroundings
    folder: Path | None


@dataclass(frozen=True)
class Run:
    """Run a step. The reply is the packed results, in rank order."""

    key: int
    name: str
    address: Address
    payloads: list[bytes]
    alone: bool  # execute='first'
    first_result_only: bool
    folder: Path | None


@dataclass(frozen=True)
class Release:
    """End ranks whose instance is gone. There is no reply."""

    key: int


@dataclass(frozen=True)
class Reply:
    value: Any


@dataclass(frozen=True)
class Message:
    rank: int
    payload: bytes


@dataclass(frozen=True)
class Output:
    rank: int
    text: str


@dataclass(frozen=True)
class Notice:
    text: str


Request = Job | Build | Run | Release
Event = Message | Output | Notice
