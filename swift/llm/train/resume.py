"""Whether a checkpoint can be continued, and what keeps it from continuing exactly."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.train import optimizer_state
from swift.llm.train.checkpoint import Checkpoint, TrainerState, read_checkpoint

logger = logging.getLogger(__name__)

_SET_BY_THE_ADAPTER = ("lora_rank", "lora_alpha", "lora_dropout", "target_modules")
_SHAPE_THE_RUN = (
    *("model", "torch_dtype", "seed", "data_seed", "dataset_shuffle", "train_dataloader_shuffle"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_ratio", "warmup_steps"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
)


def find_checkpoint(args: TrainArguments) -> Checkpoint | None:
    if not args.resume_from_checkpoint:
        return None
    checkpoint = read_checkpoint(Path(args.resume_from_checkpoint).expanduser().resolve())
    for name in ("tuner_type", "optim"):
        then, now = checkpoint.args[name], getattr(args, name)
        if then.removesuffix("_fused") != now.removesuffix("_fused"):
            raise UsageError(f"{checkpoint.folder} was trained with --{name} {then}, and cannot go on with {now}.")
    if not (checkpoint.folder / optimizer_state.FOLDER).is_dir():
        logger.warning("%s holds no optimizer state (--save_only_model), so that starts afresh.", checkpoint.folder)
    return checkpoint


def keep_adapter_settings(args: TrainArguments, checkpoint: Checkpoint | None) -> TrainArguments:
    if checkpoint is None or args.tuner_type != "lora":
        return args
    kept = replace(args, **{name: checkpoint.args[name] for name in _SET_BY_THE_ADAPTER})
    for name in args.changed(*_SET_BY_THE_ADAPTER):
        if getattr(kept, name) != getattr(args, name):
            logger.warning("--%s stays %s, as in the checkpoint's adapter.", name, checkpoint.args[name])
    return kept


def warn_of_changes(checkpoint: Checkpoint, state: TrainerState, args: dict[str, Any]) -> None:
    now, then = json.loads(json.dumps(args)), checkpoint.args
    changes = [f"--{name} was {then[name]}" for name in _SHAPE_THE_RUN if then.get(name, now[name]) != now[name]]
    if state.max_steps != checkpoint.state.max_steps:
        changes.append(f"the run had {checkpoint.state.max_steps} steps")
    if state.data_fingerprint != checkpoint.state.data_fingerprint:
        changes.append("the training data was different")
    if changes:
        logger.warning("This will not continue the earlier run exactly: %s.", "; ".join(changes))
