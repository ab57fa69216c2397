"""Sends the rows of `swift infer` through the engines, in constant memory."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from swift.config.errors import UsageError
from swift.config.infer import InferArguments
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import ParseOptions
from swift.llm.data.records import Record
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.infer.batch.questions import Asked, Question, Questions
from swift.llm.infer.batch.results import ResultFile
from swift.llm.infer.messages import Answer, Piece, RequestError
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.supervision.pool import EnginePool
from swift.pipelines.infer.constraints import constraints_of
from swift.pipelines.terminal import Terminal
from swift.system.resources import usable_cores
from swift.system.text import printable

Q = TypeVar("Q", bound=Asked)
P = TypeVar("P")

_WINDOW = 32  # Other rows may get ahead of a slow one by this multiple of the pool's capacity.
_REPORT_EVERY = 10.0


class RowRunner(ABC, Generic[Q, P]):
    verb: str  # The last line says this of the tokens.

    def __init__(
        self,
        flags: InferArguments,
        questions: Questions,
        read: Callable[[Record, ParseOptions, str | None], Q],
        results: ResultFile,
        terminal: Terminal,
    ) -> None:
        self._flags, self._questions, self._results, self._terminal = flags, questions, results, terminal
        system = read_system_prompt(flags.system)
        self._read: Callable[[Record], Q] = lambda record: read(record, questions.parsing, system)
        columns = "rows", MofNCompleteColumn(), BarColumn(20), "{task.description}", TimeRemainingColumn()
        self._bar = Progress(*columns, console=terminal.out, disable=not terminal.out.is_terminal or bool(flags.stream))
        self._tokens, self._began, self._reported = 0, 0.0, 0.0

    def check_earlier_lines(self) -> None:
        records = self._questions.records()
        for number, line in enumerate(self._results.lines(), start=1):
            record = next(records, None)
            if record is None or not self._read(record).is_answered_by(line):
                raise UsageError(f"Line {number} of {self._results.path} is not this job's. Use another --result_path.")
        if done := self._results.written + len(self._results.early):
            self._terminal.line("resuming", f"{done:,} of {self._questions.count:,} rows are answered already")

    async def run(self, pool: EnginePool, prompter: P) -> None:
        """Keeps a sliding window of rows in flight: a row is sent as soon as another is done."""
        results, at_once = self._results, 1 if self._flags.stream else pool.capacity * 5 // 4 + 1
        self._task = self._bar.add_task("", total=self._questions.count, completed=results.written)
        self._began = self._reported = time.monotonic()
        tasks: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(min(8, usable_cores()))
        with self._bar:
            try:
                for index, record in enumerate(self._questions.records()):
                    while len(tasks) >= at_once or (tasks and index - results.written > _WINDOW * pool.capacity):
                        await _wait_for_any(tasks)
                    if not results.has(index):
                        tasks.add(asyncio.create_task(self._answer(index, self._read(record), pool, prompter)))
                while tasks:
                    await _wait_for_any(tasks)
            finally:
                for task in tasks:
                    task.cancel()
                self._threads.shutdown(wait=False, cancel_futures=True)
        seconds = time.monotonic() - self._began
        self._terminal.line(self.verb, f"{self._tokens:,} tokens in {seconds:.1f} s")

    @abstractmethod
    async def _line(self, index: int, question: Q, pool: EnginePool, prompter: P) -> Any: ...

    async def _answer(self, index: int, question: Q, pool: EnginePool, prompter: P) -> None:
        self._results.add(index, await self._line(index, question, pool, prompter))
        self._report()

    def _report(self) -> None:
        now, done = time.monotonic(), self._results.written + len(self._results.early)
        speed = f"{self._tokens / (now - self._began):,.0f} tokens/s"
        self._bar.update(self._task, completed=done, description=speed)
        if self._bar.disable and (now - self._reported > _REPORT_EVERY or done == self._questions.count):
            self._reported = now
            self._terminal.line("rows", f"{done:,}/{self._questions.count:,}  {speed}")


class BatchRunner(RowRunner[Question, Prompter]):
    verb = "generated"

    async def _line(self, index: int, question: Question, pool: EnginePool, prompter: Prompter) -> Any:
        flags, outcome = self._flags, Answer() if question.conversation else question.fault
        reply = None
        try:
            if question.conversation:
                constraints = constraints_of(flags, question.constraints)
                conversation = question.conversation
                conversation = replace(conversation, tools=()) if constraints.tool_choice == "none" else conversation
                prompt = await asyncio.get_running_loop().run_in_executor(
                    self._threads, prompter.of_conversation, conversation, question.source
                )
                grammar = await prompter.grammar(constraints, conversation, prompt)
                seed, logprobs = flags.seed << 32 | index, flags.top_logprobs if flags.logprobs else None
                overrides = {"seed": seed % 2**63, "logprobs": logprobs, "logit_bias": constraints.logit_bias}
                request = prompter.request(
                    question.source, prompt, grammar, **overrides, include_stop_str_in_output=True
                )
                if flags.stream:
                    self._terminal.line(f"row {index + 1}", question.conversation.messages[-1].content)
                    outcome = await pool.answer(request, self._print, self._again)
                else:
                    outcome = await pool.answer(request)
                self._tokens += outcome.generated
                reply = prompter.parser(conversation, prompt, grammar=grammar).feed(outcome.text, is_last=True)
                reply = reply if constraints.parallel_tool_calls else replace(reply, calls=reply.calls[:1])
        except (BadRowError, RequestError) as error:
            outcome = str(error)
        if isinstance(outcome, str) and flags.strict:
            raise UsageError(f"{question.source}: {outcome}")
        return question.line(outcome, flags.logprobs, reply)

    def _print(self, piece: Piece) -> None:
        self._terminal.out.print(printable(piece.text), end="\n" if piece.finish_reason else "")

    def _again(self) -> None:
        self._terminal.out.print("\n(asking again)")


async def _wait_for_any(tasks: set[asyncio.Task[None]]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    tasks -= done
    if errors := [error for task in done if (error := task.exception())]:
        raise errors[0]
