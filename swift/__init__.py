"""Fine-tuning on Ray, in lockstep. The names below load on first use, so that `import swift` is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swift.cli.api import (
        SftArguments,
        deploy_main,
        export_main,
        infer_main,
        pretrain_main,
        pt_main,
        rlhf_main,
        rollout_main,
        sft_main,
    )
    from swift.config.export.arguments import ExportArguments
    from swift.config.infer import DeployArguments, InferArguments
    from swift.config.rlhf.arguments import RLHFArguments
    from swift.config.rlhf.rollout import RolloutArguments
    from swift.config.train import PretrainArguments, TrainArguments

__all__ = [
    "DeployArguments",
    "ExportArguments",
    "InferArguments",
    "PretrainArguments",
    "RLHFArguments",
    "RolloutArguments",
    "SftArguments",
    "TrainArguments",
    "deploy_main",
    "export_main",
    "infer_main",
    "pretrain_main",
    "pt_main",
    "rlhf_main",
    "rollout_main",
    "sft_main",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("swift.cli.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
