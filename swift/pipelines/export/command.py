"""`swift export`: picks the kind of export, and uploads its result."""

from pathlib import Path

from swift.config.errors import UsageError
from swift.config.export.arguments import ExportArguments
from swift.llm.quantization.scheme import Scheme
from swift.pipelines.export.merge import merge
from swift.pipelines.export.trained_model import TrainedModel
from swift.pipelines.push.upload import Uploader
from swift.pipelines.terminal import Terminal
from swift.system.files import read_json


def export(args: ExportArguments) -> Path:
    with Terminal() as terminal:
        for text in args.idle_flags():
            terminal.notice(text)
        if args.to_cached_dataset:
            from swift.pipelines.export.cached_dataset import export_cached_dataset

            return export_cached_dataset(args, terminal)
        if args.quantizes:
            args.settings(Scheme).check_installed()
        model = TrainedModel.of(args, needs_base=args.writes)
        if best := _better_than(model.checkpoint):
            terminal.notice(f"This exports {model.checkpoint}. The run's validation found {best.name} better.")
        checkpoint = None if args.writes else model.as_it_is()
        if args.writes and args.output_dir:  # A refused folder should not leave an empty repository behind.
            model.checked_target("")
        _refuse_formats_of_generation(args, model)
        uploader = Uploader.checked(args)
        folder = checkpoint or _write(args, model, terminal)
        if uploader:
            uploader.push(folder, terminal, model.checkpoint)
        return folder


def _refuse_formats_of_generation(args: ExportArguments, model: TrainedModel) -> None:
    asked = {
        "--to_ollama": args.to_ollama,
        "--to_gguf": args.to_gguf,
        f"--quant_method {args.quant_method}": args.quant_method not in (None, "bnb"),
    }
    flag = next((flag for flag, is_asked in asked.items() if is_asked), None)
    if flag and (spec := model.source(with_weights=False).pooling):
        raise UsageError(
            f"{flag} takes models that generate text, and this one has --task_type {spec.task_type}. "
            "Export it with --merge_lora true or --quant_method bnb."
        )


def _better_than(checkpoint: Path | None) -> Path | None:
    """A run's folder stands for its newest checkpoint, which need not be its best."""
    if not checkpoint or not (state := checkpoint / "trainer_state.json").is_file():
        return None
    recorded = read_json(state).get("best_model_checkpoint")
    best = checkpoint.with_name(Path(recorded).name) if recorded else checkpoint
    return best if best != checkpoint and best.is_dir() else None


def _write(args: ExportArguments, model: TrainedModel, terminal: Terminal) -> Path:
    if args.quantizes:
        from swift.pipelines.export.quantized import export_quantized

        return export_quantized(args, terminal)
    if args.to_ollama or args.to_gguf:
        from swift.pipelines.export.ollama.command import export_for_ollama

        return export_for_ollama(model, terminal)
    return merge(model, terminal)
