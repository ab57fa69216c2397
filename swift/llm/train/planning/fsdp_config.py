"""Checks what `--fsdp` names. Settings that would change how the weights are sharded are refused."""

import json
import logging
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.train import TrainArguments

logger = logging.getLogger(__name__)

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16", "no": "float32"}
_FLAGS = {
    "activation_checkpointing": "gradient_checkpointing",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "mixed_precision": "torch_dtype",
}


def check_fsdp(name: str, args: TrainArguments) -> None:
    if name.lower() == "fsdp2":
        return
    try:
        config = json.loads(name if name.lstrip().startswith("{") else Path(name).expanduser().read_bytes())
        options, settings = str(config.get("fsdp", "")), dict(config.get("fsdp_config", config))
    except (OSError, ValueError, TypeError, AttributeError):
        raise UsageError(f"--fsdp {name} is neither fsdp2 nor a readable JSON file.") from None
    asked = [options, *(f"{key} {value}" for key, value in settings.items() if value)]
    for word in ("offload", "hybrid", "no_shard"):
        if any(word in text.lower() for text in asked):
            raise UsageError(f"--fsdp {name}: {word} is not supported. Remove it, or use --deepspeed.")
    _refuse_contradictions(args, config | settings)
    logger.warning("The settings in %s are not needed: FSDP2 shards a layer at a time, and flags do the rest.", name)


def _refuse_contradictions(args: TrainArguments, settings: dict[str, Any]) -> None:
    for key, theirs in settings.items():
        if (name := _FLAGS.get(key.removeprefix("fsdp_"))) is None or theirs in (None, "auto"):
            continue
        if name == "gradient_checkpointing" and theirs is True:
            continue  # Other trainers use the file's setting in place of the flag, and so want the flag to be false.
        value = _PRECISIONS.get(str(theirs), theirs)
        implied = {name: value}
        if name == "torch_dtype" and not args.torch_dtype:
            implied = {"bf16": value == "bfloat16", "fp16": value == "float16"}
        elif name == "torch_dtype" and name not in args.given:  # Then --bf16 or --fp16 has set it.
            implied = dict.fromkeys(args.changed("bf16", "fp16"), value == args.torch_dtype)
        for flag, expected in implied.items():
            if flag in args.given and getattr(args, flag) != expected:
                raise UsageError(
                    f"--fsdp {args.fsdp} sets {key} to {json.dumps(theirs)}, but --{flag} is "
                    f"{json.dumps(getattr(args, flag))}. Remove it from the file, or make the two agree."
                )
