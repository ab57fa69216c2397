"""Seeded faults against two-rank jobs: kills, stops, and kills during a save. Each job must end as an undisturbed one.

scripts/loopback-only .venv/bin/python benchmarks/chaos.py [FAULTS] [SEED]
"""

import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from commands import Command
from runs import assert_same_run, flags_for, losses, rank_pid
from tiny import save_tiny_model, write_uneven_chats

from swift.system import processes

FAULTS_A_JOB, STEPS, STALL_TIMEOUT = 10, 400, 5
KINDS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "kill during a save": signal.SIGKILL}


def first_step(command: Command, restarts: int) -> None:
    """Waits for the first step after that many restarts."""
    command.wait_for(lambda: len(parts := command.out.split("\nrestart ")) > restarts and "tokens/s" in parts[-1])


def disturb(command: Command, run: Path, kind: str, steps: int, rank: int) -> None:
    goal, pid = losses(run)[-1][0] + steps, rank_pid(run, rank)
    command.wait_for(lambda: losses(run)[-1][0] >= goal)
    while "save" in kind and not any(name.startswith(".checkpoint-") for name in os.listdir(run)):
        assert command.process.poll() is None, "The job ended before its fault."
    os.kill(pid, KINDS[kind])


def main(faults: int, seed: int) -> None:
    rng, mark, seconds = random.Random(seed), uuid.uuid4().hex, defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, data = save_tiny_model(folder / "model"), write_uneven_chats(folder / "rows.jsonl", 200)
        options = {"save_steps": 5, "save_total_limit": 2, "stall_timeout": STALL_TIMEOUT}
        flags = flags_for(model, data, STEPS, nproc_per_node=2, max_restarts=FAULTS_A_JOB, **options)

        for job, count in enumerate([0, *(min(FAULTS_A_JOB, left) for left in range(faults, 0, -FAULTS_A_JOB))]):
            began, run = time.monotonic(), folder / str(job)
            command = Command("sft", *flags, f"--output_dir={run}", cwd=folder, env={"CHAOS_MARK": mark})
            first_step(command, 0)
            seconds["cold start"].append(time.monotonic() - began)
            for number in range(1, count + 1):
                # Far enough on that no fault repeats a step, which would rightly end the job.
                disturb(command, run, kind := rng.choice(list(KINDS)), rng.randint(8, 16), rng.randrange(2))
                began = time.monotonic()
                first_step(command, number)
                seconds[kind].append(time.monotonic() - began)
            assert command.finish() == 0, command.err
            assert not processes.marked("CHAOS_MARK", mark)
            assert_same_run(run, folder / "0", tolerance=0)
            kinds = [json.loads(path.read_text())["kind"] for path in run.glob("incidents/*.json")]
            assert len(kinds) == count, kinds
            print(f"Job {job}: {count} faults, the reference's losses and weights, no process left.", flush=True)

    print("| To the next step, from | Times | Median | Longest |\n|---|---|---|---|")
    for kind, times in seconds.items():
        print(f"| {kind} | {len(times)} | {statistics.median(times):.1f} s | {max(times):.1f} s |")


if __name__ == "__main__":
    main(*map(int, (sys.argv[1:] + ["50", "0"][len(sys.argv) - 1 :])))
