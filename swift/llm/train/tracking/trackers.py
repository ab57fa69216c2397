"""TensorBoard, wandb and SwanLab. One that cannot start stops the job; one that fails later is only given up."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from swift.config.errors import UsageError, first_line
from swift.llm.train.settings import TrackerSettings

logger = logging.getLogger(__name__)

_START_TIMEOUT = 30.0


class _Tracker(Protocol):
    def rewind(self, step: int) -> None:
        """The steps after this one will be logged, perhaps for a second time."""
        return

    def log(self, values: dict[str, float], step: int) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, settings: TrackerSettings, folder: Path, flags: dict[str, Any]) -> None:
        self._folder = folder / "runs"
        self._writer: Any = None

    def rewind(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self._writer = SummaryWriter(str(self._folder), flush_secs=10, purge_step=step + 1)

    def log(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _Wandb(_Tracker):
    def __init__(self, settings: TrackerSettings, folder: Path, flags: dict[str, Any]) -> None:
        import wandb

        # Its metadata would hold the command line, secrets and all.
        options = wandb.Settings(console="off", x_disable_meta=True, init_timeout=_START_TIMEOUT)
        project, name = os.environ.get("WANDB_PROJECT") or "swift", settings.run_name or os.environ.get("WANDB_NAME")
        self._run = wandb.init(project=project, name=name or folder.name, dir=folder, config=flags, settings=options)
        self._run.define_metric("*", step_metric="train/global_step")  # Its own step could not go back.

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values | {"train/global_step": step})

    def close(self) -> None:
        self._run.finish()


class _SwanLab(_Tracker):
    def __init__(self, settings: TrackerSettings, folder: Path, flags: dict[str, Any]) -> None:
        import swanlab

        if settings.swanlab_token:
            swanlab.login(settings.swanlab_token, save=False)
        self._run = swanlab.init(
            project=settings.swanlab_project,
            workspace=settings.swanlab_workspace,
            experiment_name=settings.run_name or folder.name,
            config=flags,
            logdir=str(folder / "swanlog"),
            mode=settings.swanlab_mode,
        )

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values, step=step)

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, Callable[..., _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb, "swanlab": _SwanLab}


def check_installed(names: tuple[str, ...]) -> None:
    for name in _KINDS.keys() & {*names}:
        if find_spec(name) is None:
            raise UsageError(f"--report_to {name} needs `pip install 'swift-lockstep[{name}]'`.")


class Trackers:
    def __init__(self, settings: TrackerSettings, folder: Path, flags: dict[str, Any]) -> None:
        self._all: dict[str, _Tracker] = {}
        for name in filter(settings.report_to.__contains__, _KINDS):
            try:
                with _non_interactive(settings.hub_token, settings.swanlab_token):
                    self._all[name] = _KINDS[name](settings, folder, flags)
            except Exception as error:  # Each library has errors of its own.
                self.close()
                login = f"it asks for a login. Run `{name} login`."
                cause = login if isinstance(error, EOFError) else first_line(error)
                raise UsageError(f"--report_to {name} cannot start: {cause}") from None

    def rewind(self, step: int) -> None:
        self._each(lambda tracker: tracker.rewind(step))

    def log(self, line: dict[str, Any]) -> None:
        values = {
            key.replace("eval_", "eval/") if key.startswith("eval_") else f"train/{key}": value
            for key, value in line.items()
            if isinstance(value, float)
        }
        self._each(lambda tracker: tracker.log(values, line["step"]))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())
        self._all.clear()

    def _each(self, action: Callable[[_Tracker], None]) -> None:
        for name, tracker in list(self._all.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._all[name]
                logger.warning("Metrics no longer go to %s: %s", name, first_line(error))


@contextmanager
def _non_interactive(*secrets: str | None) -> Iterator[None]:
    """A prompt to log in would wait for ever in the log file, and trackers would record secrets from `argv`."""
    stdin, argv = sys.stdin, sys.argv
    sys.stdin = io.StringIO()
    sys.argv = [word for word in argv if not any(secret and secret in word for secret in secrets)]
    try:
        yield
    finally:
        sys.stdin, sys.argv = stdin, argv
