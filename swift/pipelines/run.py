"""`swift run`: an unmodified script on every rank, under the guard."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.launch import RunArguments
from swift.config.nodes import under_torchrun
from swift.llm.checkpoint.run_folder import run_folder
from swift.pipelines.launch import cluster
from swift.pipelines.launch_role import LaunchRole, taking_part
from swift.ray import GroupError, RayHelper, Restarts, Script

logger = logging.getLogger(__name__)

DEFAULT_PARENT = "swift-runs"  # This is not output/, which the script may expect to create.


def run(args: RunArguments, target: str, arguments: Sequence[str]) -> None:
    if under_torchrun(os.environ):
        raise UsageError("swift run takes torchrun's place, and cannot run under it. Give it torchrun's flags.")
    parent = Path(args.output_dir or DEFAULT_PARENT).expanduser().resolve()
    with taking_part(args, parent) as part:
        if part.drives:
            _check_target(target, args.module)
            port = 0 if part.head else args.master_port  # Several nodes use that port for their own handshake.
            _drive(args, Script(target, tuple(arguments), args.module, port, 0, args.max_restarts), part, parent)


def _drive(args: RunArguments, script: Script, part: LaunchRole, parent: Path) -> None:
    if args.min_ranks and not args.max_restarts:
        logger.warning("--min_ranks has no effect without --max_restarts.")
    with cluster(args, part, for_scripts=True), run_folder(parent, add_version=not args.output_dir) as folder:
        if not args.output_dir:
            logger.warning("Logs and any failure.json go to %s.", os.path.relpath(folder))
        RayHelper.attach(folder)
        restarts = Restarts(folder, args.max_restarts, args.min_ranks)
        while True:
            try:
                return RayHelper.run_script(replace(script, restarts=len(restarts.faults)))
            except GroupError as error:
                restarts.recover(error)


def _check_target(target: str, module: bool) -> None:
    if not module and not os.path.exists(target):
        raise UsageError(f"There is no script {target}. To run a module, put -m before its name.")
    # Only the top package is looked for: finding the rest would run the user's code here.
    top = target.partition(".")[0]
    if module and not (top and "/" not in top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top))):
        raise UsageError(f"There is no module {target!r}. To run a file, leave -m out.")
