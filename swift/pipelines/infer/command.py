"""`swift infer`: answers a file of rows, or chats in the terminal."""

import json
import os
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError, UsageError
from swift.config.infer import InferArguments
from swift.llm.data.store.prepare import HELD_OUT
from swift.llm.infer.batch.questions import Questions, QuestionSettings
from swift.llm.infer.batch.results import ResultFile, score, unfinished_in
from swift.llm.infer.prompts import Prompter
from swift.pipelines.infer.batch import BatchRunner
from swift.pipelines.infer.chat import chat
from swift.pipelines.infer.engine_plan import EnginePlan, after_merging, make_plan
from swift.pipelines.infer.engines import Prompters, joining, with_engines
from swift.pipelines.infer.job_identity import job_identity
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json


def infer(args: InferArguments) -> dict[str, Any]:
    with Terminal() as terminal:
        plan = make_plan(args, terminal)
        if len(plan.adapters) > 1:
            raise UsageError("--adapters takes one folder here. `swift deploy` serves several.")
        if args.dry_run:
            plan.show(terminal)
            terminal.line("dry run", "no weights were loaded, and no rows were read")
            return {}
        with joining(plan) as part:
            if not part.drives:
                return {}
            if not (flags := _with_data(plan)).val_dataset:
                merged = after_merging(plan, terminal)
                with_engines(merged, part, terminal, lambda pool, each: chat(pool, _last(each), flags, terminal))
                return {}
            questions = Questions(flags.settings(QuestionSettings))
            job = job_identity(plan.flags, plan.adapters, questions)
            with closing(ResultFile(_result_path(plan, job), job)) as results:
                batch = BatchRunner(flags, questions, results, terminal)
                batch.check_earlier_lines()
                if results.written < questions.count:
                    merged = after_merging(plan, terminal)
                    with_engines(merged, part, terminal, lambda pool, each: batch.run(pool, _last(each)))
                results.finish()
                return _conclude(flags, results, terminal)


def _last(prompters: Prompters) -> Prompter:
    """Returns the adapter's prompter if there is one, and otherwise the model's."""
    return [*prompters.values()][-1]


def _with_data(plan: EnginePlan[InferArguments]) -> InferArguments:
    flags = plan.flags
    if flags.val_dataset or not flags.load_data_args:
        return flags
    if plan.checkpoint is None or not (plan.checkpoint / "args.json").is_file():
        raise UsageError("--load_data_args needs a checkpoint with an args.json.")
    recorded, held_out = read_json(plan.checkpoint / "args.json"), plan.checkpoint.parent / HELD_OUT
    if not (specs := recorded.get("val_dataset") or ([str(held_out)] if held_out.is_file() else None)):
        raise UsageError(f"The run of {plan.checkpoint} had no validation rows. Give --val_dataset.")
    kept: dict[str, Any] = {name: getattr(flags, name) or recorded.get(name) for name in ("columns", "encoding")}
    return replace(flags, val_dataset=tuple(specs), **kept)


def _result_path(plan: EnginePlan[InferArguments], job: dict[str, str]) -> Path:
    if plan.flags.result_path:
        return Path(plan.flags.result_path).expanduser().absolute()
    writable = plan.checkpoint if plan.checkpoint and os.access(plan.checkpoint, os.W_OK) else None
    folder = (writable or Path("result", plan.name)).absolute() / "infer_result"
    return unfinished_in(folder, job) or folder / f"{time.strftime('%Y%m%d-%H%M%S')}.jsonl"


def _conclude(flags: InferArguments, results: ResultFile, terminal: Terminal) -> dict[str, Any]:
    errors = (line["error"] for line in results.lines() if "error" in line)
    first = list(islice(errors, 3))
    failed = len(first) + sum(1 for _ in errors)
    if failed:
        summary = f'{failed:,} of {results.written:,} rows failed, and their lines have "error":'
        terminal.notice("\n  ".join([summary, *first]))
    scores = score(results.lines(), flags.metric) if flags.metric else {}
    if scores:
        terminal.line("metric", json.dumps({name: round(value, 6) for name, value in scores.items()}))
    elif flags.metric:
        terminal.notice("--metric has no effect: no row has an answer of its own.")
    if failed == results.written:
        results.discard()  # Otherwise the same command would find nothing left to do.
        raise SwiftError("No row got an answer, so no results are kept.")
    terminal.line("results", str(results.path))
    return {"result_path": str(results.path), "rows": results.written, "failed": failed, **scores}
