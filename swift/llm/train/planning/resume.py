"""Finds where the flags say that a run starts, and what keeps it from continuing an earlier one exactly."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.config.tuning import ADAPTER_FLAGS
from swift.llm.checkpoint import latest
from swift.llm.checkpoint.format import (
    MANIFEST,
    Checkpoint,
    Start,
    has_optimizer,
    is_foreign,
    read_checkpoint,
    read_foreign,
)
from swift.llm.model.loading.source import missing_file
from swift.llm.train.job import Job

logger = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
_SET_BY_THE_ADAPTER = {
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    **{name: name for name in ("use_dora", "use_rslora", "modules_to_save")},
    "init_weights": "init_lora_weights",
}
BASE_MODEL_FLAGS = ("new_special_tokens", "rope_scaling", "max_model_len")
_CHOOSE_WHAT_TRAINS = ("freeze_llm", "freeze_vit", "freeze_aligner")


def resumes_latest(args: TrainArguments) -> bool:
    given = args.resume_from_checkpoint or ""
    return given.lower() in ("latest", "true") and not Path(given).exists()


def find_start(args: TrainArguments) -> Start:
    """Reads the checkpoint or the adapter that the flags name by its path."""
    given = args.resume_from_checkpoint or next(iter(args.adapters), None)
    return start_from(locate(given), args) if given else Start()


def start_from(folder: Path, args: TrainArguments) -> Start:
    weights_only = args.resume_only_model or not args.resume_from_checkpoint
    checkpoint = read_foreign(folder) if is_foreign(folder) else read_checkpoint(folder, weights_only)
    _check_weights(folder, args)
    if not args.resume_from_checkpoint or (args.resume_only_model and args.ignore_data_skip):
        return Start(folder)
    if checkpoint is None:
        if not args.resume_only_model:
            raise UsageError(
                f"{folder} has no trainer_state.json, so its step is unknown. To start from its weights, "
                "add --resume_only_model true."
            )
        return Start(folder)
    if args.ignore_data_skip:
        state = replace(checkpoint.state, data_restart=checkpoint.state.global_step, stream=None)
        checkpoint = replace(checkpoint, state=state)
    return Start(folder, checkpoint, not args.resume_only_model and _can_keep_optimizer(checkpoint, args))


def locate(given: str) -> Path:
    folder = Path(given).expanduser().resolve()
    is_checkpoint = (folder / MANIFEST).exists() or (folder / "trainer_state.json").exists()
    if not is_checkpoint and (inside := latest.find_in(folder)):
        return inside
    if not is_checkpoint and not is_foreign(folder) and (folder / "logging.jsonl").exists():
        raise UsageError(f"The run in {folder} saved no checkpoint. Leave out --resume_from_checkpoint.")
    return folder


def _check_weights(folder: Path, args: TrainArguments) -> None:
    is_adapter = (folder / _ADAPTER_CONFIG).is_file()
    if is_adapter == (args.tuner_type == "full"):
        then = "lora" if is_adapter else "full"
        raise UsageError(f"{folder} was trained with --tuner_type {then}, and cannot go on with {args.tuner_type}.")
    if not is_adapter and (missing := missing_file(folder)):
        raise UsageError(f"{folder} is not a whole model: {missing} is missing.")


def _can_keep_optimizer(checkpoint: Checkpoint, args: TrainArguments) -> bool:
    if not has_optimizer(checkpoint.folder):
        return False
    for name in ("tuner_type", "optim", "optimizer"):
        now = getattr(args, name) or "unset"
        then = checkpoint.args.get(name, now) or "unset"
        if then.removesuffix("_fused") != now.removesuffix("_fused"):
            raise UsageError(
                f"{checkpoint.folder} was trained with --{name} {then}, and cannot go on with {now}. "
                "To take only its weights, add --resume_only_model true."
            )
    return True


def inherit_base(args: TrainArguments, start: Start) -> TrainArguments:
    """Weights fit only the template, the vocabulary and the positions that they were trained with."""
    try:
        recorded = json.loads((start.weights / "args.json").read_bytes()) if start.weights else {}
    except (OSError, ValueError):
        return args
    if start.weights and recorded.get("chat_template") and (own := start.weights / "chat_template.jinja").is_file():
        args = args.filled_in(chat_template=args.chat_template or str(own))
    if (bits := recorded.get("quant_bits") or (recorded.get("quant_method") and 4)) and not args.bits:
        logger.warning("%s was trained on %s-bit weights, and goes on without --quant_bits.", start.weights, bits)
    inherited = {name: recorded[name] for name in BASE_MODEL_FLAGS if recorded.get(name) and not args.changed(name)}
    return args.filled_in(**inherited)


def keep_settings(args: TrainArguments, start: Start) -> TrainArguments:
    """An adapter keeps its shape, and an optimizer the parts that it trains."""
    kept: dict[str, Any] = {}
    if start.resume and args.share_prefixes is None:  # Dropout's masks depend on it.
        args = args.filled_in(share_prefixes=_recorded_args(start.resume).get("share_prefixes"))
    if start.with_optimizer and start.resume:
        kept |= {name: start.resume.args[name] for name in _CHOOSE_WHAT_TRAINS if name in start.resume.args}
    if start.weights and args.tuner_type != "full":
        config = json.loads((start.weights / _ADAPTER_CONFIG).read_bytes())
        kept |= {name: config[key] for name, key in _SET_BY_THE_ADAPTER.items() if key in config}
        recorded = start.resume.args if start.resume else {}
        kept["target_modules"] = recorded.get("target_modules") or config.get("target_modules") or args.target_modules
        if isinstance(pattern := config.get("target_modules"), str) and pattern != "all-linear":
            kept |= {"target_regex": pattern, "target_modules": args.target_modules}
        elif args.target_regex:  # For fused experts, the config lists what a regular expression matched.
            kept["target_regex"] = recorded.get("target_regex")
        if "lora_dropout" not in args.given:
            # Preference training has no dropout unless it is asked for, even on an adapter that SFT trained with it.
            of_adapter = config.get("lora_dropout", 0) if args.lora_dropout else 0
            args = args.filled_in(lora_dropout=recorded.get("lora_dropout", of_adapter))
    settled = args.filled_in(**kept)
    for name in kept:
        if name in args.given and getattr(settled, name) != getattr(args, name):
            logger.warning("--%s stays %s, as in %s.", name, kept[name], start.weights)
    return settled


def _recorded_args(checkpoint: Checkpoint) -> dict[str, Any]:
    """A release that did not record `share_prefixes` shared none."""
    is_ours = bool(checkpoint.state.data_fingerprint)
    return {"share_prefixes": False} | checkpoint.args if is_ours else checkpoint.args


def warn_of_changes(args: TrainArguments, checkpoint: Checkpoint, job: Job) -> None:
    now, then, state = json.loads(json.dumps(job.recorded_args)), _recorded_args(checkpoint), job.initial_state()
    depends_on_layout = now["torch_dtype"] != "float32" or (now["lora_dropout"] and now["tuner_type"] != "full")
    depends_on_layout = depends_on_layout or _has_own_dropout(job)
    same_ranks = checkpoint.state.ranks in (0, state.ranks)
    from_the_checkpoint = {"adapters", *ADAPTER_FLAGS} - {"lora_dropout"}
    names = [name for name in args.affecting("order", "weights") if name not in from_the_checkpoint]
    names += args.affecting("rounding") if depends_on_layout and same_ranks else []
    changes = [f"--{name} was {then[name]}" for name in names if then.get(name, now[name]) != now[name]]
    if depends_on_layout and not same_ranks:
        changes.append(f"it had {checkpoint.state.ranks} ranks, on which dropout and 16-bit rounding depend")
    if checkpoint.state.max_steps not in (0, state.max_steps):
        changes.append(f"the run had {checkpoint.state.max_steps} steps")
    if not checkpoint.state.data_fingerprint:
        changes.append("another program wrote it, which ordered the rows differently")
    elif state.data_fingerprint != checkpoint.state.data_fingerprint:
        changes.append("the training data was different")
    if changes:
        logger.warning("This will not continue the earlier run exactly: %s.", "; ".join(changes))


def _has_own_dropout(job: Job) -> bool:
    """Most encoders train with dropout."""
    is_encoder = job.source.pooling and job.source.pooling.is_encoder
    return bool(is_encoder) and any(rate for name, rate in vars(job.source.config()).items() if "dropout" in name)
