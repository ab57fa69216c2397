"""The driver's side of running a script on every rank."""

import os
import signal
import socket
from pathlib import Path

from swift.ray import environment, signals
from swift.ray.link import Link
from swift.ray.lockstep import board
from swift.ray.protocol import Launch, Script, Surroundings


def run(link: Link, script: Script, device_group: str, surroundings: Surroundings, folder: Path | None) -> None:
    link.joined()
    if folder is not None and not script.restarts:
        for stale in (folder / "failure.json", *folder.glob("logs/rank-*.log")):
            stale.unlink(missing_ok=True)
    variables = environment.without_launchers(os.environ)
    with signals.deferring_signals(link.relay, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)):
        link.ask(Launch(script, device_group, surroundings, variables, socket.gethostname(), folder))
    if folder is not None:
        board.conclude(folder, None)
