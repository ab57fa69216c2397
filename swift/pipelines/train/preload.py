"""What each node's fork server imports, so that a restarted rank need not."""

import importlib
import os
from contextlib import suppress

from swift.config.train import TrainArguments

# If one of these cannot be preloaded, those before it still are.
_ALWAYS = (
    "torch",
    "transformers.modeling_utils",
    "swift.llm.train.online.trainer",
    f"{__name__}:import_compiler",
    f"{__name__}:build_weight_renamings",
)


def preload_for(args: TrainArguments) -> tuple[str, ...]:
    if not (args.warm_restart and args.max_restarts):
        return ()
    return (*_ALWAYS, f"{__name__}:import_zero") if args.deepspeed else _ALWAYS


def import_compiler() -> None:
    """PEFT imports bitsandbytes, which cannot be preloaded as it opens the GPU. These take most of its import time."""
    for private in ("torch._inductor.compile_fx", "torch._dynamo.backends.debugging", "torch._dynamo.testing"):
        with suppress(ImportError):
            importlib.import_module(private)


def build_weight_renamings() -> None:
    """transformers compiles a thousand patterns, for all its families, when it loads a process's first model."""
    with suppress(ImportError):
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")


def import_zero() -> None:
    from swift.llm.parallel.engines.deepspeed import import_deepspeed

    import_deepspeed("cuda" if os.environ["CUDA_VISIBLE_DEVICES"] else "cpu")
