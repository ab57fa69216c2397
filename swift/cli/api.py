"""The commands as Python functions."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from swift.cli.parser import parse
from swift.config.flags import Flags
from swift.config.train import PretrainArguments, PreviewArguments, TrainArguments

__all__ = ["PretrainArguments", "SftArguments", "TrainArguments", "pretrain_main", "pt_main", "sft_main"]

F = TypeVar("F", bound=Flags)

SftArguments = TrainArguments


def sft_main(args: TrainArguments | Sequence[str] | None = None) -> dict[str, Any]:
    """Runs `swift sft`, and returns the last line of `logging.jsonl` with the `log_history` added."""
    args = _flags(TrainArguments, args, "sft", "Fine-tune a language model on chats, in one process or on Ray actors.")
    from swift.pipelines.sft import sft

    return sft(args)


def pt_main(args: PretrainArguments | Sequence[str] | None = None) -> dict[str, Any]:
    return sft_main(_flags(PretrainArguments, args, "pt", "Go on pre-training a language model on raw text."))


pretrain_main = pt_main


def preview_main(argv: Sequence[str]) -> None:
    args = _flags(PreviewArguments, argv, "preview", "Show rows as the model will see them. No weights are loaded.")
    from swift.pipelines.preview import preview

    preview(args)


def _flags(cls: type[F], given: F | Sequence[str] | None, command: str, about: str) -> F:
    if given is None or isinstance(given, Sequence):
        return parse(cls, sys.argv[1:] if given is None else given, command=command, about=about)
    return given
