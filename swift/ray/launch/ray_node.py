"""One node's Ray processes, under a supervisor that ends them when the command ends, by `kill -9` too."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal

import psutil

from swift.config.errors import SwiftError
from swift.ray import environment, signals, timeouts
from swift.ray.launch.handshake import NodeResources
from swift.ray.protocol import Cluster
from swift.system import processes
from swift.system.child_process import ChildProcess

_HOOK = f"{__name__}.without_client_server"
_RAY = "from ray.scripts.scripts import main; main()"
# Ray's usual ports are fixed, and would collide with any other node or cluster on the machine.
_ANY_PORT = ("min-worker-port", "max-worker-port", "dashboard-agent-listen-port")
_HEAD = ("--head", "--include-dashboard=false", "--no-monitor")


class RayNode:
    """Starts in the background. Without a `head` to join, it is the head."""

    def __init__(
        self, rank: int, resources: NodeResources, token: str, ip: str, head: tuple[str, int] | None = None
    ) -> None:
        self._folder, self._ip, self._ready = environment.private_folder(), ip, False
        self._failed = False
        self.port = head[1] if head else _free_port()
        words = [f"--address={_join(*head)}"] if head else [*_HEAD, f"--port={self.port}"]
        words += [f"--node-ip-address={ip}", f"--num-cpus={resources.ranks}", f"--num-gpus={len(resources.gpus)}"]
        words += [f"--temp-dir={self._folder}", "--disable-usage-stats", *(f"--{name}=0" for name in _ANY_PORT)]
        variables = environment.for_node(self._folder, rank, resources.gpus, token) | {"RAY_START_HOOK": _HOOK}
        log = self._folder / "start.log"
        self._supervisor = ChildProcess(f"{__name__}:supervise", str(self._folder), *words, env=variables, log=log)

    @property
    def cluster(self) -> Cluster:
        access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self._folder / "token")}
        return Cluster(_join(self._ip, self.port), shared=True, node_ip=self._ip, variables=access)

    def state(self) -> Literal["starting", "ready", "failed", "gone"]:
        ended = self._supervisor.exit_code is not None
        with suppress(EOFError, OSError):
            if self._supervisor.connection.poll():
                self._ready = self._supervisor.connection.recv()
                self._failed = not self._ready
        if ended or self._failed:
            return "gone" if self._ready else "failed"
        return "ready" if self._ready else "starting"

    def startup_error(self) -> str:
        return f"Ray could not start:{self._supervisor.last_lines(4)}"

    def wait_until_ready(self) -> None:
        """The supervisor bounds the wait."""
        while (state := self.state()) == "starting":
            time.sleep(timeouts.POLL_INTERVAL)
        if state != "ready":
            raise SwiftError(self.startup_error())

    def close(self) -> None:
        self._supervisor.close(grace=3 * timeouts.STOP)
        shutil.rmtree(self._folder, ignore_errors=True)


def without_client_server(parameters: Any, head: bool) -> None:
    """`ray start` has no flag for this."""
    parameters.ray_client_server_port = None


def supervise(parent: Connection, folder: str, *words: str) -> None:
    """Tells the parent whether Ray has started. The parent sends nothing, so a readable connection has ended."""
    processes.adopt_orphans()
    signals.block_sigterm()
    deadline = time.monotonic() + timeouts.JOIN * 2
    try:
        starter = subprocess.Popen([sys.executable, "-P", "-c", _RAY, "start", *words])
        while starter.poll() is None and time.monotonic() < deadline:
            if parent.poll(timeouts.POLL_INTERVAL):
                return
        if starter.returncode is None:
            print("It took too long.", flush=True)
        # After a failure this list is empty, and the log is kept until the parent has read it and closed.
        raylets = [child for child in psutil.Process().children() if starter.returncode == 0 and _is_raylet(child)]
        parent.send(starter.returncode == 0)
        while all(map(processes.alive, raylets)) and not parent.poll(timeouts.POLL_INTERVAL):
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    finally:
        processes.kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _is_raylet(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "raylet"
    return False


def _free_port() -> int:
    with socket.create_server(("", 0)) as holder:
        return int(holder.getsockname()[1])


def _join(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
