"""What a training command finds out before it starts anything, and `--dry_run`, which ends there."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from swift.config.train import TrainArguments
from swift.llm.checkpoint.run_folder import check_writable, output_folder
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.inputs import check_files
from swift.llm.model.loading.source import find_model
from swift.llm.tasks.base import Task
from swift.llm.train.job import Placement
from swift.llm.train.planning.compatibility import check_task
from swift.llm.train.planning.deepspeed_config import adopt_settings
from swift.llm.train.planning.fsdp_config import check_fsdp
from swift.llm.train.planning.origin import Origin, find_origin
from swift.llm.train.planning.plan import plan_job
from swift.llm.train.tracking import trackers
from swift.pipelines.launch import Ranks, planned_ranks
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.display import TrainDisplay, size
from swift.pipelines.train.prediction import with_best_score
from swift.pipelines.train.roles import Role
from swift.system.resources import total_memory


def placement_of(ranks: Ranks) -> Placement:
    return Placement(ranks.count, ranks.on_gpu, ranks.gpus_of_each, ranks.on_one_machine)


def check_inputs(
    args: TrainArguments, task: Task[Any], roles: Sequence[Role], terminal: Terminal, ranks: Callable[[], Ranks]
) -> Origin:
    """The cheap checks come first, so that a mistake is answered at once."""
    for text in args.idle_flags():
        terminal.notice(text)
    _ = args.media_limits  # Reading them refuses bad values early.
    check_task(args, task)
    trackers.check_installed(args.report_to)
    adopt_settings(args, ranks=1)
    if args.fsdp:
        check_fsdp(args.fsdp, args)
    check_files(args.settings(DataSettings), task)
    for role in roles:
        role.check()
    args = with_best_score(args)
    origin = find_origin(args, task, partial(find_model, with_weights=not args.dry_run), lambda: placement_of(ranks()))
    if origin.start.weights and args.tuner_type != "full":
        from swift.llm.model.adapters.tuning import check_adapter  # It is slow to import.

        with terminal.divert(Path(os.devnull)):
            check_adapter(origin.source, origin.start.weights)
    return origin


def dry_run(args: TrainArguments, task: Task[Any], roles: Sequence[Role]) -> dict[str, Any]:
    with Terminal() as terminal, tempfile.TemporaryDirectory() as scratch:
        ranks = cache(partial(planned_ranks, args))
        origin = check_inputs(args, task, roles, terminal, ranks)
        check_writable(output := output_folder(args.output_dir, args.model))
        placement = placement_of(ranks())
        with terminal.divert(Path(os.devnull)):
            from swift.llm.train.memory.estimate import estimate  # It is slow to import.

            job, preprocessor = plan_job(origin.args, task, origin.source, origin.start, placement, Path(scratch))
            need, room = estimate(job.on_completions()), _memory_per_rank(job.placement)
        display = TrainDisplay(terminal, job)
        display.plan(preprocessor.tokenizer, output, lists_dropped=False)
        display.line("parameters", need.parameters)
        parts = f"weights {size(need.weights)}, training state {size(need.training_state)}"
        parts += f", the longest row {size(need.activations)}"
        parts += f", the reference model {size(need.reference)}" if need.reference else ""
        here = f"; this machine has {size(room)} per rank" if room else ""
        display.line("memory", f"about {size(need.total)} per rank ({parts}){here}")
        if room and need.total > room:
            terminal.notice(
                "The job is unlikely to fit. Try more ranks with --deepspeed zero3, LoRA, or --quant_bits 4."
            )
        display.line("dry run", "no weights were loaded, and nothing was trained")
        steps, rows = job.schedule.steps, len(job.data.train)
        return {"steps": steps, "rows": rows, "ranks": placement.ranks, "bytes_a_rank": need.total}


def _memory_per_rank(placement: Placement) -> float | None:
    import torch

    if not placement.on_gpu:
        return total_memory() / placement.ranks if placement.on_one_machine else None
    gpus = range(placement.gpus_per_rank) if torch.cuda.is_available() else ()
    return sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) or None
