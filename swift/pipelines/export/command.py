"""`swift export`: picks the kind of export."""

from pathlib import Path

from swift.config.export.arguments import ExportArguments
from swift.pipelines.export.merge import merge
from swift.pipelines.export.trained_model import TrainedModel
from swift.pipelines.terminal import Terminal


def export(args: ExportArguments) -> Path:
    with Terminal() as terminal:
        for text in args.idle_flags():
            terminal.notice(text)
        return _write(args, terminal)


def _write(args: ExportArguments, terminal: Terminal) -> Path:
    if args.to_cached_dataset:
        from swift.pipelines.export.cached_dataset import export_cached_dataset

        return export_cached_dataset(args, terminal)
    if args.quantizes:
        from swift.pipelines.export.quantized import export_quantized

        return export_quantized(args, terminal)
    return merge(TrainedModel.of(args), terminal)
