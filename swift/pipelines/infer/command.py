"""`swift infer`: answers a file of rows, or chats in the terminal."""

import hashlib
import json
import os
import time
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError, UsageError
from swift.config.infer import InferArguments
from swift.llm.data.store.cache import file_identity
from swift.llm.data.store.inputs import read_system_prompt
from swift.llm.data.store.prepare import HELD_OUT
from swift.llm.infer.batch.questions import Questions
from swift.llm.infer.batch.results import ResultFile, unfinished_in
from swift.llm.infer.batch.scores import score
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.trained import source_for, weights_identity
from swift.pipelines.infer.batch import BatchRunner
from swift.pipelines.infer.chat import chat
from swift.pipelines.infer.engine_plan import EnginePlan, after_merging, make_plan
from swift.pipelines.infer.engines import Prompters, joining, with_engines
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json

_SHAPE_THE_ANSWERS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop_words", "seed", "enable_thinking"),
    *("max_length", "truncation_strategy", "use_chat_template", "agent_template", "logprobs", "top_logprobs"),
    *("columns", "encoding", "val_dataset_sample", "data_seed", "bits", "rope_scaling"),
    *("torch_dtype", "max_model_len", "vllm_max_model_len", "new_special_tokens"),
)
_AND_IN_4_BITS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype")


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
                with_engines(
                    after_merging(plan, terminal),
                    part,
                    terminal,
                    lambda pool, each: chat(pool, _last(each), flags, terminal),
                )
                return {}
            questions = Questions(flags)
            job = _facts(plan, questions)
            with closing(ResultFile(_result_path(plan, job), job)) as results:
                batch = BatchRunner(flags, questions, results, terminal)
                batch.check_earlier_lines()
                if results.written < questions.count:
                    with_engines(
                        after_merging(plan, terminal), part, terminal, lambda pool, each: batch.run(pool, _last(each))
                    )
                results.finish()
                return _conclude(flags, results, terminal)


def _last(prompters: Prompters) -> Prompter:
    """The adapter's, if there is one."""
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


def _facts(plan: EnginePlan[InferArguments], questions: Questions) -> dict[str, str]:
    """All that decides the answers. The backend and the devices do not, so a job may go on with others."""
    flags = plan.flags
    source = source_for(flags, None)
    facts = {f"--{name}": getattr(flags, name) for name in _SHAPE_THE_ANSWERS + _AND_IN_4_BITS * (flags.bits == 4)} | {
        "the model": weights_identity(source.folder),
        "the adapter": [weights_identity(adapter.folder) for adapter in plan.adapters],
        "the data": [[one.sample, *map(file_identity, one.paths())] for one in questions.sources],
        "the prompt": [read_system_prompt(flags.system), source.overrides.chat_template],
        "the image limits": asdict(flags.media_limits) | {"url_timeout": 0},
    }
    facts |= {"--separate_reasoning": True} if flags.separates_reasoning else {}
    return {name: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16] for name, value in facts.items()}


def _result_path(plan: EnginePlan[InferArguments], job: dict[str, str]) -> Path:
    if plan.flags.result_path:
        return Path(plan.flags.result_path).expanduser().absolute()
    is_writable = plan.checkpoint and os.access(plan.checkpoint, os.W_OK)
    folder = (
        plan.checkpoint if plan.checkpoint and is_writable else Path("result", plan.name)
    ).absolute() / "infer_result"
    return unfinished_in(folder, job) or folder / f"{time.strftime('%Y%m%d-%H%M%S')}.jsonl"


def _conclude(flags: InferArguments, results: ResultFile, terminal: Terminal) -> dict[str, Any]:
    errors = (line["error"] for line in results.lines() if "error" in line)
    first = [error for _, error in zip(range(3), errors, strict=False)]
    failed = len(first) + sum(1 for _ in errors)
    if failed:
        terminal.notice(
            "\n  ".join([f'{failed:,} of {results.written:,} rows failed, and their lines have "error":', *first])
        )
    scores = score(results.lines(), flags.metric) if flags.metric else {}
    if scores:
        terminal.line("metric", json.dumps({name: round(value, 6) for name, value in scores.items()}))
    elif flags.metric:
        terminal.notice("--metric has no effect: no row has an answer of its own.")
    if failed == results.written:
        results.discard()  # Or the same command would find nothing left to do.
        raise SwiftError("No row got an answer, so no results are kept.")
    terminal.line("results", str(results.path))
    return {"result_path": str(results.path), "rows": results.written, "failed": failed, **scores}
