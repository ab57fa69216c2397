"""`swift export --quant_method`: checks all it can, merges, measures, quantizes, and measures the saved result."""

import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import SwiftError
from swift.config.export.arguments import ExportArguments
from swift.llm.data.rows import Row
from swift.llm.infer.engines.splits import tensor_parallel_sizes
from swift.llm.model.config import is_classifier
from swift.llm.model.loading.preprocessor import Preprocessor
from swift.llm.model.loading.source import ModelSource, weight_paths
from swift.llm.model.settings import LoadSettings
from swift.llm.quantization.scheme import VLLM_GROUP_SIZES, Scheme, group_sizes_for
from swift.pipelines.export.folder import whole_folder
from swift.pipelines.export.older_readers import spell_out_rope
from swift.pipelines.export.progress import progress, with_progress
from swift.pipelines.export.quantization_rows import QuantizationRows, find_rows
from swift.pipelines.export.trained_model import TrainedModel
from swift.pipelines.terminal import Terminal
from swift.pipelines.train.display import size
from swift.system.files import read_json, reporting_full_disk

_LARGE_RISE = math.log(1.5)  # The perplexity has grown by half.


def export_quantized(args: ExportArguments, terminal: Terminal) -> Path:
    scheme, model = args.settings(Scheme), TrainedModel.of(args)
    target = model.checked_target("fp8" if scheme.method == "fp8" else f"{args.quant_method or 'bnb'}-int{scheme.bits}")
    if model.source(with_weights=False).pooling:
        return _export_unmeasured(model, scheme, target, terminal)
    sources = find_rows(model, args.quant_n_samples if scheme.is_calibrated else 0)
    with terminal.divert(Path(os.devnull)), tempfile.TemporaryDirectory() as scratch:
        from swift.llm.quantization.quantizer import Quantizer  # This is slow to import.

        base = _with_its_head(model.source(with_weights=False))
        chosen_dtype = args.torch_dtype if "torch_dtype" in args.given else None
        loading = model.args.settings(LoadSettings, torch_dtype=chosen_dtype)
        preprocessor = Preprocessor.of(base, model.args.media_limits, model.args.use_chat_template)
        quantizer = Quantizer(base, preprocessor, scheme, loading)
        terminal.line("model", f"{model.checkpoint or base.name} ({scheme})")
        _show_splits(preprocessor.config.to_dict(), scheme, quantizer.choice.widths, terminal)
        with reporting_full_disk(scratch):
            rows = _measurable(sources.prepare(preprocessor, base.scores, Path(scratch)), base.scores, terminal)

        def loss_of(source: ModelSource) -> float | None:
            shown = with_progress(terminal, "validating", rows.validation, "rows")
            return quantizer.loss(source, shown) if rows.validation else None

        with model.merged(target, terminal) as merged, whole_folder(target) as draft:
            before = loss_of(merged := _with_its_head(merged))
            with progress(terminal, "quantizing", quantizer.choice.layers, "layers") as layer_done:
                quantizer.write(merged, rows.calibration, args.quant_batch_size, draft, args.shard_bytes, layer_done)
            spell_out_rope(draft)
            notices = model.write_prompting(draft)
            model.write_args(draft, torch_dtype=chosen_dtype)
            result = ModelSource("the quantized model", draft, base.trust_remote_code, scores=base.scores)
            if (after := loss_of(result)) is None:
                quantizer.load(result)
            elif not math.isfinite(after):
                raise SwiftError(f"The loss is {after} after quantization, and {before:.4f} before. Nothing is kept.")
            sizes = _bytes_of(model.source().folder), _bytes_of(draft)
    for text in notices:
        terminal.notice(text)
    _conclude(target, sizes, before, after, terminal)
    return target


def _export_unmeasured(model: TrainedModel, scheme: Scheme, target: Path, terminal: Terminal) -> Path:
    """A classifier, an embedding model or a reranker has no loss of next tokens to measure."""
    args = model.args
    for text in args.without_effect((True, "on a model that does not generate", "dataset val_dataset")):
        terminal.notice(text)
    with terminal.divert(Path(os.devnull)):
        from swift.llm.quantization.quantizer import Quantizer  # This is slow to import.

        base, chosen_dtype = model.source(with_weights=False), args.torch_dtype if "torch_dtype" in args.given else None
        quantizer = Quantizer(base, model.preprocessor(), scheme, args.settings(LoadSettings, torch_dtype=chosen_dtype))
        terminal.line("model", f"{model.checkpoint or base.name} ({scheme})")
        with model.merged(target, terminal) as merged, whole_folder(target) as draft:
            quantizer.write(merged, [], args.quant_batch_size, draft, args.shard_bytes, lambda: None)
            spell_out_rope(draft)
            model.write_prompting(draft)
            model.write_args(draft, torch_dtype=chosen_dtype)
            quantizer.load(ModelSource("the quantized model", draft, base.trust_remote_code, pooling=base.pooling))
            sizes = _bytes_of(model.source().folder), _bytes_of(draft)
    _conclude(target, sizes, None, None, terminal)
    return target


def _with_its_head(source: ModelSource) -> ModelSource:
    is_reward_model = is_classifier(read_json(source.folder / "config.json").get("architectures"))
    return replace(source, scores=source.scores or is_reward_model)


def _show_splits(config: dict[str, Any], scheme: Scheme, widths: frozenset[int], terminal: Terminal) -> None:
    def allowed(one: Scheme) -> list[int]:
        return tensor_parallel_sizes(config | {"quantization_config": one.in_config()})

    own = allowed(scheme)
    text = f"the result allows tensor parallel {', '.join(map(str, own))} in vLLM"
    for group in group_sizes_for(widths) if scheme.has_groups else ():
        if more := [one for one in allowed(replace(scheme, group_size=group)) if one not in own]:
            text += f"; --group_size {group} would add {', '.join(map(str, more))}"
            own = own + more
    terminal.line("splits", text)
    if scheme.has_groups and scheme.group_size not in VLLM_GROUP_SIZES:
        terminal.notice(f"vLLM's usual kernels take a --group_size of {', '.join(map(str, VLLM_GROUP_SIZES))}.")


def _measurable(rows: QuantizationRows, scores: bool, terminal: Terminal) -> QuantizationRows:
    if scores and not all(max(row.roles) for row in rows.validation):
        rows = replace(rows, validation=[])
    if not rows.validation:
        terminal.notice(f"The loss will not be measured. Give --val_dataset{' with preference pairs' * scores}.")
    uses = {"calibration": rows.calibration, "validation": rows.validation}
    if counts := [f"{len(some):,} for {use} ({_tokens(some):,} tokens)" for use, some in uses.items() if some]:
        terminal.line("rows", ", ".join(counts))
    return rows


def _tokens(rows: list[Row]) -> int:
    return sum(len(sequence) for row in rows for sequence in row.sequences)


def _bytes_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_paths(folder))


def _conclude(
    target: Path, sizes: tuple[int, int], before: float | None, after: float | None, terminal: Terminal
) -> None:
    terminal.line("quantized", str(target))
    terminal.line("size", f"{size(sizes[0])} before, {size(sizes[1])} after ({sizes[1] / sizes[0]:.0%})")
    if before is None or after is None:
        terminal.line("eval_loss", "not measured")
        return
    terminal.line("eval_loss", f"{before:.4f} before, {after:.4f} after ({after - before:+.4f})")
    if after - before > _LARGE_RISE:
        terminal.notice("That is a large rise. Try 8 bits, a smaller --group_size, more rows, or another method.")
