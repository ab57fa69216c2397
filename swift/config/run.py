"""The flags of `swift run`."""

from dataclasses import dataclass

from swift.config.flags import flag
from swift.config.launch import LaunchFlags


@dataclass(frozen=True, kw_only=True)
class RunArguments(LaunchFlags):
    """The script"""

    module: bool = flag(False, "SCRIPT is a module's name, as in `python -m`. Also -m.", affects="nothing")
    output_dir: str | None = flag(
        None, "Folder for the logs and failure.json. Unset: a new one under swift-runs/.", affects="nothing"
    )
    max_restarts: int = flag(
        0, "Times to start again after a dead rank, a lost node or a stall.", affects="nothing", at_least=0
    )
