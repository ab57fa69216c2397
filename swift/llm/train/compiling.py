"""Whether compiling the layers pays."""

import logging
import os

import torch

from swift.llm.data.batching.step_plan import Work
from swift.llm.train.planning.deepspeed_config import stage_of
from swift.llm.train.planning.plan import Job
from swift.system.cache_folder import cache_folder

logger = logging.getLogger(__name__)

# Compiling takes about two minutes, and saves over a third of a run that reaches about this share of a GPU's peak.
_SECONDS_TO_REPAY = 360
_SHARE_OF_PEAK = 0.2
_UNKNOWN_PEAK = 200e12


def should_compile(job: Job, work: Work, peak: float | None) -> bool:
    wanted = job.args.torch_compile
    if job.deepspeed and stage_of(job.deepspeed) == 3:
        if wanted:
            logger.warning("--torch_compile has no effect under ZeRO-3, which gathers weights inside the layers.")
        return False
    if wanted is not None or not job.on_gpu or job.spread or job.args.bits:
        return bool(wanted)
    rows, done = job.data.train, job.resume.state.global_step if job.resume else 0
    epochs = (job.schedule.steps - done) / job.schedule.steps_per_epoch
    operations = epochs * float(work.of(rows.tokens, rows.trained).sum())
    return operations / job.ranks / (_SHARE_OF_PEAK * (peak or _UNKNOWN_PEAK)) > _SECONDS_TO_REPAY


def must_compile(job: Job) -> bool:
    """Whether a failure of the compiler ends the job, which it does if the flag asks for it on a sharded engine."""
    return bool(job.args.torch_compile and "torch_compile" in job.args.given and (job.deepspeed or job.args.fsdp))


def set_up_compiler() -> None:
    # torch's own choice is a temporary folder, and it writes that into the environment once it is imported.
    if os.path.basename(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).startswith("torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled"))
    from torch._inductor import config as inductor

    settings = [
        # One for each mix of: training or not, recomputed or not, the first layer or not, and the kind of layer.
        (torch._dynamo.config, "recompile_limit", 32),
        (torch._dynamo.config, "optimize_ddp", False),  # It would cut up layers, which are cut finely enough.
        (torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True),  # Or those layers run eagerly.
        (inductor.triton, "mix_order_reduction_non_strict_mode", True),  # Or batches around 4,096 tokens recompile.
    ]
    for config, name, value in settings:
        if hasattr(config, name):  # Older releases lack some.
            setattr(config, name, value)
