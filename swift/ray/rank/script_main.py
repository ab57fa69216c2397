"""The start of a script's process: it sets up the probe, then runs the script as `python script.py` would."""

import atexit
import faulthandler
import os
import pkgutil
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from swift.ray import context
from swift.ray.lockstep import stacks
from swift.ray.lockstep.observe.probe import RankProbe
from swift.ray.lockstep.observe.rank_mailbox import RankMailbox
from swift.ray.protocol import Script
from swift.ray.rank import rendezvous
from swift.ray.rank.import_hooks import after_import


def main() -> None:
    mailbox, kind, target, *arguments = sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers hand down their own signal settings.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    faulthandler.enable(2, all_threads=True)

    probe = context.current.probe = RankProbe(RankMailbox(Path(mailbox)))
    probe.begin_step(1, Script(target).name)
    probe.start()
    atexit.register(probe.stop)  # The first registered runs last: exit handlers may still issue collectives.
    # Torch is left for the script to import, which may first set variables that it reads.
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    after_import("torch.distributed", lambda _: rendezvous.prepare(host, port, probe.recorder.begin_generation))
    after_import("deepspeed", _without_shared_memory_op)

    sys.argv[:] = [target, *arguments]
    try:
        _run_module(target) if kind == "module" else _run_path(target)
    except SystemExit as leaving:
        if leaving.code in (None, 0):
            probe.exit_stack = stacks.describe_error(leaving).stack
        else:
            probe.fail(leaving)
            probe.publish(with_entries=True)
        raise
    except BaseException as error:
        # The report goes out first, because exit handlers and other threads may block for ever.
        raised = probe.fail(error)
        probe.publish(with_entries=True)
        if raised.secondary:
            print(f"Stopped waiting for another rank: {raised.summary.splitlines()[0][:200]}", file=sys.stderr)
        else:
            sys.excepthook(type(error), error, stacks.without_internal_frames(error).__traceback__)
        sys.exit(1)


def _run_module(name: str) -> None:
    _search_first(os.getcwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # `run_module` would discard `__main__` before exit.


def _run_path(path: str) -> None:
    if pkgutil.get_importer(path) is not None:  # The path is a folder or a zip file.
        sys.path.insert(0, os.path.abspath(path))
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    path = os.path.abspath(path)
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), namespace)


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _without_shared_memory_op(deepspeed: ModuleType) -> None:
    """On CPUs DeepSpeed would compile an all-reduce of its own, which spins and which the recorder cannot see."""
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
