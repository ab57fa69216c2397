"""Ranks that start before they are asked for: a job's first ones, and those that will replace them after a fault."""

import threading
from collections.abc import Callable
from contextlib import suppress

from swift.config.errors import SwiftError
from swift.ray.controller.placement import Bundle
from swift.ray.controller.rank_group import RankGroup


class Standby:
    def __init__(self, start: Callable[[], RankGroup | None], delay: float = 0.0) -> None:
        self._group: RankGroup | None = None
        self._is_needed = threading.Event()
        self._thread = threading.Thread(target=self._start, args=(start, delay), daemon=True)
        self._thread.start()

    def take(self, bundles: Callable[[], list[Bundle]]) -> RankGroup | None:
        """Returns None if the ranks did not start, have died since, or lie on devices that the job has given up."""
        self._is_needed.set()
        self._thread.join()
        if self._group is None or (self._group.bundles == bundles() and self._group.answers()):
            return self._group
        threading.Thread(target=self._group.close, daemon=True).start()  # A lost node would hold this up.
        return None

    def _start(self, start: Callable[[], RankGroup | None], delay: float) -> None:
        self._is_needed.wait(delay)
        with suppress(SwiftError):  # The ranks that are started in their place report what goes wrong.
            self._group = start()
