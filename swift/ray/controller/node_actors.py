"""One actor on each of some nodes, which Ray starts again if it dies."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class NodeActors:
    def __init__(self, actor_class: Any) -> None:
        self._class = actor_class
        self._actors: dict[str, Any] = {}

    def on(self, node: str) -> Any:
        if node not in self._actors:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 2, "scheduling_strategy": there}
            self._actors[node] = self._class.options(**options).remote()
        return self._actors[node]

    def keep_only(self, nodes: Collection[str]) -> None:
        for node in [node for node in list(self._actors) if node not in nodes]:
            with suppress(RayError):
                ray.kill(self._actors.pop(node))
