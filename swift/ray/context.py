"""What code inside a step can tell the driver and the guard. All of it also works in a lone process."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from swift.ray.lockstep.observe.probe import RankProbe


NODE_NAME, NODE_IP = "SWIFT_NODE_NAME", "SWIFT_NODE_IP"


class StopRequest:
    def __init__(self, on_request: Callable[[int], None]) -> None:
        self.number: int | None = None
        self._on_request = on_request

    def make(self, number: int) -> None:
        if self.number is None:
            self.number = number
            self._on_request(number)

    def withdraw(self) -> None:
        """Lets the `deferring_signals` block end without raising the signal."""
        self.number = None


@dataclass
class Context:
    """This process's state in a job. A rank has a probe, and a driver has what `RayHelper.attach` gave it."""

    probe: "RankProbe | None" = None
    folder: Path | None = None
    on_message: Callable[[int, object], None] | None = None
    post: Callable[[object], None] | None = None  # Under an outside torchrun, this sends to rank 0.
    leads: bool = False  # This process is rank 0 under an outside torchrun.
    stop_request: StopRequest | None = None


current = Context()


def in_rank() -> bool:
    return current.probe is not None


def node_name() -> str:
    """Returns the name that reports give this machine."""
    return os.environ.get(NODE_NAME) or f"node {socket.gethostname()}"


def node_ip() -> str:
    """Returns the address at which the job's other nodes reach this one."""
    return os.environ.get(NODE_IP, "127.0.0.1")


def send(message: object) -> None:
    """Deliver a small picklable object to the driver's `on_message`, in order and before the step returns."""
    if current.post is not None:
        current.post(message)
    elif current.probe is not None and not current.leads:
        from ray import cloudpickle

        current.probe.send(cloudpickle.dumps(message))
    elif current.on_message is not None:
        current.on_message(0, message)


def progress() -> None:
    """Tell the guard that this rank is getting somewhere, which renews its deadlines."""
    if current.probe is not None:
        current.probe.progress += 1


def interrupted() -> bool:
    """Returns whether the job has been asked to stop. Ranks learn it at different times, so they must vote."""
    if current.stop_request is not None:
        return current.stop_request.number is not None
    return current.probe is not None and current.probe.mailbox.interrupt.exists()


def note(text: str) -> None:
    """Say what this rank is doing, such as "training step 7". Reports show it until the step ends.

    Each thread has a note of its own, and an empty text clears it. A side thread's lasts as long as the thread.
    """
    if current.probe is not None:
        current.probe.note(text)


def named_call(name: str) -> AbstractContextManager[object]:
    """Show `name` in reports while the block runs."""
    return nullcontext() if current.probe is None else current.probe.calling(name)
