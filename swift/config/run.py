"""The flags of `swift run`."""

from dataclasses import dataclass

from swift.config.flags import flag
from swift.config.launch import LaunchFlags


@dataclass(frozen=True, kw_only=True)
class RunArguments(LaunchFlags):
    """The script"""

    module: bool = flag(False, "SCRIPT is a module's name, as in `python -m`. Also -m.")
    output_dir: str | None = flag(None, "Folder for the logs and failure.json. Unset: a new one under swift-runs/.")
    master_port: int = flag(0, "Port at which the ranks meet; 0 takes a free one.", at_least=0, below=65536)
