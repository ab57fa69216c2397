"""Works out from the flags which rows each step takes, how many steps there are, and when to log, validate and save."""

import logging
import math
from dataclasses import replace

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.checkpoint.format import TrainerState
from swift.llm.data.batching.packing import pack
from swift.llm.data.batching.step_plan import RowOrder, Shuffle
from swift.llm.data.store.row_store import RowStore
from swift.llm.train.planning.rollouts import completions_per_rollout, default_accumulation, is_grpo, order_of_rollouts
from swift.llm.train.schedule import Schedule

logger = logging.getLogger(__name__)

_DEFAULT_ROWS_PER_STEP = 16


def accumulation_steps(args: TrainArguments, ranks: int) -> int:
    if is_grpo(args):
        return args.gradient_accumulation_steps or default_accumulation(args, ranks)
    global_batch = args.per_device_train_batch_size * ranks
    return args.gradient_accumulation_steps or math.ceil(_DEFAULT_ROWS_PER_STEP / global_batch)


def rows_per_step(args: TrainArguments, ranks: int, recorded: int = 0) -> int:
    """A resumed run keeps its checkpoint's number, which is `recorded`. In GRPO it counts a rollout's prompts."""
    by_flags = args.per_device_train_batch_size * ranks * accumulation_steps(args, ranks)
    if is_grpo(args):
        by_flags = completions_per_rollout(args, ranks)[1] // args.num_generations
    if recorded and recorded != by_flags:
        logger.warning("A step keeps the checkpoint's %d rows, though the batch flags give %d.", recorded, by_flags)
    return recorded or by_flags


def plan_order(args: TrainArguments, store: RowStore, per_step: int, ranks: int, earlier: TrainerState) -> RowOrder:
    shuffle: Shuffle = "each_epoch" if args.train_dataloader_shuffle else "once" if args.dataset_shuffle else "never"
    order = RowOrder(len(store), per_step, args.data_seed, shuffle, earlier.data_restart)
    if is_grpo(args):
        return order_of_rollouts(args, order)
    if args.packing_length:
        packs = pack(store.tokens, args.packing_length, args.data_seed if args.dataset_shuffle else None)
        order = replace(order, rows=len(packs), packs=packs)
    if args.dataloader_drop_last:
        batch = args.per_device_train_batch_size * ranks
        order = replace(order, left_out=earlier.rows_left_out if earlier.rows_per_step else order.rows % batch)
        if order.left_out >= order.rows:
            raise UsageError(f"--dataloader_drop_last leaves nothing: {order.rows} rows fill no batch of {batch}.")
    return order


def plan_schedule(args: TrainArguments, steps_per_epoch: int, validates: bool) -> Schedule:
    steps = args.max_steps if args.max_steps > 0 else _ceil(args.num_train_epochs * steps_per_epoch)
    steps = min(steps, (args.max_epochs or steps) * steps_per_epoch)

    def in_steps(interval: float) -> int:
        return _ceil(interval * steps if interval < 1 else interval)

    def every(strategy: str, interval: float) -> int | None:
        return {"no": None, "epoch": steps_per_epoch, "steps": in_steps(interval)}[strategy]

    evaluate_every = every(evaluation_strategy(args), args.eval_steps or args.save_steps)
    return Schedule(
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        log_every=in_steps(args.logging_steps),
        evaluate_every=evaluate_every if validates else None,
        save_every=every(args.save_strategy, args.save_steps) or (steps if args.save_minutes else None),
        evaluates_saves=bool(validates and evaluate_every and args.early_stop_interval),
    )


def evaluation_strategy(args: TrainArguments) -> str:
    """Validation data is never left unused just because nothing is saved."""
    return args.eval_strategy or ("steps" if args.eval_steps or args.save_strategy == "no" else args.save_strategy)


def _ceil(value: float) -> int:
    return max(1, math.ceil(round(value, 9)))  # Rounding keeps 0.07 * 100 from becoming 8.
