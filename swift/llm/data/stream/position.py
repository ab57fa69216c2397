"""Where a stream stands. It is all that a resume needs, and `trainer_state.json` keeps it under `stream`."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from swift.config.errors import UsageError
from swift.llm.data.readers.bookmark import Mark

# The rows that follow from a position are part of the format, so a change to how they are mixed or cut needs a new one.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class SourcePosition:
    """A data set's next record is `skip` records after `mark`, in its file of the index `file`."""

    taken: int = 0  # This many of the data set's records come before it.
    file: int = 0
    size: int | None = None  # The mark holds only for a file of this many bytes.
    mark: Mark | None = None
    skip: int = 0
    laps: int = 0  # The data set has been read to its end this often in this epoch.


@dataclass(frozen=True, kw_only=True)
class StreamPosition:
    """The start of a chunk. The chunk's rows and steps follow from this, the flags and the files."""

    step: int
    sources: tuple[SourcePosition, ...]
    epoch: int = 0
    chunk: int = 0  # This many chunks of the epoch come before it.
    turn: int = 0  # The data sets have had this many turns in the epoch.
    piece: int = 0  # This many rows of the next record are in earlier chunks, since a long text may be split.
    batch: int = 1  # An epoch's last rows are dropped unless they fill a batch of this many.
    fingerprint: str = ""  # This is that of the chunk's rows, once they have been read.

    def next_epoch(self, step: int) -> "StreamPosition":
        sources = (SourcePosition(),) * len(self.sources)
        return StreamPosition(step=step, sources=sources, epoch=self.epoch + 1, batch=self.batch)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "sources": list(map(asdict, self.sources))}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        try:
            fields = dict(saved)
            if (version := fields.pop("format_version")) <= FORMAT_VERSION:
                return cls(sources=tuple(SourcePosition(**one) for one in fields.pop("sources")), **fields)
        except (KeyError, TypeError, ValueError) as error:
            advice = "To stream from the first row, add --ignore_data_skip true."
            raise UsageError(f"The checkpoint's place in the stream cannot be read ({error!r}). {advice}") from None
        raise UsageError(f"The checkpoint's stream has format {version}. Upgrade swift-lockstep to read it.")
