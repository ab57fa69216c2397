"""The driver's side of running a script on every rank."""

import os
import signal
import socket
from pathlib import Path

from swift.ray import environment, signals
from swift.ray.driver.controller_link import ControllerLink
from swift.ray.lockstep.report import status_file
from swift.ray.protocol import DriverEnvironment, RunScript, Script


def run(
    link: ControllerLink, script: Script, device_group: str, driver_env: DriverEnvironment, folder: Path | None
) -> None:
    link.joined()
    if folder is not None and not script.restarts:
        for stale in (folder / "failure.json", *folder.glob("logs/rank-*.log")):
            stale.unlink(missing_ok=True)
    variables = environment.without_launchers(os.environ)
    with signals.deferring_signals(link.relay, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)):
        link.ask(RunScript(script, device_group, driver_env, variables, socket.gethostname(), folder))
    if folder is not None:
        status_file.conclude(folder, None)
