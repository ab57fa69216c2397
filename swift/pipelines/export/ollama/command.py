"""Writes a model for Ollama or llama.cpp: as safetensors, which Ollama imports, or as GGUF."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from swift.config.errors import UsageError
from swift.llm.model.config import is_classifier, is_multimodal
from swift.pipelines.export.folder import scratch_folder, whole_folder
from swift.pipelines.export.older_readers import restore_published_keys
from swift.pipelines.export.ollama import importer
from swift.pipelines.export.ollama.gguf import LlamaCpp
from swift.pipelines.export.ollama.modelfile import Modelfile
from swift.pipelines.export.trained_model import TrainedModel
from swift.pipelines.terminal import Terminal

_EXACT_DTYPES = {"f32": "float32", "bf16": "bfloat16"}


def export_for_ollama(model: TrainedModel, terminal: Terminal) -> Path:
    args = model.args
    target = model.checked_target("ollama" if args.to_ollama else "gguf")
    tools = LlamaCpp.find(args.llama_cpp, args.gguf_type, "--to_gguf") if args.to_gguf else None
    with terminal.divert(Path(os.devnull)):
        obstacle = _check(model)
        if obstacle and not tools:
            tools = LlamaCpp.find(args.llama_cpp, "f16", f"Ollama {obstacle}, so the model must be given as GGUF. That")
            terminal.notice(f"Ollama {obstacle}, so the weights are written as GGUF.")
        modelfile = Modelfile.of(model)
    if "torch_dtype" not in args.given:  # Merging into bfloat16 would round away much of what an adapter has learned.
        dtype = _EXACT_DTYPES.get(args.gguf_type if args.to_gguf else "", "float16")
        model = replace(model, args=args.filled_in(torch_dtype=dtype))
    weights = f"model-{tools.gguf_type}.gguf" if tools else "."
    with whole_folder(target) as draft, terminal.divert(Path(os.devnull)):
        if tools:
            with scratch_folder(target) as folder:
                notices = _write_gguf(model, tools, modelfile.adds_bos, folder, draft / weights, target.name)
        else:
            _write_small_files(model, modelfile.adds_bos, draft)
            notices = importer.name_nearest_pre_tokenizer(draft)
            model.write_weights(draft)
            restore_published_keys(draft, model.source().folder)
        model.write_args(draft, torch_dtype=model.args.torch_dtype)
        if args.to_ollama:
            (draft / "Modelfile").write_text(modelfile.text(f"./{weights}" if tools else "."), encoding="utf-8")
            notices += modelfile.notices
    for text in notices:
        terminal.notice(text)
    terminal.line("exported", f"{target} ({decimal(sum(path.stat().st_size for path in target.iterdir()))})")
    use = ["ollama", "create", "my-model", "-f", "Modelfile"] if args.to_ollama else ["llama-server", "-m", weights]
    terminal.line("next", shlex.join([*use[:-1], str(target / use[-1])]))
    return target


def _check(model: TrainedModel) -> str | None:
    """Refuses what no runtime could answer with, and returns why Ollama could not import the safetensors."""
    source = model.source(with_weights=False)
    config = source.config()
    if source.scores or is_classifier(config.architectures):
        raise UsageError("This is a reward model, and Ollama and llama.cpp are given only models that generate text.")
    model.check_unquantized()
    return importer.why_not_imported(config, model.preprocessor().tokenizer, source.folder)


def _write_small_files(model: TrainedModel, adds_bos: bool, folder: Path) -> list[str]:
    notices, base = model.write_prompting(folder), model.source(with_weights=False).folder
    importer.complete_tokenizer(folder, base, model.preprocessor().tokenizer, adds_bos)
    return notices


def _write_gguf(model: TrainedModel, tools: LlamaCpp, adds_bos: bool, folder: Path, file: Path, name: str) -> list[str]:
    source, notices = model.source(with_weights=False), _write_small_files(model, adds_bos, folder)
    (config := source.config()).save_pretrained(folder)
    tools.check(folder)
    model.write_weights(folder)
    tools.convert(folder, file, name)
    if is_multimodal(config):
        notices.append("The GGUF file holds only the language model, so it takes no images.")
    return notices
