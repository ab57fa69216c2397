"""The commands as Python functions."""

import sys
from collections.abc import Sequence
from typing import Any

from swift.cli.parser import parse
from swift.config.train import TrainArguments

__all__ = ["SftArguments", "TrainArguments", "sft_main"]

SftArguments = TrainArguments


def sft_main(args: TrainArguments | Sequence[str] | None = None) -> dict[str, Any]:
    """Runs `swift sft`, and returns the last line of `logging.jsonl` with the `log_history` added."""
    if not isinstance(args, TrainArguments):
        about = "Fine-tune a language model on chats, in one process or on Ray actors."
        args = parse(TrainArguments, sys.argv[1:] if args is None else args, command="sft", about=about)
    from swift.pipelines.sft import sft

    return sft(args)
