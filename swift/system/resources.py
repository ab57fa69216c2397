"""The memory and the cores that this process may use, within the limits of its container."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def total_memory() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # The file reads "max" where there is no limit.
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def free_memory() -> int:
    """Page cache counts as free, since the kernel reclaims it. Files in memory, such as snapshots, do not."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, total_memory() - int(used["anon"]) - int(used.get("shmem", 0)))
    return free


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
