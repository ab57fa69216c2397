"""Holds files in each node's memory for a role's ranks. They outlive the ranks, and end with the job."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from swift.config.errors import SwiftError, first_line
from swift.ray import timeouts
from swift.ray.controller.node_actors import NodeActors
from swift.system.memory_files import MemoryFile, MemoryFileHolder

_Holder: Any = ray.remote(MemoryFileHolder)
_Keys = dict[str, list[tuple[int, int]]]  # For each node, these are the ranks and numbers of its files.


class HostMemory:
    """On a private cluster the controller is the holder. On any other, each node has an actor that Ray ends with it."""

    def __init__(self, is_private: bool) -> None:
        self._own = MemoryFileHolder() if is_private else None
        self._actors = NodeActors(_Holder)

    def hold(self, nodes: Sequence[str], count: int) -> list[list[MemoryFile]]:
        """`nodes` has each rank's node. A rank gets its earlier files again if it is on the same node as then."""
        keys: _Keys = defaultdict(list)
        for rank, node in enumerate(nodes if count else ()):
            keys[node] += [(rank, index) for index in range(count)]
        try:
            files = self._hold_on_nodes(keys) if self._own is None else self._hold_here(self._own, keys)
        except (OSError, RayError) as error:
            raise SwiftError(first_line(error)) from None
        by_key = {key: file for node in files for key, file in zip(keys[node], files[node], strict=True)}
        return [[by_key[rank, index] for index in range(count)] for rank in range(len(nodes))]

    @staticmethod
    def _hold_here(holder: MemoryFileHolder, keys: _Keys) -> dict[str, list[MemoryFile]]:
        return dict.fromkeys(keys, holder.hold([key for own in keys.values() for key in own]))

    def _hold_on_nodes(self, keys: _Keys) -> dict[str, list[MemoryFile]]:
        self._actors.keep_only(keys)
        # A holder that was killed comes back empty, and the new names of its files tell of the loss.
        asked = {node: self._actors.on(node).hold.remote(own) for node, own in keys.items()}
        deadline = time.monotonic() + timeouts.JOIN
        return {node: ray.get(one, timeout=max(0.1, deadline - time.monotonic())) for node, one in asked.items()}
