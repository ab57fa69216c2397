"""Chooses the task of `swift rlhf`."""

from typing import Any

from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.tasks.base import Task
from swift.llm.tasks.cpo import Cpo, Simpo
from swift.llm.tasks.dpo import Dpo
from swift.llm.tasks.kto import Kto
from swift.llm.tasks.orpo import Orpo
from swift.llm.tasks.reward_model import RewardModel

_TASKS: dict[str, Any] = {"dpo": Dpo, "kto": Kto, "cpo": Cpo, "simpo": Simpo, "orpo": Orpo, "rm": RewardModel}


def task_of(args: RLHFArguments) -> Task[Any]:
    task: Task[Any] = args.settings(_TASKS[args.rlhf_type])
    return task
