"""Checks what `--fsdp` names. Settings that would change where the weights lie are refused."""

import json
import logging
from pathlib import Path

from swift.config.errors import UsageError

logger = logging.getLogger(__name__)


def check_fsdp(name: str) -> None:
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
    logger.warning(
        "The settings in %s are not needed: FSDP2 shards a layer at a time, and the flags do the rest.", name
    )
