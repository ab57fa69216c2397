"""Makes ZeRO-3's first steps as fast as its later ones.

ZeRO-3 prefetches weights, and keeps them from the forward to the backward pass, only by a trace: the order in which
the modules ran in an earlier pass. Left alone, it records the trace in step 1, gathering each weight by itself. In
step 2 it searches the trace anew for every module, which takes time quadratic in the number of modules.
"""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate
from typing import Any

from torch.nn import Module

_PRIVATE = "_PartitionedParameterCoordinator__"
_NEEDED = ("params_to_release", "submodule_order", "max_reuse_dist_in_numel", "most_recent_step_id_param_fetched_for")


class Zero3Trace:
    """`zero` is the module of DeepSpeed's coordinator. A release without these internals keeps its own ways."""

    def __init__(self, coordinator: Any, zero: Any, model: Module) -> None:
        self._coordinator, self._zero = coordinator, zero
        self._checkpointable = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self._checkpointed: list[object] | None = None
        self._order: tuple[Module, ...] | None = None
        if all(hasattr(coordinator, _PRIVATE + name) for name in _NEEDED):
            self.search = self._theirs("params_to_release")
            setattr(coordinator, _PRIVATE + "params_to_release", self.params_to_release)

    def before_training_pass(self) -> None:
        """Has this pass recorded if it is the first of its kind. That is a short trial pass, before step 1.

        DeepSpeed would notice only halfway through it that the trace no longer fits, and record the pass after it.
        """
        checkpointed = [module.gradient_checkpointing for module in self._checkpointable]
        if checkpointed != self._checkpointed and not self._coordinator.is_invalid_trace():
            self._coordinator._invalidate_trace()
        self._checkpointed = list(checkpointed)

    def params_to_release(self, module: Module, position: int) -> frozenset[int]:
        """DeepSpeed's own answer, from an index: the weights that are not used again within the reuse distance."""
        if (order := self._theirs("submodule_order")) is not self._order:
            self._index(order)
        if (key := (module, position)) not in self._answers:
            is_leaf = self._zero.z3_leaf_module(module)  # There are few of these, and their search differs.
            self._answers[key] = frozenset(self.search(*key) if is_leaf else self._unused(*key))
        return self._answers[key]

    def _unused(self, module: Module, position: int) -> list[int]:
        fetched_for, reach = (
            self._theirs("most_recent_step_id_param_fetched_for"),
            self._theirs("max_reuse_dist_in_numel"),
        )

        def is_reused(weight: Any) -> bool:
            uses = self._uses[weight.ds_id]
            later = bisect_left(uses, position)
            return later < len(uses) and bool(self._elements[uses[later]] - self._elements[position] < reach)

        weights = (weight for weight in self._zero.iter_params(module) if not weight.ds_persist)
        return [weight.ds_id for weight in weights if fetched_for[weight] <= position and not is_reused(weight)]

    def _index(self, order: tuple[Module, ...]) -> None:
        self._order, self._answers = order, dict[tuple[Module, int], frozenset[int]]()
        self._uses = defaultdict[int, list[int]](list)
        weights = [list(self._zero.iter_params(module)) for module in order]
        self._elements = [0, *accumulate(sum(weight.ds_numel for weight in own) for own in weights)]
        for position, own in enumerate(weights):
            for weight in own:
                self._uses[weight.ds_id].append(position)
        if hasattr(self.search, "cache_clear"):  # DeepSpeed would clear it, but no longer has it.
            self.search.cache_clear()

    def _theirs(self, name: str) -> Any:
        return getattr(self._coordinator, _PRIVATE + name)
