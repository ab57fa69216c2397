"""The guard on 4,096 simulated ranks: one round of polling, the verdict and the report.

.venv/bin/python benchmarks/guard_scale.py
"""

import pickle
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from swift.ray.lockstep.guard import Guard
from swift.ray.lockstep.observe.monitor import RankReading
from swift.ray.lockstep.report import failure_report
from swift.ray.lockstep.snapshot import Collective, Death, Entries, Frame, GroupId, Snapshot
from swift.ray.timeouts import GuardTimeouts

RANKS, PER_NODE, ODD = 4096, 8, 2077
WORLD = GroupId(1, "0", "nccl")


def waiting(rank: int, count: int = 3439, stuck: bool = True, size: int = 4096) -> Snapshot:
    """A rank in the default group and in its node's, 30 frames deep."""
    first = rank - rank % PER_NODE
    node = GroupId(1, f"node-{first}", "nccl")
    past = [Collective(node, seq, "all_reduce", ((64,),), ("Float",), True) for seq in range(1, 17)]
    past += [Collective(WORLD, seq, "all_reduce", ((4096,),), ("Float",), True) for seq in range(count - 15, count)]
    past.append(Collective(WORLD, count, "all_reduce", ((size,),), ("Float",), not stuck))
    return Snapshot(
        serial=1,
        turn=1,
        step="train",
        stack=tuple(Frame("train.py", line + stuck, "main", line > 5) for line in range(30)),
        waiting="collective" if stuck else None,
        moves=count,
        unfinished=frozenset(["nccl"] if stuck else []),
        members={WORLD: range(RANKS), node: range(first, first + PER_NODE)},
        entries=Entries({WORLD: count, node: 16}, tuple(past), complete=False),
    )


def crossed(rank: int) -> Snapshot:
    behind = waiting(rank, 3438, stuck=False)
    extra = Collective(behind.entries.recent[0].group, 17, "barrier")
    entries = Entries(behind.entries.counts | {extra.group: 17}, (*behind.entries.recent, extra))
    return replace(behind, waiting="collective", unfinished=frozenset(["nccl"]), entries=entries)


def only_odd(reading: RankReading) -> Callable[[int], RankReading]:
    return lambda rank: reading if rank == ODD else RankReading(rank, waiting(rank))


CASES = {
    "healthy": lambda rank: RankReading(rank, replace(waiting(rank), entries=None)),
    "absent": only_odd(RankReading(ODD, replace(waiting(ODD, 3438, stuck=False), ended=True))),
    "mismatch": only_odd(RankReading(ODD, waiting(ODD, size=5))),
    "deadlock": only_odd(RankReading(ODD, crossed(ODD))),
    "death": only_odd(RankReading(ODD, death=Death("SIGKILL", 0.0))),
    "asleep": only_odd(RankReading(ODD, waiting(ODD, 3438, stuck=False))),
    "dead link": lambda rank: RankReading(rank, waiting(rank)),
}


def measure(wire: list[bytes], seconds: float) -> tuple[float, float, str]:
    guard = Guard([(f"node-{rank // PER_NODE}", rank) for rank in range(RANKS)], GuardTimeouts())
    guard.begin("train", RANKS, False, 0.0)
    began = time.process_time()
    for message in wire:
        for reading in pickle.loads(message):
            guard.observe(reading, 0.0)
    polled = time.process_time()
    text = failure_report.render(diagnosis) if (diagnosis := guard.verdict(seconds)) else "none"
    return polled - began, time.process_time() - polled, text


def main() -> None:
    print("| Case | Verdict | Taking in news of every rank | Verdict and report | Lines |\n|---|---|---|---|---|")
    for name, read in CASES.items():
        wire = [pickle.dumps([read(first + i) for i in range(PER_NODE)]) for first in range(0, RANKS, PER_NODE)]
        polls, verdicts, texts = zip(*(measure(wire, 1 if name == "healthy" else 200) for _ in range(3)), strict=True)
        times = f"{statistics.median(polls):.2f} s | {statistics.median(verdicts):.2f} s"
        print(f"| {name} | {texts[0].partition(':')[0]} | {times} | {len(texts[0].splitlines())} |")


if __name__ == "__main__":
    main()
