"""Plans GRPO's rollouts: how many prompts each has, how many steps train on it, and how long its rows can be."""

import logging
import math
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from swift.config.errors import UsageError
from swift.config.rlhf.arguments import RLHFArguments
from swift.config.train import TrainArguments
from swift.llm.checkpoint.format import Checkpoint
from swift.llm.data.batching.step_plan import RowOrder, require_a_rollout
from swift.llm.data.rows import Row
from swift.llm.data.store.prepare import PreparedData
from swift.llm.data.store.row_store import RowStore, RowWriter
from swift.llm.model.config import context_length

logger = logging.getLogger(__name__)

_LONGEST_ROWS = 64  # A micro-batch of the longest rows that has more than these is far from filling a device.


def is_grpo(args: TrainArguments) -> TypeGuard[RLHFArguments]:
    return isinstance(args, RLHFArguments) and args.rlhf_type == "grpo"


def default_accumulation(args: RLHFArguments, ranks: int) -> int:
    """It is 1, as in ms-swift, unless that leaves a rollout without whole groups."""
    if args.steps_per_generation or args.generation_batch_size:
        return 1
    return args.num_generations // math.gcd(args.num_generations, args.per_device_train_batch_size * ranks)


def completions_per_rollout(args: RLHFArguments, ranks: int) -> tuple[int, int]:
    """Returns what the flags ask for, and that rounded up to whole steps and groups."""
    batch = args.per_device_train_batch_size * ranks
    accumulation = args.gradient_accumulation_steps or default_accumulation(args, ranks)
    asked = args.generation_batch_size or batch * (args.steps_per_generation or accumulation)
    unit = math.lcm(batch * accumulation, args.num_generations)
    return asked, math.ceil(asked / unit) * unit


def with_whole_steps(args: RLHFArguments, ranks: int, resumed: Checkpoint | None) -> RLHFArguments:
    """Makes `steps_per_generation` a multiple of the accumulation. A resumed run keeps its checkpoint's multiple."""
    accumulation, (asked, count) = args.gradient_accumulation_steps or 1, completions_per_rollout(args, ranks)
    per_step, recorded = args.per_device_train_batch_size * ranks * accumulation, resumed.args if resumed else {}
    if recorded.get("steps_per_generation"):
        steps = recorded["steps_per_generation"] // recorded["gradient_accumulation_steps"]
        return args.filled_in(steps_per_generation=steps * accumulation, generation_batch_size=None)
    if math.lcm(asked, per_step) % args.num_generations:
        raise UsageError(
            f"A rollout of {asked} completions has no whole number of groups of {args.num_generations} "
            "(--num_generations). Its size is --generation_batch_size, or else --per_device_train_batch_size x ranks "
            "x --steps_per_generation, which is --gradient_accumulation_steps unless it is given."
        )
    if args.loss_types == ("real",) and per_step % args.num_generations:
        raise UsageError(f"--loss_type real needs whole groups in a step, and a step has {per_step} completions.")
    if count != asked:
        logger.warning("A rollout has %d completions and not %d, so that it fills whole steps.", count, asked)
    return args.filled_in(steps_per_generation=count // per_step * accumulation, generation_batch_size=None)


def steps_per_pass(args: RLHFArguments) -> int:
    return (args.steps_per_generation or 1) // (args.gradient_accumulation_steps or 1)


def steps_per_rollout(args: RLHFArguments) -> int:
    return steps_per_pass(args) * args.num_iterations


def longest_prompt(args: RLHFArguments, max_length: int, config: Any) -> int:
    """`--max_length` limits the prompt alone. A completion gets its room in the context, or at least half of that."""
    context = (args.use_vllm and args.vllm_max_model_len) or args.max_model_len or context_length(config)
    return min(max_length, max(context - args.max_completion_length, context // 2)) if context else max_length


def order_of_rollouts(args: RLHFArguments, order: RowOrder) -> RowOrder:
    """An epoch's last prompts are left out unless they fill a rollout, so that no step is empty."""
    require_a_rollout(order)
    restart = order.restart // steps_per_rollout(args)
    return replace(order, left_out=order.rows % order.rows_per_step, restart=restart)


def longest_rows(data: PreparedData, completion_length: int, context: int | None) -> RowStore:
    stores = filter(None, [data.train, data.validation])
    prompts = [store[row] for store in stores for row in np.argsort(-store.tokens, kind="stable")[:_LONGEST_ROWS]]
    prompts.sort(key=lambda row: -len(row.sequences[0]))
    random = np.random.default_rng(0)
    with RowWriter(path := data.train.path.with_name("longest")) as writer:
        for row in (prompts * _LONGEST_ROWS)[:_LONGEST_ROWS]:
            (prompt,) = row.sequences
            text = np.delete(prompt.ids, list(prompt.attachment.places if prompt.attachment else ()))
            length = min(completion_length, context - len(prompt)) if context else completion_length
            writer.append(Row((prompt.completed(random.choice(text, max(1, length))),), row.source))
    return RowStore(path)
