"""`swift run`: an unmodified script on every rank, under the guard."""

import logging
import os
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.run import RunArguments
from swift.llm.train.run_folder import run_folder
from swift.pipelines.launch import cluster
from swift.ray import RayHelper, Script

logger = logging.getLogger(__name__)

DEFAULT_PARENT = "swift-runs"  # Not output/, which the script may expect to create.


def run(args: RunArguments, target: str, arguments: Sequence[str]) -> None:
    _check_target(target, args.module)
    parent = Path(args.output_dir or DEFAULT_PARENT).expanduser().resolve()
    with cluster(args, for_scripts=True), run_folder(parent, add_version=not args.output_dir) as folder:
        if not args.output_dir:
            logger.warning("Logs and any failure.json go to %s.", os.path.relpath(folder))
        RayHelper.attach(folder)
        RayHelper.run_script(Script(target, tuple(arguments), args.module, args.master_port))


def _check_target(target: str, module: bool) -> None:
    if not module and not os.path.exists(target):
        raise UsageError(f"There is no script {target}. To run a module, put -m before its name.")
    # Only the top package is looked for: finding the rest would run the user's code here.
    top = target.partition(".")[0]
    if module and not (top and "/" not in top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top))):
        raise UsageError(f"There is no module {target!r}. To run a file, leave -m out.")
