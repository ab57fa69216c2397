"""Seeded faults against two-rank jobs, on one node and on two. Each job must end as an undisturbed one.

It needs root, to make the nodes' namespaces and a disk that can fill up:

    .venv/bin/python benchmarks/chaos.py --faults 200
"""

import argparse
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from commands import Command
from network import Machine, assert_nothing_is_left, machines
from preferences import write_preferences
from runs import assert_same_run, flags_for, losses, rank_pid, reached
from tiny import save_tiny_model, write_rows, write_uneven_chats

# At a constant rate no step depends on the job's length, so a job can go on until it has had all its faults.
ALL_JOBS = {"lr_scheduler_type": "constant", "save_steps": 5, "save_total_limit": 2, "stall_timeout": 5}
ALL_JOBS |= {"max_restarts": 1000, "resume_from_checkpoint": "latest"}
ENDLESS = 4000
PLUGIN = Path(sys.path[0], "reward_plugin.py")
GRPO = {"external_plugins": PLUGIN, "reward_funcs": "length", "max_completion_length": 6}
JOBS = {
    "SFT": ("sft", "chats", {}),
    "SFT, ZeRO-3": ("sft", "chats", {"deepspeed": "zero3"}),
    "DPO": ("rlhf", "pairs", {"rlhf_type": "dpo"}),
    "GRPO": ("rlhf", "prompts", {"rlhf_type": "grpo", "num_generations": 4, **GRPO}),
    "SFT, streamed, sequence-parallel": ("sft", "chats", {"streaming": True, "sequence_parallel_size": 2}),
}
WEIGHTS = {"kill": 6, "kill during a save": 4, "kill during a restart": 3, "stop": 3, "full disk": 2, "lost node": 3}


@dataclass
class Job:
    command: str
    flags: list[str]
    nodes: list[Machine]
    run: Path
    commands: list[Command] = field(default_factory=list)
    furthest: int = 0

    def start(self) -> None:
        self.commands = [self._start_node(node) for node in range(len(self.nodes))]

    def finish(self, code: int) -> None:
        assert [command.finish(900) for command in self.commands] == [code] * len(self.nodes), self.commands[0].err
        assert_nothing_is_left(*self.nodes)

    def advance(self, steps: int) -> None:
        """Waits for steps that the job has never taken, since the same fault at the same step rightly ends it."""
        self._note_furthest()
        self.furthest += steps
        self.commands[0].wait_for(reached(self.run, self.furthest))

    def suffer(self, fault: str, rank: int) -> None:
        """Returns once the job has noticed the fault, and all that a user would have to do about it is done."""
        driver, pid, other = self.commands[0], rank_pid(self.run, rank), rank_pid(self.run, 1 - rank)
        if fault == "full disk":
            with _full(self.run.parent):
                self.finish(1)
            assert "No space" in driver.err, driver.err
            self._note_furthest()
            self.start()
            return
        while fault == "kill during a save" and not any(self.run.glob(".checkpoint-*")):
            assert driver.process.poll() is None, driver.err
        with self._one_more_restart():
            if fault == "lost node":
                self.nodes[1].crash()
                self.commands[1] = self._start_node(1)
            else:
                os.kill(pid, signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
        if fault == "kill during a restart":
            driver.wait_for(lambda: rank_pid(self.run, 1 - rank) != other)
            with self._one_more_restart():
                os.kill(rank_pid(self.run, 1 - rank), signal.SIGKILL)

    def _note_furthest(self) -> None:
        shown = re.findall(r"^step +(\d+)/", self.commands[0].out, re.MULTILINE)
        self.furthest = max([self.furthest, *map(int, shown), *(step for step, _ in losses(self.run)[-1:])])

    @contextmanager
    def _one_more_restart(self) -> Iterator[None]:
        driver = self.commands[0]
        before = driver.err.count(" follows.")
        yield
        driver.wait_for(lambda: driver.err.count(" follows.") > before)

    def _start_node(self, node: int) -> Command:
        variables = {"NPROC_PER_NODE": str(2 // len(self.nodes)), "PLUGIN_NOTES": str(self.run.parents[1])}
        if len(self.nodes) > 1:
            variables |= {"NNODES": "2", "NODE_RANK": str(node), "MASTER_ADDR": self.nodes[0].ip}
        words = self.command, *self.flags, f"--output_dir={self.run}"
        return self.nodes[node].swift(*words, cwd=self.run.parents[1], env=variables)


@contextmanager
def _full(disk: Path) -> Iterator[None]:
    """The disk is filled again and again for a second, since pruned checkpoints make room."""
    with (filler := disk / "filler").open("wb", buffering=0) as file:
        for _ in range(100):
            with suppress(OSError):
                while True:
                    file.write(bytes(2**20))
            time.sleep(0.01)
    yield
    filler.unlink()


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def disturb(job: Job, faults: list[str], rng: random.Random, seconds: dict[str, list[float]]) -> None:
    job.start()
    for fault in faults:
        job.advance(rng.randint(8, 16))
        began = time.monotonic()
        job.suffer(fault, rng.randrange(2))
        job.advance(1)
        seconds[fault].append(time.monotonic() - began)
    job.commands[0].process.terminate()
    job.finish(143)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="A regular expression that the names of the jobs must match.")
    options, seconds = parser.parse_args(), defaultdict(list)
    cases = {f"{name}, {count} node{'s' * (count > 1)}": (name, count) for name, count in product(JOBS, (1, 2))}
    cases = {title: case for title, case in cases.items() if re.search(options.only, title)}

    with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "disk")) as disk, machines(2) as nodes:
        folder, model = Path(scratch), save_tiny_model(Path(scratch, "model"))
        data = {
            "chats": write_uneven_chats(folder / "chats.jsonl", 4 * ENDLESS),
            "pairs": write_preferences(folder / "pairs.jsonl"),
            "prompts": write_rows(folder / "prompts.jsonl", [{"query": "abc " * size + "d"} for size in range(8)]),
        }
        for index, (title, (name, count)) in enumerate(cases.items()):
            (command, rows, own), rng = JOBS[name], random.Random(f"{options.seed} {title}")
            kinds = {kind: weight for kind, weight in WEIGHTS.items() if count > 1 or kind != "lost node"}
            faults = rng.choices([*kinds], [*kinds.values()], k=len(range(index, options.faults, len(cases))))
            flags = flags_for(model, data[rows], ENDLESS, **ALL_JOBS | own)
            disturb(job := Job(command, flags, nodes[:count], disk / f"run-{index}"), faults, rng, seconds)

            flags = [*flags, f"--max_steps={losses(job.run)[-1][0]}"]
            (reference := Job(command, flags, nodes[:count], disk / f"reference-{index}")).start()
            reference.finish(0)
            assert_same_run(job.run, reference.run, tolerance=0)
            print(f"{title}: {len(faults)} faults, the reference's losses and weights, no process left.", flush=True)

    print("| To the next new step, from | Times | Median | Longest |\n|---|---|---|---|")
    for kind, times in seconds.items():
        print(f"| {kind} | {len(times)} | {statistics.median(times):.1f} s | {max(times):.1f} s |")


if __name__ == "__main__":
    main()
