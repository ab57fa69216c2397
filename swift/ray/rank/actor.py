"""A rank: a generic Ray actor that learns its place, then builds the user's class and runs its steps."""

import faulthandler
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from swift.ray import binding, context, environment, network, signals
from swift.ray.dispatch import Address
from swift.ray.lockstep.observe.probe import RankProbe
from swift.ray.lockstep.observe.rank_mailbox import RankMailbox
from swift.ray.lockstep.snapshot import Snapshot
from swift.ray.protocol import DriverEnvironment, Script
from swift.ray.rank import rendezvous
from swift.ray.topology import ActorLocation
from swift.system.resources import usable_cores

# A script's process starts with one expression, so it has no name of ours in `__main__`, nor our folder on its path.
_BOOTSTRAP = """(lambda sys: (
    sys.flags.safe_path or sys.path.pop(0),
    sys.path.append({root!r}),
    main := __import__("swift.ray.rank.script_main").ray.rank.script_main.main,
    sys.path.pop(),
    main(),
))(__import__("sys"))"""


@dataclass(frozen=True)
class Construct:
    payload: bytes
    roles: tuple[str, ...]
    driver_env: DriverEnvironment
    variables: dict[str, str]


@dataclass(frozen=True)
class Invoke:
    payload: bytes
    address: Address
    keep_result: bool


RankWork = Construct | Invoke


@dataclass(frozen=True)
class RankOutcome:
    result: bytes
    snapshot: Snapshot
    has_mail: bool  # Messages or output are waiting at the monitor.


def locate() -> ActorLocation:
    runtime = ray.get_runtime_context()
    gpus = runtime.get_accelerator_ids().get("GPU", [])
    node, ip, host = runtime.get_node_id(), ray.util.get_node_ip_address(), socket.gethostname()
    gpu, own = str(gpus[0]) if gpus else None, environment.of_node()
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_of(ip)
    return ActorLocation(node, ip, host, os.getpid(), gpu, usable_cores(), interface, own.rank, own.forwarded)


class RankActor:
    """It has no concurrency groups, so the user's code runs on the main thread, where signal handlers work."""

    _probe: RankProbe
    _mailbox: RankMailbox

    def __init__(self) -> None:
        signals.unblock_sigterm()
        self._instance: Any = None
        self._listener: socket.socket | None = None
        self._store: object = None
        self._log: Path | None = None
        self._mailbox_size = 0

    def location(self) -> ActorLocation:
        return locate()

    def reach(self, host: str, port: int) -> str | None:
        """Returns why the rendezvous cannot be reached from here, or None if it can."""
        return network.unreachable(f"{host}:{port}")

    def listen(self, host: str, port: int) -> int | OSError:
        try:
            self._listener = rendezvous.listen(host, port)
        except OSError as error:
            return error
        return int(self._listener.getsockname()[1])

    def serve(self) -> None:
        if self._listener is not None:
            self._store = rendezvous.serve(self._listener)

    def launch(
        self, script: Script, mailbox: RankMailbox, cwd: str | None, base: dict[str, str] | None, own: dict[str, str]
    ) -> int:
        """Starts the script as a child, so as to learn how it really ends, and returns its pid.

        Its output and exit status go to the mailbox. Without the driver's environment as a `base`, it gets this node's.
        """
        bootstrap = " ".join(_BOOTSTRAP.format(root=str(Path(__file__).parents[3])).splitlines())
        words = [str(mailbox.folder), "module" if script.module else "path", script.target, *script.arguments]
        mailbox.note_log(mailbox.errors, 0)
        with open(mailbox.output, "ab") as output, open(mailbox.errors, "ab") as errors:
            child = subprocess.Popen(
                [sys.executable, "-u", "-c", bootstrap, *words],
                cwd=cwd if cwd and os.path.isdir(cwd) else None,
                env=(base or environment.of_node().variables) | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
        threading.Thread(target=lambda: mailbox.note_exit(child.wait()), daemon=True).start()
        return child.pid

    def join(self, mailbox: RankMailbox, driver_env: DriverEnvironment, variables: dict[str, str]) -> None:
        """Become a rank. The variables come first, because torch reads some of them as it is imported."""
        environment.apply(driver_env, variables)
        self._mailbox = mailbox
        self._redirect(mailbox.preamble)
        self._probe = context.current.probe = RankProbe(mailbox)
        host, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        rendezvous.prepare(host, port, self._probe.recorder.begin_generation)
        self.serve()
        self._probe.start()

    def run(self, turn: int, name: str, work: RankWork, log: Path | None) -> RankOutcome:
        """Runs this rank's part of a step. Without a `log`, its output goes to the driver's terminal."""
        result = b""
        self._probe.begin_step(turn, name)
        try:
            self._redirect(log or self._mailbox.output)
            result = cloudpickle.dumps(self._perform(work))
        except BaseException as error:  # Also sys.exit(), which would end the actor with no word of why.
            print(self._probe.fail(error).traceback, file=sys.stderr)
        _flush()
        before, self._mailbox_size = self._mailbox_size, self._mailbox.size()
        return RankOutcome(result, self._probe.end_step(), self._mailbox_size != before)

    def inspect(self) -> Snapshot:
        """Returns a snapshot with the recorder's entries, for when the counts at a step's end are in doubt."""
        return self._probe.publish(with_entries=True)

    def _perform(self, work: RankWork) -> Any:
        if isinstance(work, Invoke):
            result = binding.call_in_rank(self._instance, work.address, work.payload)
            return result if work.keep_result else None
        environment.apply(work.driver_env, work.variables)
        self._instance = binding.build_in_rank(work.payload, work.roles)
        return None

    def _redirect(self, log: Path) -> None:
        """Redirect the descriptors, which catches C++ libraries and child processes too."""
        if log == self._log:
            return
        _flush()
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.touch()
        except OSError:  # This node lacks the run folder, or it is full. The step may be about to say just that.
            log = self._mailbox.output
        with open(log, "ab") as file:
            if self._log == self._mailbox.preamble:
                file.write(self._log.read_bytes())
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
            self._mailbox.note_log(log, file.tell())
        faulthandler.enable(2, all_threads=True)  # gloo aborts on a size mismatch, and this is all that is left.
        self._log = log


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # The user's code may have closed or replaced it.
            stream.flush()
