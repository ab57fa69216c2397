"""Starts `swift` commands as forks of one process that has already imported torch, transformers and PEFT.

Those imports take seconds, and a tiny job takes less. The server imports none of our code, so a fork runs the whole
command, with its own session, folder, environment and output. It cannot show what a command imports.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache

_LIBRARIES = ("torch", "transformers.modeling_utils", "transformers.models.auto.processing_auto", "peft")
_READ_AT_IMPORT = ("PYTHON", "HF_", "TRANSFORMERS_", "XDG_", "HOME", "OMP_", "CUDA_", "TORCH_")
_LARGEST_REQUEST = 2**17


def can_fork(variables):
    """Whether the server's libraries are set up as they would be in a new process with these variables."""
    return _import_settings(variables) == _SERVER_SETTINGS


def _import_settings(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_AT_IMPORT)}


_SERVER_VARIABLES = dict(os.environ)
_SERVER_SETTINGS = _import_settings(_SERVER_VARIABLES)


class Fork:
    """A running Python script, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, words, cwd, env, stdout, stderr):
        self.returncode = None
        reading, writing = os.pipe()
        request = json.dumps({"words": words, "cwd": str(cwd), "env": env})
        socket.send_fds(_server(), [request.encode()], [writing, stdout.fileno(), stderr.fileno()])
        os.close(writing)
        self._replies = os.fdopen(reading, "rb", buffering=0)
        self.pid = int(self._replies.readline())

    def poll(self):
        if self.returncode is None and select.select([self._replies], [], [], 0)[0]:
            with self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    """Starts the server, which ends when the returned socket closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            env=_SERVER_VARIABLES,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve(requests):
    """Returns only in a fork, with the words of the command that the fork is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the server's children.
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _LARGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            return _become_command(*descriptors, **json.loads(request))
        for descriptor in descriptors:
            os.close(descriptor)


def _become_command(replies, stdout, stderr, words, cwd, env):
    """Forks once more, because only a parent can learn the exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        with suppress(BrokenPipeError):
            os.write(replies, b"%d\n" % pid)
            os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in (replies, stdout, stderr):
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    return words


if __name__ == "__main__":
    gc.disable()
    for library in _LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    sys.argv = _serve(socket.socket(fileno=int(sys.argv[1])))
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
