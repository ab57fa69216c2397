"""Keeps the ranks' latest pace, and the slow ones in the run folder, for `swift status`."""

from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from swift.ray.lockstep.judge.slow_ranks import SAMPLES, PaceSample, SlowRank, find_slow_ranks
from swift.system.files import read_json, write_json

_FILE = "slow_ranks.json"


class SlowRankWatch:
    """It follows one group of ranks. Its file is there only while one of them is slow."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._samples = defaultdict[int, deque[PaceSample]](lambda: deque(maxlen=SAMPLES))
        self._slow: list[SlowRank] = []
        self._named: set[tuple[int, str]] = set()
        self.close()  # A job that was killed may have left one.

    def add(self, sample: PaceSample) -> list[SlowRank]:
        """Returns the ranks that are slow for the first time."""
        self._samples[sample.rank].append(sample)
        if sample.rank or (slow := find_slow_ranks(self._samples)) == self._slow:  # One verdict a round is enough.
            return []
        self._slow = slow
        with suppress(OSError):  # A full disk is reported by whatever needs it next.
            write_json(self._path, {"slow_ranks": list(map(asdict, slow))}) if slow else self.close()
        new = [one for one in slow if (one.rank, one.cause) not in self._named]
        self._named.update((one.rank, one.cause) for one in new)
        return new

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def read_slow_ranks(folder: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(read_json(folder / _FILE)["slow_ranks"])
    return []
