"""What each node's fork server imports, so that a restarted rank need not."""

import os

from swift.config.train import TrainArguments

_ALWAYS = ("swift.ray.rank.actor", "swift.pipelines.train.worker", "swift.llm.train.online.trainer")


def preload_for(args: TrainArguments) -> tuple[str, ...]:
    if not (args.warm_restart and args.max_restarts):
        return ()
    return (*_ALWAYS, f"{__name__}:import_zero") if args.deepspeed else _ALWAYS


def import_zero() -> None:
    from swift.llm.parallel.engines.deepspeed import import_deepspeed

    import_deepspeed("cuda" if os.environ["CUDA_VISIBLE_DEVICES"] else "cpu")
