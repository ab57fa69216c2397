"""What `swift sft` finds out before it starts anything, and `--dry_run`, which ends there."""

import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from swift.config.train import TrainArguments
from swift.llm.checkpoint.run_folder import check_writable, output_folder
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.inputs import check_files
from swift.llm.model.loading.source import find_model
from swift.llm.train.planning.deepspeed_config import adopt_settings, read_config
from swift.llm.train.planning.fsdp_config import check_fsdp
from swift.llm.train.planning.origin import Origin, find_origin
from swift.llm.train.planning.plan import Job, plan_job
from swift.llm.train.tracking import trackers
from swift.pipelines.launch import Ranks, planned_ranks
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.display import SftDisplay, size
from swift.system.resources import total_memory


def check_inputs(args: TrainArguments, terminal: Terminal, ranks: Callable[[], Ranks]) -> Origin:
    """The cheap checks come first, so that a mistake is answered at once."""
    for text in args.idle_flags():
        terminal.notice(text)
    _ = args.media_limits  # Reading them refuses bad values early.
    trackers.check_installed(args)
    if args.deepspeed:
        adopt_settings(args, read_config(args.deepspeed), ranks=1)
    if args.fsdp:
        check_fsdp(args.fsdp, args)
    check_files(args.settings(DataSettings))
    origin = find_origin(args, partial(find_model, with_weights=not args.dry_run), ranks)
    if origin.start.weights and args.tuner_type != "full":
        from swift.llm.model.adapters.tuning import check_adapter  # slow to import

        with terminal.divert(Path(os.devnull)):
            check_adapter(origin.source, origin.start.weights)
    return origin


def dry_run(args: TrainArguments) -> dict[str, Any]:
    with Terminal() as terminal, tempfile.TemporaryDirectory() as scratch:
        plan_ranks = cache(partial(planned_ranks, args))
        origin = check_inputs(args, terminal, plan_ranks)
        check_writable(output_folder(args.output_dir, args.model))
        ranks = plan_ranks()
        with terminal.divert(Path(os.devnull)):
            from swift.llm.train.memory.estimate import estimate  # slow to import

            job, files = plan_job(
                origin.args,
                origin.source,
                origin.start,
                ranks=ranks.count,
                on_gpu=ranks.on_gpu,
                scratch=Path(scratch),
                gpus=ranks.gpus_of_each,
            )
            need, room = estimate(job), _room(job, ranks)
        display = SftDisplay(terminal, job)
        display.plan(getattr(files, "tokenizer", files), output_folder(args.output_dir, args.model))
        display.line("parameters", need.parameters)
        parts = f"weights {size(need.weights)}, training state {size(need.training_state)}"
        here = f"; this machine has {size(room)} a rank" if room else ""
        display.line(
            "memory", f"about {size(need.total)} a rank ({parts}, the longest row {size(need.activations)}){here}"
        )
        if room and need.total > room:
            terminal.notice(
                "The job is unlikely to fit. Try more ranks with --deepspeed zero3, LoRA, or --quant_bits 4."
            )
        display.line("dry run", "no weights were loaded, and nothing was trained")
        return {
            "steps": job.schedule.steps,
            "rows": len(job.data.train),
            "ranks": job.ranks,
            "bytes_a_rank": need.total,
        }


def _room(job: Job, ranks: Ranks) -> float | None:
    import torch

    if not job.on_gpu:
        return total_memory() / ranks.count if ranks.on_one_machine else None
    gpus = range(ranks.gpus_of_each if job.spread else 1) if torch.cuda.is_available() else ()
    return sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) or None
