"""`swift infer`: answers a file of rows with one model or several, or chats in the terminal."""

import json
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.infer import InferArguments
from swift.config.rlhf.grpo import RewardFlags
from swift.llm.data.store.prepare import HELD_OUT
from swift.llm.infer.batch.questions import Questions, QuestionSettings
from swift.llm.infer.prompts import Prompter
from swift.llm.infer.supervision.pool import EnginePool
from swift.pipelines.infer.candidates import Candidate, find_candidates, shared_plan
from swift.pipelines.infer.chat import chat
from swift.pipelines.infer.comparison import show_comparison
from swift.pipelines.infer.constraints import check_constraints
from swift.pipelines.infer.engine_plan import EnginePlan, after_merging
from swift.pipelines.infer.engines import AnyPrompter, Prompters, joining, with_engines
from swift.pipelines.infer.jobs import InferJob, reader_for
from swift.pipelines.infer.pooled import answer_typed
from swift.pipelines.infer.pooled_scores import check_metrics
from swift.pipelines.launch_role import LaunchRole
from swift.pipelines.recorded_flags import recorded_args, source_for
from swift.pipelines.scoring import Scoring
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json

_METRICS_TO_COMPARE = ("rouge", "exact_match")


def infer(args: InferArguments) -> dict[str, Any]:
    with Terminal() as terminal:
        check_constraints(args)
        candidates = find_candidates(args, terminal)
        plan = candidates[args.compare_base].plan  # The base comes first, and knows nothing of the training.
        check_metrics(args.metrics if plan.pooling else ())
        scoring = _scoring(plan, () if plan.pooling else args.metrics or _METRICS_TO_COMPARE * args.compares)
        if args.dry_run:
            for group in _by_engine(candidates):
                shared_plan(group).show(terminal)
            terminal.line("dry run", "no weights were loaded, and no rows were read")
            return {}
        with joining(plan) as part, ExitStack() as stack:
            if not part.drives:
                return {}
            if not (flags := _with_data(plan, terminal)).val_dataset:
                merged = after_merging(plan, terminal)
                with_engines(merged, part, terminal, partial(_interact, flags, terminal))
                return {}
            if args.compares and flags is not plan.flags:
                terminal.line("rows", f"all models answer those of {', '.join(flags.val_dataset)}")
            questions, jobs = Questions(flags.settings(QuestionSettings), reader_for(plan.pooling)), list[InferJob]()
            for candidate in candidates:
                jobs.append(job := InferJob(candidate, questions, terminal))
                stack.enter_context(closing(job.results))
                job.resume()
            stack.enter_context(scoring)
            _answer([job for job in jobs if not job.is_answered], part, terminal)
            return _compare(jobs, scoring, terminal) if args.compares else _conclude(jobs[0], scoring, terminal)


async def _interact(flags: InferArguments, terminal: Terminal, pool: EnginePool, prompters: Prompters) -> None:
    if isinstance(prompter := _last(prompters), Prompter):
        await chat(pool, prompter, flags, terminal)
    else:
        await answer_typed(pool, prompter, terminal)


def _answer(jobs: Sequence[InferJob], part: LaunchRole, terminal: Terminal) -> None:
    by_name, groups = {job.name: job for job in jobs}, _by_engine([job.candidate for job in jobs])
    if part.head and len(groups) > 1:
        raise UsageError(
            f"{groups[0][0].name} and {groups[1][0].name} need an engine each, and the nodes of NNODES start only one. "
            "Answer with each alone first, or use a Ray cluster with --use_ray true."
        )
    for group in groups:

        async def work(pool: EnginePool, prompters: Prompters, group: list[Candidate] = group) -> None:
            for candidate in group:
                if candidate.name:
                    terminal.line("answering", candidate.name)
                key = candidate.name if candidate.plan.adapters else None
                await by_name[candidate.name].batch.run(pool, prompters[key] if group[1:] else _last(prompters))

        with_engines(after_merging(shared_plan(group), terminal), part, terminal, work)


def _conclude(job: InferJob, scoring: Scoring, terminal: Terminal) -> dict[str, Any]:
    job.finish()
    scores = job.score(scoring).means if scoring.keys or job.candidate.plan.pooling else {}
    if scores:
        terminal.line("metric", json.dumps({key: round(value, 6) for key, value in scores.items()}, ensure_ascii=False))
    terminal.line("results", str(job.results.path))
    return job.summary(scores)


def _compare(jobs: Sequence[InferJob], scoring: Scoring, terminal: Terminal) -> dict[str, Any]:
    for job in jobs:
        job.finish()
    sheets = {job: job.score(scoring) for job in jobs}
    show_comparison(sheets, terminal)
    return {"results": {job.name: job.summary(sheet.means) for job, sheet in sheets.items()}}


def _by_engine(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    groups: dict[Hashable, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.engine if len(candidates) > 1 else None, []).append(candidate)
    return list(groups.values())


def _last(prompters: Prompters) -> AnyPrompter:
    """Returns the adapter's prompter if there is one, and otherwise the model's."""
    return [*prompters.values()][-1]


def _scoring(plan: EnginePlan[InferArguments], names: Sequence[str]) -> Scoring:
    """Built-in rewards take their settings from the GRPO run that trained the checkpoint."""
    flags, adapter = plan.flags, next(iter(plan.adapters), None)
    recorded = {"max_completion_length": flags.max_new_tokens} | recorded_args(flags, adapter)
    settings = ["max_completion_length", *(field.name for field in fields(RewardFlags))]
    if flags.load_data_args and not flags.val_dataset and not flags.columns:
        settings.append("columns")
    return Scoring(
        names,
        flags.external_plugins,
        "--metric",
        flags=vars(flags) | {name: recorded[name] for name in settings if recorded.get(name) is not None},
        source=source_for(flags, adapter, with_weights=False) if names else None,
        logs=Path(flags.output_dir, "logs").expanduser() if flags.output_dir else None,
    )


def _with_data(plan: EnginePlan[InferArguments], terminal: Terminal) -> InferArguments:
    flags = plan.flags
    if flags.val_dataset or not flags.load_data_args:
        return flags
    if plan.checkpoint is None or not (plan.checkpoint / "args.json").is_file():
        raise UsageError("--load_data_args needs a checkpoint with an args.json.")
    recorded, held_out = read_json(plan.checkpoint / "args.json"), plan.checkpoint.parent / HELD_OUT
    specs = [*(recorded.get("val_dataset") or ()), *(recorded.get("cached_val_dataset") or ())]
    if not specs and not held_out.is_file():
        raise UsageError(f"The run of {plan.checkpoint} had no validation rows. Give --val_dataset.")
    if recorded.get("val_dataset") and recorded.get("external_plugins") and not flags.external_plugins:
        terminal.notice("The run had --external_plugins. If one of them preprocesses the rows, give it here too.")
    kept: dict[str, Any] = {name: getattr(flags, name) or recorded.get(name) for name in ("columns", "encoding")}
    return replace(flags, val_dataset=tuple(specs or [str(held_out)]), **kept)
