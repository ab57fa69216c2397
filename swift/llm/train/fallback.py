"""Gives up an optimisation on all ranks together, once it has raised on any of them."""

import logging
from dataclasses import replace

import torch

from swift.config.errors import UsageError, first_line
from swift.llm.model.objective import Objective
from swift.llm.parallel.context import ParallelContext
from swift.llm.parallel.settings import OptimizerSettings

logger = logging.getLogger(__name__)


def leave_failed_paths(objective: Objective, parallel: ParallelContext, must_compile: bool) -> bool:
    """All ranks call this between steps. Returns whether anything had failed."""
    causes, path = objective.failures.causes, objective.path
    if parallel.all_agree(not causes):
        return False
    if cause := parallel.first_failure(causes.get("kernel")):
        logger.warning("The variable-length attention kernel is no longer used, which is slower: %s.", cause)
        path = replace(path, kernel="sdpa")
    if cause := parallel.first_failure(causes.get("head")):
        logger.warning("The head is no longer fused with the loss, which takes more memory: %s.", cause)
        path = replace(path, head="trained")
    if cause := parallel.first_failure(causes.get("compile")):
        if must_compile:
            raise UsageError(f"Compiling failed: {cause}\nSet --torch_compile false.")
        logger.warning("The layers are not compiled, which is slower: %s.", cause)
        path = replace(path, compiled=False)
    objective.take(path)
    causes.clear()
    return True


def with_working_optimizer(settings: OptimizerSettings, parallel: ParallelContext) -> OptimizerSettings:
    """Tries fused AdamW on one number, since torch would find out only in the first step."""
    is_fused = settings.optim == "adamw_torch_fused"
    if not is_fused or not (cause := parallel.first_failure(_failure_of_fused_adamw(parallel.device))):
        return settings
    if settings.optim_was_given:
        raise UsageError(f"--optim adamw_torch_fused does not run here: {cause}. Use --optim adamw_torch.")
    logger.warning("AdamW is not fused, which is slower: %s.", cause)
    return replace(settings, optim="adamw_torch")


def _failure_of_fused_adamw(device: torch.device) -> str | None:
    weight = torch.ones(1, device=device)
    weight.grad = torch.ones_like(weight)
    try:
        torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True).step()
        return None if abs(weight.item() - 0.5) < 1e-4 else "its update is wrong"
    except Exception as error:
        return first_line(error).rstrip(".")
