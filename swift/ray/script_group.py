"""A group whose ranks are the processes of a script. Their whole life is one step."""

import signal
import time

from swift.ray import environment, timeouts
from swift.ray.errors import GroupError
from swift.ray.group import RankGroup, get
from swift.ray.lockstep.guard import Guard
from swift.ray.protocol import Launch


class ScriptGroup(RankGroup):
    stop_signal: int | None = None  # Set from another thread, when the driver is told to stop.

    def run(self, request: Launch) -> None:
        """Returns when all processes have ended, or raises the guard's verdict."""
        self._launch(request)
        try:
            while self.stop_signal is None:
                self._look()
                self._judge()
                if self.guard.all_gone and not self.guard.troubled:
                    return
        except GroupError:
            self._stop(signal.SIGTERM, idle=timeouts.LAST_WORDS, longest=timeouts.LAST_WORDS)
            raise
        self._stop(self.stop_signal, idle=timeouts.STOP, longest=timeouts.SHUTDOWN)

    def _join(self) -> None:
        """The actors stay light: it is their children that import torch."""

    def _launch(self, request: Launch) -> None:
        surroundings = request.surroundings
        pids = get(
            [
                actor.launch.remote(
                    request.script,
                    self._spools[rank],
                    surroundings.cwd,
                    request.environment if self._job.cluster.private or seat.host == request.host else None,
                    variables | environment.as_torchrun(variables),
                )
                for rank, (actor, seat, variables) in enumerate(
                    zip(self._actors, self._seats, self.variables(surroundings), strict=True)
                )
            ]
        )
        self._actors[0].serve.remote()  # As under torchrun, the store outlives rank 0's script.
        get([monitor.follow.remote(self._on_node(node, pids)) for node, monitor in self._monitors.items()])
        hosts = [seat.host for seat in self._seats]
        self.guard = Guard(list(zip(hosts, pids, strict=True)), self._job.deadlines)
        self._judged = self._last_still = time.monotonic()
        self.guard.begin(request.script.name, len(pids), False, self._judged)

    def _look(self) -> None:
        time.sleep(self._interval)
        self._poll()

    def _stop(self, number: int, idle: float, longest: float) -> None:
        """Pass a signal on, and give the handlers time for as long as they work."""
        began = time.monotonic()
        for monitor in self._monitors.values():
            monitor.signal.remote(number)
        while not self.guard.all_gone and (waited := time.monotonic() - began) < longest:
            if min(waited, self.guard.scene(time.monotonic()).since_work) >= idle:
                break
            self._look()
        self._drain(timeouts.SETTLE)
