"""Remembers which pipes a forked process was given. It inherits all the others too, so having one says nothing."""

import os
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from swift.ray.lockstep.observe import references


class Forks:
    def __init__(self) -> None:
        self._pipes: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()  # The keys are `multiprocessing`'s handles.

    def watch(self) -> None:
        os.register_at_fork(before=self._note)

    def unrelated_to(self, pipes: set[int]) -> frozenset[int]:
        """Returns the ids of the processes whose code can reach none of these pipes."""
        known = [(popen, given) for popen, given in list(self._pipes.items()) if hasattr(popen, "pid")]
        return frozenset(popen.pid for popen, given in known if pipes and pipes.isdisjoint(given))

    def _note(self) -> None:
        with suppress(Exception):  # Reading the user's objects must never spoil a fork.
            if (frame := sys._getframe(1)).f_code.co_name == "_launch":
                popen, process = frame.f_locals["self"], frame.f_locals["process_obj"]
                self._pipes[popen] = references.pipes_among(
                    references.walk([process], 2 * references.DEPTH, process)[0].values()
                )
