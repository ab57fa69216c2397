"""One node's Ray processes, under a keeper that ends them when the command ends, by `kill -9` too."""

import os
import select
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil

from swift.config.errors import SwiftError
from swift.ray import environment, signals, timeouts
from swift.ray.launch.handshake import NodeResources
from swift.ray.protocol import Cluster
from swift.system import processes

_KEEPER = f"from {__name__} import keep; keep()"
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
        self._folder, self._ip, self._ready, self._log_tail = environment.private_folder(), ip, False, b""
        self.port = head[1] if head else _free_port()
        words = [f"--address={_join(*head)}"] if head else [*_HEAD, f"--port={self.port}"]
        words += [f"--node-ip-address={ip}", f"--num-cpus={resources.ranks}", f"--num-gpus={len(resources.gpus)}"]
        words += [f"--temp-dir={self._folder}", "--disable-usage-stats", *(f"--{name}=0" for name in _ANY_PORT)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _KEEPER, str(self._folder), *words],
            env=environment.for_node(self._folder, rank, resources.gpus, token) | {"RAY_START_HOOK": _HOOK},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,  # A terminal's Ctrl-C must leave the ranks to save.
        )

    @property
    def cluster(self) -> Cluster:
        access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self._folder / "token")}
        return Cluster(_join(self._ip, self.port), shared=True, node_ip=self._ip, variables=access)

    def state(self) -> Literal["starting", "ready", "failed", "gone"]:
        ended, output = self._process.poll() is not None, self._process.stdout
        assert output is not None
        while select.select([output], [], [], 0)[0] and (chunk := output.read(4096)):
            self._log_tail += chunk
        self._ready |= self._log_tail.endswith(b"ready\n")
        if ended:
            return "gone" if self._ready else "failed"
        return "ready" if self._ready else "starting"

    def startup_error(self) -> str:
        lines = self._log_tail.decode(errors="replace").strip().splitlines()[-4:]
        return "Ray could not start:" + "".join(f"\n  {line[:200]}" for line in lines)

    def wait_until_ready(self) -> None:
        """The keeper bounds the wait."""
        while (state := self.state()) == "starting":
            time.sleep(timeouts.POLL_INTERVAL)
        if state != "ready":
            raise SwiftError(self.startup_error())

    def close(self) -> None:
        try:
            self._process.communicate(timeout=3 * timeouts.STOP)  # It takes the end of its input as the order.
        except subprocess.TimeoutExpired:
            keeper = psutil.Process(self._process.pid)
            processes.kill([*processes.descendants(keeper), keeper])
        shutil.rmtree(self._folder, ignore_errors=True)


def without_client_server(parameters: Any, head: bool) -> None:
    """`ray start` has no flag for this."""
    parameters.ray_client_server_port = None


def keep() -> None:
    folder, *words = sys.argv[1:]
    processes.adopt_orphans()
    signals.block_sigterm()
    log, deadline = Path(folder, "start.log"), time.monotonic() + timeouts.JOIN * 2
    try:
        with log.open("wb") as output:
            command = [sys.executable, "-P", "-c", _RAY, "start", *words]
            starter = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        while starter.poll() is None and time.monotonic() < deadline:
            if _dismissed():
                return
        if starter.returncode != 0:
            print(processes.tail(log, 2000) if starter.returncode else "It took too long.", flush=True)
            return
        raylets = [child for child in psutil.Process().children() if _is_raylet(child)]
        print("ready", flush=True)
        while all(map(processes.alive, raylets)) and not _dismissed():
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    finally:
        processes.kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _dismissed() -> bool:
    return bool(select.select([sys.stdin], [], [], timeouts.POLL_INTERVAL)[0])


def _is_raylet(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "raylet"
    return False


def _free_port() -> int:
    with socket.create_server(("", 0)) as holder:
        return int(holder.getsockname()[1])


def _join(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
