"""`swift infer` with a classifier, an embedding model or a reranker: on a file's rows, or in the terminal."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import ParseOptions
from swift.llm.data.media_references import TAG
from swift.llm.data.records import Record
from swift.llm.infer.messages import Request, RequestError
from swift.llm.infer.pooling.outputs import Values
from swift.llm.infer.pooling.prompts import PooledPrompter, pooled_values
from swift.llm.infer.pooling.questions import PooledQuestion
from swift.llm.infer.supervision.pool import EnginePool
from swift.pipelines.infer.batch import RowRunner
from swift.pipelines.infer.chat import InputLines
from swift.pipelines.terminal import Terminal
from swift.system.text import printable


class PooledRunner(RowRunner[PooledQuestion, PooledPrompter]):
    verb = "read"

    async def _line(self, index: int, question: PooledQuestion, pool: EnginePool, prompter: PooledPrompter) -> Any:
        outcome: Sequence[Values] | str = question.fault
        try:
            if question.texts:
                requests: list[Request] = await asyncio.get_running_loop().run_in_executor(
                    self._threads, prompter.requests, question.source, question.texts
                )
                outcome = await pooled_values(pool, requests)
                self._tokens += sum(request.prompt.length for request in requests)
        except (BadRowError, RequestError) as error:
            outcome = str(error)
        if isinstance(outcome, str) and self._flags.strict:
            raise UsageError(f"{question.source}: {outcome}")
        return question.line(outcome, prompter.outputs)


async def answer_typed(pool: EnginePool, prompter: PooledPrompter, terminal: Terminal) -> None:
    lines, spec = InputLines(terminal), prompter.spec
    what = "a query and then a document" if spec.ranks else "a text"
    terminal.line(spec.task_type, f"Type {what}. `exit` leaves.")
    with suppress(EOFError):
        while (text := await lines.read("<<< ")).strip().lower() not in ("exit", "quit"):
            if not text.strip():
                continue
            row: dict[str, Any] = {"query": text}
            for kind in TAG.findall(text) if prompter.preprocessor.vision else ():
                row.setdefault(f"{kind}s", []).append(await lines.read(f"{kind}'s path or URL: "))
            if spec.ranks:
                row["document"] = await lines.read("document: ")
            record = Record("the terminal", json.dumps(row))
            question = PooledQuestion.of(record, ParseOptions(needs_answer=False), prompter.system, spec)
            try:
                if question.fault:
                    raise BadRowError(question.fault)
                values = await pooled_values(pool, prompter.requests(question.source, question.texts))
            except (BadRowError, RequestError) as error:
                terminal.err.print(printable(f"No answer: {error}"), style="yellow")
            else:
                terminal.out.print(printable(str(question.line(values, prompter.outputs)["response"])))
