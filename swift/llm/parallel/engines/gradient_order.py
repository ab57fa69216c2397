"""Makes ZeRO-1 and ZeRO-2 reduce a compiled model's gradients in the same order on every rank.

DeepSpeed fills its buckets in the order in which gradients arrive. Inside a layer, that order differs between
compiled and uncompiled code, and a rank whose compiler has failed runs the latter until the step ends. The ranks would
then add up the gradients of different parameters.
"""

from typing import Any

import torch

from swift.llm.model.objective import Objective


class GradientOrder:
    """Holds back one layer's gradients at a time, and hands them to DeepSpeed's optimizer sorted."""

    def __init__(self, zero: Any, objective: Objective) -> None:
        self._objective = objective
        self._places = {
            parameter: (layer_index, index)
            for layer_index, layer in enumerate([*objective.layers, objective.head])
            if layer is not None
            for index, parameter in enumerate(layer.parameters())
        }
        self._held: list[tuple[torch.nn.Parameter, int]] = []
        self._reduce = zero.reduce_independent_p_g_buckets_and_remove_grads
        self._finish = zero.independent_gradient_partition_epilogue
        zero.reduce_independent_p_g_buckets_and_remove_grads = self._add
        zero.independent_gradient_partition_epilogue = self._end_pass

    def _add(self, parameter: torch.nn.Parameter, group: int) -> None:
        place = self._places.get(parameter) if self._objective.path.compiled else None
        if self._held and (place is None or place[0] != self._places[self._held[0][0]][0]):
            self._release()
        if place is None:
            self._reduce(parameter, group)
        else:
            self._held.append((parameter, group))

    def _end_pass(self) -> None:
        self._release()
        self._finish()

    def _release(self) -> None:
        held, self._held = self._held, []
        for parameter, group in sorted(held, key=lambda item: self._places[item[0]]):
            self._reduce(parameter, group)
