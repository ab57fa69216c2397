"""Decides whether compiling the layers saves time, and sets up the compiler."""

import logging
import os

import torch

from swift.llm.data.batching.step_plan import RowFlops
from swift.llm.train.job import Job
from swift.system.files import cache_folder

logger = logging.getLogger(__name__)

# Compiling takes about two minutes, and saves over a third of a run that reaches about this share of a GPU's peak.
_SECONDS_TO_REPAY = 360
_SHARE_OF_PEAK = 0.2
_UNKNOWN_PEAK = 200e12


def should_compile(job: Job, flops: RowFlops, peak: float | None) -> bool:
    wanted, place = job.speed.torch_compile, job.placement
    if job.engine.zero_stage == 3:
        if wanted:
            logger.warning("--torch_compile has no effect under ZeRO-3, which gathers weights inside the layers.")
        return False
    if place.ranks_per_row > 1:  # A layer that fails to compile is run again, which would repeat its collectives.
        if wanted:
            logger.warning("--torch_compile has no effect with --sequence_parallel_size.")
        return False
    if wanted is not None or not place.on_gpu or place.gpus_per_rank > 1 or job.loading.bits:
        return bool(wanted)
    steps_of_the_rows = job.order.steps_per_epoch if job.stream else job.schedule.steps_per_epoch
    rows, epochs = job.data.train, (job.schedule.steps - job.first_step) / steps_of_the_rows
    per_rank = epochs * float(flops.of(rows.tokens, rows.trained).sum()) / place.ranks
    return per_rank / (_SHARE_OF_PEAK * (peak or _UNKNOWN_PEAK)) > _SECONDS_TO_REPAY


def set_up_compiler() -> None:
    # torch's own choice is a temporary folder, and it writes that into the environment once it is imported.
    if os.path.basename(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).startswith("torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled"))
    from torch._inductor import config as inductor

    settings = [
        # A layer is compiled anew by its kind, and by whether it is training, checkpointed, and the first.
        (torch._dynamo.config, "recompile_limit", 32),
        (torch._dynamo.config, "optimize_ddp", False),  # It would split graphs that are small already.
        (torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True),  # Checkpointed layers need this.
        (inductor.triton, "mix_order_reduction_non_strict_mode", True),  # This avoids a recompile at 4,096 tokens.
    ]
    for config, name, value in settings:
        if hasattr(config, name):  # Older releases lack some.
            setattr(config, name, value)
