"""The time from a killed rank to the next new step, against a cold start, and what warm restarts cost in memory.

scripts/loopback-only .venv/bin/python benchmarks/restart.py
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from commands import SWIFT, Command
from runs import flags_for, losses, rank_pid, reached
from tiny import save_tiny_model, write_uneven_chats

KILLS, SECONDS_BETWEEN = 3, 7
JOBS = {"DDP": {}, "ZeRO-3": {"deepspeed": "zero3"}, "DDP, `--warm_restart false`": {"warm_restart": False}}


def memory(command: Command) -> float:
    """Returns the MiB of all of a job's processes, with each shared page counted once."""
    driver = psutil.Process(command.process.pid)
    return sum(process.memory_full_info().pss for process in [driver, *driver.children(recursive=True)]) / 2**20


def seconds_to_a_new_step(command: Command, run: Path, number: int) -> float:
    os.kill(rank_pid(run, number % 2), signal.SIGKILL)
    began = time.monotonic()
    command.wait_for(lambda: f"Restart {number}" in command.err)
    steps = (line.split()[1] for line in command.out.splitlines() if line.startswith("step "))
    command.wait_for(reached(run, max(int(step.partition("/")[0]) for step in steps) + 1))
    return time.monotonic() - began


def main() -> None:
    print("| Job | Cold start | Restart | Ratio | Host memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, data = save_tiny_model(folder / "model"), write_uneven_chats(folder / "rows.jsonl", 200)
        for index, (name, options) in enumerate(JOBS.items()):
            began, run, restarts = time.monotonic(), folder / str(index), []
            flags = flags_for(model, data, 100_000, nproc_per_node=2, output_dir=run, **options)
            command = Command("sft", *flags, cwd=folder, program=[SWIFT])
            command.wait_for(lambda run=run: losses(run))
            cold = time.monotonic() - began
            for number in range(1, KILLS + 1):
                time.sleep(SECONDS_BETWEEN)
                used = memory(command)
                restarts.append(seconds_to_a_new_step(command, run, number))
            command.process.terminate()
            assert command.finish() == 143, command.err
            warm = statistics.median(restarts)
            print(f"| {name} | {cold:.1f} s | {warm:.1f} s | {warm / cold:.2f} | {used:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
