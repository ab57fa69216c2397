"""Chooses the task and the roles of `swift rlhf`."""

from typing import Any

from swift.config.devices import parse_device_groups
from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.tasks.base import Task
from swift.llm.tasks.cpo import Cpo, Simpo
from swift.llm.tasks.dpo import Dpo
from swift.llm.tasks.grpo import Grpo
from swift.llm.tasks.kto import Kto
from swift.llm.tasks.orpo import Orpo
from swift.llm.tasks.reward_model import RewardModel
from swift.pipelines.launch import REWARD_ROLE, ROLE, ROLLOUT_ROLE

_TASKS: dict[str, Any] = {
    "dpo": Dpo,
    "kto": Kto,
    "cpo": Cpo,
    "simpo": Simpo,
    "orpo": Orpo,
    "rm": RewardModel,
    "grpo": Grpo,
}


def task_of(args: RLHFArguments) -> Task[Any]:
    task: Task[Any] = args.settings(_TASKS[args.rlhf_type])
    return task


def run_rlhf(args: RLHFArguments) -> dict[str, Any]:
    from swift.pipelines.train.driver import run_training  # A preview has no use for these imports.

    if args.rlhf_type != "grpo":
        return run_training(args, task_of(args))
    from swift.pipelines.grpo.rewards import RewardRole
    from swift.pipelines.grpo.role import RolloutRole

    args = _with_all_roles(args.with_task_defaults())
    rewards = RewardRole(args)
    return run_training(args, task_of(args), [rewards, RolloutRole(args, rewards)])


def _with_all_roles(args: RLHFArguments) -> RLHFArguments:
    """A role that --device_groups does not place runs on the trainer's devices."""
    if not args.device_groups:
        return args
    groups = parse_device_groups(args.device_groups)
    own, missing = groups.group_of(ROLE), [role for role in (ROLLOUT_ROLE, REWARD_ROLE) if role not in groups.roles]
    completed = {**args.device_groups[own.name], "workers": [*own.workers, *missing]}
    return args.filled_in(use_ray=True, device_groups={**args.device_groups, own.name: completed})
