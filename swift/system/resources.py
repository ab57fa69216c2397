"""The memory and the cores that this process may use, within the limits of its container or its scheduler."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups, these are the controller, its limit's file, and the counts of what cannot be reclaimed.
_VERSIONS = (("", "memory.max", ("anon", "shmem")), ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")))


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_memory() -> int:
    """Page cache counts as free, since the kernel reclaims it. Files in memory, such as snapshots, do not."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the use of each cgroup around this process. Slurm limits one that is far from the root."""
    paths = {}
    with suppress(OSError):
        paths = dict(line.split(":", 2)[1:] for line in _MEMBERSHIP.read_text().splitlines())
    for controller, limit_file, counts in _VERSIONS:
        own = Path(paths.get(controller, "").lstrip("/"))
        for folder in (_CGROUP / controller / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # The file reads "max" where there is no limit.
                limit = int((folder / limit_file).read_text())
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, sum(int(used.get(name, 0)) for name in counts)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
