"""Interleaves the data sets of a stream, and decides where an epoch ends."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from swift.llm.data.readers.sources import Selection
from swift.llm.data.readers.stalls import ReadingActivity
from swift.llm.data.settings import StreamSettings
from swift.llm.data.store.inputs import Inputs
from swift.llm.data.stream.cursor import Cursor
from swift.llm.data.stream.position import SourcePosition, StreamPosition

_TURNS_AT_A_TIME = 1024


@dataclass(frozen=True, kw_only=True)
class DrawnRecord(Selection):
    """A record of the data set `source`, and where all data sets stood before its turn."""

    source: int
    turn: int
    positions: tuple[SourcePosition, ...]


def rest_of_epoch(
    inputs: Inputs, settings: StreamSettings, start: StreamPosition, activity: ReadingActivity
) -> Generator[DrawnRecord, None, None]:
    """Without a stopping strategy, a data set that has ended passes its turns, so that each row comes once."""
    weights, turn = settings.interleave_prob, start.turn
    strategy = settings.stopping_strategy or ("first_exhausted" if weights else None)
    with ExitStack() as stack:
        cursors = [
            stack.enter_context(closing(Cursor(source, position, inputs.held_out_ratio, activity)))
            for source, position in zip(inputs.train, start.sources, strict=True)
        ]
        while not _has_ended(cursors, strategy):
            if weights:
                block, within = divmod(turn, _TURNS_AT_A_TIME)
                index = _draws(weights, settings.data_seed, start.epoch, block)[within]
            else:
                index = turn % len(cursors)
            if (cursor := cursors[index]).upcoming is None and strategy:
                cursor.start_again()
            if cursor.upcoming is not None:
                positions = tuple(one.position for one in cursors)
                yield DrawnRecord(cursor.upcoming, source=index, turn=turn, positions=positions)
                cursor.advance()
            turn += 1


def before(drawn: DrawnRecord, piece: int, earlier: StreamPosition, step: int) -> StreamPosition:
    """The position of the chunk that follows `earlier`, and that starts with this piece of the record."""
    return replace(
        earlier,
        step=step,
        sources=drawn.positions,
        chunk=earlier.chunk + 1,
        turn=drawn.turn,
        piece=piece,
        fingerprint="",
    )


def _has_ended(cursors: Sequence[Cursor], strategy: str | None) -> bool:
    exhausted = (cursor.upcoming is None or cursor.position.laps > 0 for cursor in cursors)
    return any(exhausted) if strategy == "first_exhausted" else all(exhausted)


@lru_cache(maxsize=2)
def _draws(weights: tuple[float, ...], seed: int, epoch: int, block: int) -> list[int]:
    # RandomState's stream is frozen across NumPy releases, and a resume depends on it.
    uniform = np.random.RandomState([seed % 2**32, epoch, block, 1]).random_sample(_TURNS_AT_A_TIME)
    return list(np.searchsorted(np.cumsum(weights)[:-1], uniform * sum(weights), side="right").tolist())
