"""The driver's side of running a script on every rank."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from swift.ray import environment
from swift.ray.link import Link
from swift.ray.lockstep import board
from swift.ray.protocol import Launch, Script, Surroundings


def run(link: Link, script: Script, device_group: str, surroundings: Surroundings, folder: Path | None) -> None:
    link.joined()
    if folder is not None:
        for stale in (folder / "failure.json", *folder.glob("logs/rank-*.log")):
            stale.unlink(missing_ok=True)
    variables = environment.without_launchers(os.environ)
    with _relaying_signals(link.relay):
        link.ask(Launch(script, device_group, surroundings, variables, socket.gethostname(), folder))
    if folder is not None:
        board.conclude(folder, None)


@contextmanager
def _relaying_signals(relay: Callable[[int], None]) -> Iterator[None]:
    """The first signal goes to the scripts, and takes effect here when they have ended. A second one does at once."""
    received: list[int] = []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    on_main_thread = threading.current_thread() is threading.main_thread()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_signal(number: int, _: FrameType | None) -> None:
        restore()
        received.append(number)
        relay(number)

    handlers = {number: signal.signal(number, on_signal) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
