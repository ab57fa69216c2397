"""Reads the command line of `swift run`: our flags and torchrun's, the script, and then the script's own words."""

import logging
import os
import re
from collections import deque
from collections.abc import Sequence

from swift.cli.parser import parse
from swift.config.errors import UsageError
from swift.config.flags import flag_names, unknown_flag
from swift.config.launch import RunArguments

logger = logging.getLogger(__name__)

_USAGE = "%(prog)s [flags] (SCRIPT.py | -m MODULE) [the script's arguments]"
_ABOUT = "Run a script on several ranks, as torchrun does, and stop with a report if they fall out of step."

_MEETING = "the ranks meet at an address that swift run chooses"
_LOGS = "output is prefixed by rank, and copied to logs/ in --output_dir"
# swift run accepts these flags of torchrun's, and says why it ignores them.
_NEEDLESS = {
    **dict.fromkeys(("local_addr", "rdzv_backend", "rdzv_id", "rdzv_conf"), _MEETING),
    **dict.fromkeys(("log_dir", "redirects", "tee", "local_ranks_filter", "role"), _LOGS),
    "monitor_interval": "the guard watches the ranks all the time",
    "start_method": "each rank is a new Python process",
}
_SHORT = {"-r": "--redirects", "-t": "--tee", "-h": "--help"}


def run_main(argv: Sequence[str]) -> None:
    args, target, arguments = parse_run(argv)
    from swift.pipelines.run import run

    run(args, target, arguments)


def parse_run(argv: Sequence[str]) -> tuple[RunArguments, str, list[str]]:
    """Our flags end at the first word that is not one; all that follows belongs to the script."""
    words, ours = deque(argv), list[str]()
    while words and words[0].startswith("-") and (word := words.popleft()) != "--":
        ours += ["--module=true"] if word == "-m" else _take_flag(_SHORT.get(word, word), words)
    args = parse(RunArguments, ours, command="run", about=_ABOUT, usage=_USAGE)
    if not words:
        raise UsageError("Name a script, as in `swift run --nproc_per_node 2 train.py`.")
    return args, words.popleft(), list(words)


def _take_flag(word: str, words: deque[str]) -> list[str]:
    """Takes a flag's value off `words`, and returns what our parser should see of the two."""
    spelling, equals, value = word.partition("=")
    name = spelling.lstrip("-").replace("-", "_")
    if name in ("help", "standalone"):  # One machine is the default.
        return ["--help"] if name == "help" else []
    if name in ("no_python", "run_path"):
        advice = "Name a script, or a module with -m."
        raise UsageError(f"{spelling} is not supported: the guard runs inside Python. {advice}")
    known = [*flag_names(RunArguments), "config", "rdzv_endpoint", *_NEEDLESS]
    if name not in known:
        raise UsageError(f"{unknown_flag(name, known)} The script's own flags go after its name.")
    if name in ("module", "use_ray", "use_cpu") and not equals:
        value = words.popleft() if words and words[0].lower() in ("true", "false", "1", "0", "yes", "no") else "true"
    elif not equals:
        if not words:
            raise UsageError(f"{spelling} needs a value.")
        value = words.popleft()

    if name == "rdzv_endpoint":
        host, port = value.rsplit(":", 1) if re.search(r":\d+$", value) else (value, "0")
        return [f"--master_addr={host}", f"--master_port={port}"]
    if name == "nnodes" and ":" in value:
        least, _, value = value.partition(":")
        if least != value:
            raise UsageError(f"{spelling} takes one number. To go on with fewer nodes, add --min_ranks.")
    if name in _NEEDLESS:
        logger.warning("%s has no effect: %s.", spelling, _NEEDLESS[name])
        return []
    values_given = [_count(value) if name == "nproc_per_node" else value]
    while name == "forward_env" and len(words) > 1 and re.fullmatch(r"[A-Z0-9_*]+", words[0]):
        values_given.append(words.popleft())
    return [f"--{name}={value}" for value in values_given]


def _count(value: str) -> str:
    """Torchrun also takes words for the number of ranks."""
    if value not in ("auto", "gpu", "cpu"):
        return value
    from swift.ray.driver.discovery import local_gpus

    gpus = 0 if value == "cpu" else len(local_gpus())
    if value == "gpu" and not gpus:
        raise UsageError("--nproc_per_node gpu needs a GPU, and this machine has none. Give a number.")
    return str(gpus or os.cpu_count() or 1)
