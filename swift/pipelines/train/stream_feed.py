"""The driver's side of `--streaming`: it hands the ranks one chunk of rows after another."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from swift.config.errors import UsageError
from swift.llm.data.store.dropped_rows import LISTING, DropLog
from swift.llm.data.store.prepare import BYTES_OF_A_WORKER
from swift.llm.data.store.request import DataRequest
from swift.llm.data.store.row_store import RowStore
from swift.llm.data.stream.chunks import Chunk
from swift.llm.data.stream.position import StreamPosition
from swift.llm.data.stream.read_ahead import ReadAhead
from swift.llm.data.stream.screening import ChunkFindings
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.train.planning.rollouts import longest_rows
from swift.llm.train.planning.streaming import chunk_reader
from swift.llm.train.schedule import Pause
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.worker import TrainWorker
from swift.ray import interrupted
from swift.ray.driver.pickling import pack
from swift.system.resources import free_memory, usable_cores

_KEPT_POSITIONS = 256
_CORES_FOR_A_WORKER = 8  # The other cores are left to the ranks.
_MOST_WORKERS = 8


class StreamFeed:
    """The ranks wait outside any collective while a chunk is missing, so a fault in the data ends them together."""

    def __init__(self, record: RunRecord, preprocessor: Preprocessor, scratch: Path, terminal: Terminal) -> None:
        assert record.job.stream is not None
        self._record, self._plan, self._terminal = record, record.job.stream, terminal
        self._preprocessor, self._scratch = preprocessor, scratch
        self._ahead: ReadAhead | None = None
        self._chunk: Chunk | None = None
        self._longest: RowStore | None = None  # In GRPO these are the chunk's longest prompts, with completions.
        self._positions: dict[int, StreamPosition] = {}  # These are by their steps.
        self._drops = _Drops(self._plan.max_length, self._plan.findings, record.folder / LISTING, terminal)
        self._reported = self._plan.head.steps[-1]  # A restart reads the chunks up to this step again.
        if not (record.job.resume or record.job.data.dropped or self._plan.findings.rows):
            (record.folder / LISTING).unlink(missing_ok=True)
        record.stream_at = lambda step: self._position_at(step).to_json()

    def rewind(self) -> None:
        """Starts to read from where the job now begins, without waiting, so that this overlaps the ranks' start."""
        job, head = self._record.job, self._plan.head
        if job.resume and job.resume.state.stream:
            self._remember(StreamPosition.from_json(job.resume.state.stream))
        position = self._position_at(job.first_step + 1)
        if self._chunk is None or self._chunk.position.step != position.step:
            self._replace_chunk(head if position.step == head.position.step else None)
            self._read_from(head.following if self._chunk else position)

    def supply(self, step: int, pause: Pause, trainer: TrainWorker) -> Pause | None:
        """Gives the ranks the rows of `step`, and returns where they must pause, which is `pause` at the latest.

        Returns None after the last of `--max_epochs`, or if the job is asked to stop.
        """
        while (chunk := self._chunk) is None or step not in chunk.steps:
            if chunk and self._is_last(chunk):
                self._record.log.flush()
                self._terminal.line("stopped", f"after step {step - 1}, at the end of --max_epochs")
                return None
            if chunk and chunk.ends_epoch and not chunk.position.epoch:
                self._terminal.notice(
                    f"The data ends after step {chunk.steps[-1]:,}, so it is read again from its first row. "
                    "To stop at its end, set --max_epochs 1."
                )
            if not self._take_next():
                return None
        if refusal := trainer.take_chunk(self._as_trained(chunk)):
            raise UsageError(refusal)
        return pause if pause.step < chunk.steps[-1] else self._at_the_end_of(chunk, pause)

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._drops.close()

    def _at_the_end_of(self, chunk: Chunk, due: Pause) -> Pause:
        plan, schedule, is_last = self._plan, self._record.job.schedule, self._is_last(chunk)
        due = due if due.step == chunk.steps[-1] else Pause(chunk.steps[-1], evaluate=False, save=False)
        save = bool(schedule.save_every) and (is_last or (chunk.ends_epoch and plan.saves_epochs))
        evaluate = is_last or (chunk.ends_epoch and plan.evaluates_epochs) or (save and schedule.evaluates_saves)
        return Pause(due.step, due.evaluate or (evaluate and bool(schedule.evaluate_every)), due.save or save)

    def _is_last(self, chunk: Chunk) -> bool:
        return chunk.ends_epoch and not self._is_within_the_epochs(chunk.following)

    def _is_within_the_epochs(self, position: StreamPosition) -> bool:
        return self._plan.max_epochs is None or position.epoch < self._plan.max_epochs

    def _take_next(self) -> bool:
        assert self._ahead is not None
        if (taken := self._ahead.take(interrupted)) is None:
            return False
        chunk, findings = taken
        if (known := self._positions.get(chunk.position.step)) and known.fingerprint != chunk.position.fingerprint:
            self._terminal.notice(
                f"This will not continue the earlier run exactly: the rows from step {known.step:,} on were different."
            )
        self._remember(chunk.position)
        self._replace_chunk(chunk)
        if chunk.steps[-1] > self._reported:
            self._reported = chunk.steps[-1]
            self._drops.report(findings)
        return True

    def _replace_chunk(self, chunk: Chunk | None) -> None:
        if self._chunk and self._chunk is not self._plan.head:  # Each new group of ranks is prepared on the head.
            self._chunk.remove()
        self._chunk = self._record.chunk = chunk
        self._longest = None

    def _as_trained(self, chunk: Chunk) -> Chunk:
        """GRPO's ranks must have room for the prompts with completions of full length."""
        job = self._record.job
        if (plan := job.rollouts) is None:
            return chunk
        if self._longest is None:
            data, is_head = replace(job.data, train=chunk.store, validation=None), chunk is self._plan.head
            self._longest = plan.longest if is_head else longest_rows(data, plan.completion_length, plan.context)
        return replace(chunk, store=self._longest)

    def _remember(self, position: StreamPosition) -> None:
        """The dictionary is replaced whole, since another thread may be asking for a position."""
        recent = [one for one in self._positions.values() if one.step != position.step][-_KEPT_POSITIONS:]
        self._positions = {one.step: one for one in (*recent, position)}

    def _position_at(self, step: int) -> StreamPosition:
        """The start of the last known chunk that begins no later than `step`."""
        positions = self._positions
        steps = [first for first in positions if first <= step]
        return positions[max(steps)] if steps else self._plan.head.position

    def _read_from(self, position: StreamPosition) -> None:
        job, plan, preprocessor = self._record.job, self._plan, self._preprocessor
        if self._chunk and (position.step > job.schedule.steps or self._is_last(self._chunk)):
            return
        if self._ahead is None:
            parts = preprocessor.tokenizer, plan.max_length, self._scratch, job.first_started, preprocessor.vision
            fitting = min(usable_cores() // _CORES_FOR_A_WORKER, free_memory() // 4 // BYTES_OF_A_WORKER, _MOST_WORKERS)
            processes = plan.data_settings.dataset_num_proc or max(1, fitting)
            reader = chunk_reader(DataRequest(plan.data_settings, job.task, *parts), plan.settings, processes)
            plugins = plan.data_settings.external_plugins
            self._ahead = ReadAhead(pack(type(job.task), reader), plugins, plan.data_settings.stall_timeout)
        self._ahead.seek(position)


class _Drops:
    """Lists every dropped row, and explains a reason when it first comes up and when its count has grown tenfold."""

    def __init__(self, max_length: int, of_the_head: ChunkFindings, listing: Path, terminal: Terminal) -> None:
        self._log, self._listing, self._terminal = DropLog(max_length), listing, terminal
        of_the_head.add_to(self._log)
        self._counts = Counter(row.reason for row in of_the_head.rows)
        self._explained = self._counts.copy()

    def report(self, findings: ChunkFindings) -> None:
        for text in findings.notices:
            self._terminal.notice(text)
        if not findings.rows:
            return
        with self._listing.open("a", encoding="utf-8", errors="backslashreplace") as self._log.listing:
            findings.add_to(self._log)
        self._counts.update(row.reason for row in findings.rows)
        if any(count >= 10 * self._explained[reason] for reason, count in self._counts.items()):
            self._explain()

    def close(self) -> None:
        if self._counts != self._explained:
            self._explain()

    def _explain(self) -> None:
        self._explained = self._counts.copy()
        for line in self._log.explain():
            self._terminal.notice(line)


@contextmanager
def feeding(
    record: RunRecord, preprocessor: Preprocessor, scratch: Path, terminal: Terminal
) -> Iterator[StreamFeed | None]:
    if record.job.stream is None:
        yield None
        return
    with closing(StreamFeed(record, preprocessor, scratch, terminal)) as feed:
        yield feed
