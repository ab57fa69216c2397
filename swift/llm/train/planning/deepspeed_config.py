"""Turns a preset's name or a user's JSON file into a DeepSpeed config that agrees with the flags."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import eq
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments

logger = logging.getLogger(__name__)

_TO_CPU = {"device": "cpu", "pin_memory": "auto"}
_BUCKETS = {"reduce_bucket_size": "auto"}
_STAGE3 = {"stage": 3, **_BUCKETS, "stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
PRESETS: dict[str, dict[str, Any]] = {
    "zero0": {"stage": 0},
    "zero1": {"stage": 1, **_BUCKETS},
    "zero2": {"stage": 2, **_BUCKETS},
    "zero3": _STAGE3,
    "zero2_offload": {"stage": 2, **_BUCKETS, "offload_optimizer": _TO_CPU},
    "zero3_offload": {**_STAGE3, "offload_optimizer": _TO_CPU, "offload_param": _TO_CPU},
}

_FLAGS = {
    "gradient_clipping": "max_grad_norm",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
_SCHEDULERS = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

# Under these, DeepSpeed would shard or step the optimizer in a way that the loop and checkpoints do not know.
_UNSUPPORTED: dict[str, Callable[[Any], bool]] = {
    "zero_optimization.offload_optimizer.device": lambda value: value == "nvme",
    "zero_optimization.offload_optimizer.ratio": lambda value: value != 1,
    "zero_optimization.offload_param.device": lambda value: value == "nvme",
    "zero_optimization.mics_shard_size": lambda value: value not in (-1, 0),
    "zero_optimization.compute_grad_norm": lambda value: value is False,
    "zero_optimization.zenflow": bool,
    "tensor_parallel.autotp_size": lambda value: value not in (0, 1),
    "torch_autocast.enabled": lambda value: value is True,
    "amp.enabled": lambda value: value is True,
    "optimizer.type": lambda value: str(value).lower() not in ("adam", "adamw", "fusedadam"),
}


def read_deepspeed_config(name: str) -> dict[str, Any]:
    if name in PRESETS:
        return {"zero_optimization": PRESETS[name]}
    try:
        config = json.loads(name if name.lstrip().startswith("{") else Path(name).expanduser().read_bytes())
    except OSError:
        raise UsageError(f"--deepspeed {name} is neither a readable file nor one of {', '.join(PRESETS)}.") from None
    except ValueError as error:
        raise UsageError(f"--deepspeed {name} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or _get(config, "zero_optimization.stage") not in (None, 0, 1, 2, 3):
        raise UsageError(f"--deepspeed {name} must hold a JSON object whose zero_optimization.stage is 0, 1, 2 or 3.")
    if "bfloat16" in config:  # DeepSpeed accepts this older name too.
        config.setdefault("bf16", config.pop("bfloat16"))
    for path, is_unsupported in _UNSUPPORTED.items():
        if (value := _get(config, path)) is not None and is_unsupported(value):
            raise UsageError(f"--deepspeed {name}: {path} = {json.dumps(value)} is not supported. Remove it.")
    if stage_of(config) == 1 and _get(config, "data_types.grad_accum_dtype") == "fp32":
        raise UsageError(f"--deepspeed {name}: grad_accum_dtype fp32 is not supported at stage 1. Use stage 2.")
    return config


def stage_of(config: dict[str, Any]) -> int:
    return int(_get(config, "zero_optimization.stage") or 0)


def adopt_settings(args: TrainArguments, ranks: int) -> TrainArguments:
    """A value in the file stands for a flag that was not given, and must agree with one that was."""
    if not args.deepspeed:
        return args
    _refuse_contradictions(args, config := read_deepspeed_config(args.deepspeed))
    settings = {name: _get(config, path) for path, name in _FLAGS.items()}
    if isinstance(betas := _get(config, "optimizer.params.betas"), list):
        settings |= dict(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    enabled = {"bfloat16": _get(config, "bf16.enabled"), "float16": _get(config, "fp16.enabled")}
    if True in enabled.values():
        settings["torch_dtype"] = next(dtype for dtype, on in enabled.items() if on is True)
    elif enabled["bfloat16"] is False:
        settings["torch_dtype"] = "float32"
    kept = {*args.given, *args.changed(*settings)}
    adopted = {name: value for name, value in settings.items() if value not in (None, "auto") and name not in kept}
    args = args.filled_in(**adopted)
    if isinstance(rows := _get(config, "train_batch_size"), int) and not args.gradient_accumulation_steps:
        return args.filled_in(gradient_accumulation_steps=max(1, rows // (args.per_device_train_batch_size * ranks)))
    return args


def _refuse_contradictions(args: TrainArguments, config: dict[str, Any]) -> None:
    for name, path, agrees in _comparisons(args):
        theirs = _get(config, path)
        if name in args.given and theirs not in (None, "auto") and not agrees(theirs):
            raise _contradiction(args, name, path, theirs)


def _comparisons(args: TrainArguments) -> Iterator[tuple[str, str, Callable[[Any], bool]]]:
    """Yields each flag, the file's setting for it, and a test of whether a value of that setting agrees."""
    in_the_scheduler = {"scheduler.params.warmup_max_lr": "learning_rate"}
    in_the_scheduler |= {"scheduler.params.warmup_num_steps": "warmup_steps"}
    in_the_scheduler |= {"scheduler.params.total_num_steps": "max_steps"} if args.max_steps > 0 else {}
    for path, name in (_FLAGS | in_the_scheduler).items():
        yield name, path, partial(eq, getattr(args, name))
    for index, name in enumerate(("adam_beta1", "adam_beta2")):
        yield name, f"optimizer.params.betas.{index}", partial(eq, getattr(args, name))
    for name, dtype in ("bf16", "bfloat16"), ("fp16", "float16"):
        agrees = partial(eq, args.torch_dtype == dtype)
        for source in ("torch_dtype", name, *args.changed("bf16", "fp16")):  # --bf16 and --fp16 set the dtype.
            yield source, f"{name}.enabled", agrees
    yield "optim", "optimizer.type", lambda _: args.optim != "sgd"
    yield "lr_scheduler_type", "scheduler.type", lambda kind: _SCHEDULERS.get(str(kind)) == args.lr_scheduler_type


def _contradiction(args: TrainArguments, name: str, path: str, theirs: Any) -> UsageError:
    return UsageError(
        f"--deepspeed {args.deepspeed} sets {path} to {json.dumps(theirs)}, but --{name} is "
        f'{json.dumps(getattr(args, name))}. Write "auto" in the file, or make the two agree.'
    )


def check_schedule(args: TrainArguments, steps: int) -> None:
    """These flags can be compared with the file's scheduler only once the number of steps is known."""
    config = read_deepspeed_config(args.deepspeed) if args.deepspeed else {}
    counts = {"num_train_epochs": ("total_num_steps", steps)} if args.max_steps < 0 else {}
    if not args.warmup_steps:
        counts["warmup_ratio"] = "warmup_num_steps", math.ceil(args.warmup_ratio * steps)
    for name, (key, ours) in counts.items():
        if name in args.given and (theirs := _get(config, f"scheduler.params.{key}")) not in (None, "auto", ours):
            raise _contradiction(args, name, f"scheduler.params.{key}", theirs)


def resolve_config(args: TrainArguments, model_config: Any, on_gpu: bool, rows_per_step: int) -> dict[str, Any] | None:
    """Fills in "auto". What a flag decides, the file may repeat but not contradict."""
    if not args.deepspeed:
        return None
    config, dtype = read_deepspeed_config(args.deepspeed), args.torch_dtype
    decided = {path: (getattr(args, name), f"--{name}") for path, name in _FLAGS.items()} | {
        "bf16.enabled": (dtype == "bfloat16", "--torch_dtype"),
        "fp16.enabled": (dtype == "float16", "--torch_dtype"),
        "train_batch_size": (rows_per_step, "--per_device_train_batch_size x --gradient_accumulation_steps x ranks"),
        "optimizer.params.betas": ([args.adam_beta1, args.adam_beta2], "--adam_beta1 and --adam_beta2"),
    }
    for path, (ours, flags) in decided.items():
        if (theirs := _get(config, path)) not in (None, "auto", ours):
            raise UsageError(
                f"--deepspeed {args.deepspeed} sets {path} to {json.dumps(theirs)}, but by {flags} it is "
                f'{json.dumps(ours)}. Write "auto" in the file, or make the two agree.'
            )
    if stage_of(config) == 0:
        # DeepSpeed's own stage 0 applies float32 gradients that are not finite, and reports no norm.
        logger.warning("ZeRO stage 0 shards nothing, so it runs as DDP, and DeepSpeed's other settings do not apply.")
        return None
    hidden_size = getattr(model_config.get_text_config(), "hidden_size", 4096)
    if "scheduler" in config:
        logger.warning("The scheduler in %s is not used: --lr_scheduler_type and its flags decide.", args.deepspeed)
    automatic = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
        "pin_memory": on_gpu,
    }
    resolved = _fill({key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}, automatic)
    return resolved | {
        "bf16": resolved.get("bf16", {}) | {"enabled": dtype == "bfloat16", "check_grad_overflow": True},
        "fp16": {"hysteresis": 1} | resolved.get("fp16", {}) | {"enabled": dtype == "float16"},
        "gradient_clipping": args.max_grad_norm,
        # The loop marks the end of each step itself, since the number of micro-batches varies.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        # torch's fused AdamW works for offloading too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }


def _fill(section: dict[str, Any], automatic: dict[str, Any]) -> dict[str, Any]:
    """An "auto" that we have no value for is left out, so that DeepSpeed's default holds."""
    return {
        key: _fill(value, automatic) if isinstance(value, dict) else automatic[key] if value == "auto" else value
        for key, value in section.items()
        if value != "auto" or key in automatic
    }


def _get(config: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(config, list):
            config = {str(index): item for index, item in enumerate(config)}
        config = config.get(key) if isinstance(config, dict) else None
    return config
