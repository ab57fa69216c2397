"""`swift export`: picks the kind of export."""

from pathlib import Path

from swift.config.errors import UsageError
from swift.config.export.arguments import ExportArguments
from swift.pipelines.export.merge import merge
from swift.pipelines.recorded_flags import find_adapters
from swift.pipelines.terminal import Terminal


def export(args: ExportArguments) -> Path:
    with Terminal() as terminal:
        for text in args.idle_flags():
            terminal.notice(text)
        args, adapters = find_adapters(args)
        if len(adapters) != 1:
            raise UsageError("--merge_lora needs one adapter. Give its folder with --adapters.")
        return merge(args, adapters[0], terminal)
