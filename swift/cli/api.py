"""The commands as Python functions."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from swift.cli.parser import parse, read_flags
from swift.config.export.arguments import ExportArguments
from swift.config.flags import Flags
from swift.config.infer import DeployArguments, InferArguments
from swift.config.rlhf.arguments import RLHFArguments, RLHFPreviewArguments
from swift.config.rlhf.rollout import RolloutArguments
from swift.config.train import PretrainArguments, PreviewArguments, TrainArguments

if TYPE_CHECKING:
    from swift.llm.tasks.base import Task

F = TypeVar("F", bound=Flags)
Training = TypeVar("Training", bound=TrainArguments)

SftArguments = TrainArguments


def sft_main(args: TrainArguments | Sequence[str] | None = None) -> dict[str, Any]:
    """Runs `swift sft`, and returns the last line of `logging.jsonl` with the `log_history` added."""
    args = _flags(TrainArguments, args, "sft", "Fine-tune a language model on chats, in one process or on Ray actors.")
    from swift.pipelines.train.driver import run_training

    return run_training(*_with_task(args))


def pt_main(args: PretrainArguments | Sequence[str] | None = None) -> dict[str, Any]:
    return sft_main(_flags(PretrainArguments, args, "pt", "Go on pre-training a language model on raw text."))


pretrain_main = pt_main


def rlhf_main(args: RLHFArguments | Sequence[str] | None = None) -> dict[str, Any]:
    """Runs `swift rlhf`, and returns what `sft_main` does."""
    args = _flags(
        RLHFArguments,
        args,
        "rlhf",
        "Train on rewards (GRPO) or preferences (DPO, KTO, ORPO, SimPO, CPO, or a reward model).",
    )
    from swift.pipelines.rlhf import run_rlhf

    return run_rlhf(args)


def rollout_main(args: RolloutArguments | Sequence[str] | None = None) -> None:
    args = _flags(RolloutArguments, args, "rollout", "Sample for a GRPO job that runs elsewhere, with its weights.")
    from swift.pipelines.grpo.server import rollout

    rollout(args)


def preview_main(argv: Sequence[str]) -> None:
    about = "Show rows as the model will see them. No weights are loaded."
    is_rlhf = "rlhf_type" in read_flags(RLHFPreviewArguments, argv, command="preview", about=about)
    args = _flags(RLHFPreviewArguments if is_rlhf else PreviewArguments, argv, "preview", about)
    from swift.pipelines.preview import preview
    from swift.pipelines.rlhf import task_of

    if isinstance(args, RLHFArguments):
        return preview(args.with_task_defaults(), task_of(args))
    return preview(*_with_task(args))


def infer_main(args: InferArguments | Sequence[str] | None = None) -> dict[str, Any]:
    """Runs `swift infer`, and returns `result_path`, `rows`, `failed` and any metric."""
    args = _flags(InferArguments, args, "infer", "Answer the rows of a file, or chat in the terminal.")
    from swift.pipelines.infer.command import infer

    return infer(args)


def deploy_main(args: DeployArguments | Sequence[str] | None = None) -> None:
    args = _flags(DeployArguments, args, "deploy", "Serve a model over OpenAI's API.")
    from swift.pipelines.infer.deploy import deploy

    deploy(args)


def export_main(args: ExportArguments | Sequence[str] | None = None) -> Path:
    """Runs `swift export`, and returns the folder that it wrote or uploaded."""
    args = _flags(ExportArguments, args, "export", "Merge, quantize, convert or upload a model, or prepare rows.")
    from swift.pipelines.export.command import export

    return export(args)


def _with_task(args: Training) -> tuple[Training, "Task[Any]"]:
    from swift.llm.tasks.sft import Sft
    from swift.pipelines.pooling import with_pooling_task
    from swift.pipelines.terminal import Terminal

    if not args.pools:
        return args, args.settings(Sft)
    with Terminal():
        return with_pooling_task(args)


def _flags(cls: type[F], given: F | Sequence[str] | None, command: str, about: str) -> F:
    if given is None or isinstance(given, Sequence):
        return parse(cls, sys.argv[1:] if given is None else given, command=command, about=about)
    return given
