"""Runs the `swift` command as a user would, and checks that it leaves no process behind."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from fork_server import Fork, can_fork

ROOT = Path(__file__).parents[2]
SWIFT = Path(sys.executable).with_name("swift")
TORCHRUN = (SWIFT.with_name("torchrun"), "--master_addr=127.0.0.1", "--nproc_per_node=2", "-m", "swift")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEED_TORCH = ("sft", "pt", "rlhf", "rollout", "preview", "infer", "deploy", "export")


class Command:
    """A command that needs torch is forked from a warm process. With a `program`, it is always a new process."""

    def __init__(self, *words, cwd, env=None, program=None):
        self._seen = set()
        self._out, self._err = (cwd / f"{uuid.uuid4().hex}.{name}" for name in ("out", "err"))
        line, variables = [*map(str, program or [SWIFT]), *map(str, words)], os.environ | (env or {})
        with self._out.open("w") as out, self._err.open("w") as err:
            if program is None and words and words[0] in _NEED_TORCH and can_fork(variables):
                self.process = Fork(line, cwd, variables, out, err)
            else:
                self.process = subprocess.Popen(
                    line,
                    cwd=cwd,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's `&` has it ignored.
                )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait_for(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while True:
            with suppress(psutil.Error):
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
            ended = self.process.poll() is not None
            if result := condition():
                return result
            if ended or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(f"The command ended or timed out first.\n{self.out}\n{self.err}")
            time.sleep(0.1)

    def finish(self, timeout=240):
        """Returns the exit code."""
        self.wait_for(lambda: self.process.poll() is not None, timeout)
        deadline = time.monotonic() + 10
        while (left := [process for process in self._seen if _is_alive(process)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left, f"These outlived the command: {left}"
        return self.process.returncode


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def swift(*words, cwd, code=0, timeout=240, **options):
    command = Command(*words, cwd=cwd, **options)
    assert command.finish(timeout) == code, command.out + command.err
    return command
