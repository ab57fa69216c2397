"""A group whose ranks are the processes of a script. Their whole life is one step."""

import signal
import time

from swift.ray import environment, timeouts, topology
from swift.ray.controller.rank_group import RankGroup
from swift.ray.errors import GroupError
from swift.ray.protocol import RunScript


class ScriptGroup(RankGroup):
    stop_signal: int | None = None  # Another thread sets this when the driver is told to stop.

    def run(self, request: RunScript) -> None:
        """Returns when all processes have ended, or raises the guard's verdict."""
        self._launch(request)
        try:
            while self.stop_signal is None:
                self._look()
                self._judge()
                if self.guard.all_gone and not self.guard.has_failure:
                    return
        except GroupError:
            self._stop(signal.SIGTERM, idle=timeouts.EXIT_HANDLERS, longest=timeouts.EXIT_HANDLERS)
            raise
        self._stop(self.stop_signal, idle=timeouts.STOP, longest=timeouts.SHUTDOWN)

    def _join(self) -> None:
        """The actors need not become ranks, since their child processes run the script."""

    def _launch(self, request: RunScript) -> None:
        script, cwd, launches = request.script, request.driver_env.cwd, []
        for rank, variables in enumerate(self.variables(request.driver_env)):
            base = request.environment if self._is_drivers(self._locations[rank], request) else None
            variables |= environment.as_torchrun(variables, script)
            launches.append(self._actors[rank].launch.remote(script, self._mailboxes[rank], cwd, base, variables))
        pids = self._all(launches)
        self._actors[0].serve.remote()  # As under torchrun, the store outlives rank 0's script.
        self._on_each_node(lambda node: self._monitors[node].follow.remote(self._on_node(node, pids)))
        self._watch(pids)
        self._judged = self._last_still = time.monotonic()
        self.guard.begin(script.name, len(pids), False, self._judged)

    def _is_drivers(self, location: topology.ActorLocation, request: RunScript) -> bool:
        """A node that ran the command itself has an environment of its own."""
        return self._job.cluster.private or (location.host == request.host and location.node_rank is None)

    def _look(self) -> None:
        time.sleep(self._interval)
        self._poll()

    def _stop(self, number: int, idle: float, longest: float) -> None:
        """Pass a signal on, and give the handlers time for as long as they work."""
        began = time.monotonic()
        for monitor in self._monitors.values():
            monitor.signal.remote(number)
        while not self.guard.all_gone and (waited := time.monotonic() - began) < longest:
            if min(waited, self.guard.view(time.monotonic()).since_work) >= idle:
                break
            self._look()
        self._drain(timeouts.SETTLE)
