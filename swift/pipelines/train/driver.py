"""`swift sft`, from flags to checkpoint."""

import tempfile
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

from swift.config.train import TrainArguments
from swift.llm.checkpoint.run_folder import output_folder, run_folder
from swift.llm.data.store.dropped_rows import LISTING
from swift.llm.data.store.prepare import HELD_OUT
from swift.llm.train.planning.plan import plan_job
from swift.llm.train.tracking.run_record import RunRecord
from swift.pipelines.launch import launch
from swift.pipelines.launch_role import LaunchRole, taking_part
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.attempt import Attempt
from swift.pipelines.train.checks import check_inputs, dry_run
from swift.pipelines.train.display import SftDisplay
from swift.pipelines.train.worker import SftWorker
from swift.ray import GroupError, RayHelper, Restarts, reported_alone
from swift.system.files import reporting_full_disk


def sft(args: TrainArguments) -> dict[str, Any]:
    """The result is empty in a process that only served another's job."""
    if args.dry_run:
        return dry_run(args)
    output = output_folder(args.output_dir, args.model)
    with Terminal() as terminal, taking_part(args, output, terminal.divert) as part, reporting_full_disk(output):
        return _drive(args, part, terminal) if part.drives else {}


def _drive(args: TrainArguments, part: LaunchRole, terminal: Terminal) -> dict[str, Any]:
    with ExitStack() as held, ExitStack() as stack:  # The folder is held until the ranks have ended.
        start_ranks = cache(lambda: stack.enter_context(launch(args, part)))
        origin = check_inputs(args, terminal, start_ranks)
        folder = held.enter_context(
            run_folder(origin.folder or output_folder(args.output_dir, args.model), add_version=not origin.folder)
        )
        origin.check_unchanged()
        scratch = tempfile.TemporaryDirectory(prefix=".rows-", dir=folder, ignore_cleanup_errors=True)
        rows = Path(held.enter_context(scratch))
        ranks = start_ranks()  # Ray starts in the background while the data is read.
        stack.enter_context(terminal.divert(folder / "logs" / ("driver.log" if ranks.on_ray else "rank-0.log")))

        job, processor = plan_job(
            origin.args,
            origin.source,
            origin.start,
            ranks=ranks.count,
            on_gpu=ranks.on_gpu,
            scratch=rows,
            shared=not ranks.on_one_machine,
            gpus=ranks.gpus_of_each,
        )
        for name in (HELD_OUT, LISTING):
            if (rows / name).exists():
                (rows / name).replace(folder / name)
        record = stack.enter_context(closing(RunRecord(job, processor, folder, origin.identity, origin.resumes_own)))
        display = SftDisplay(terminal, job)
        display.plan(getattr(processor, "tokenizer", processor), folder)

        stack.callback(RayHelper.attach)
        if not ranks.on_ray:
            stack.enter_context(reported_alone(folder))
        restarts = Restarts(folder, args.max_restarts if ranks.on_ray else 0, args.min_ranks)
        while True:
            try:
                return Attempt(record, display, terminal, guarded=ranks.on_ray).run(SftWorker)
            except GroupError as error:
                record.rewind(restarts.recover(error, step=record.log.step + 1))
                display.restart(record.job)
