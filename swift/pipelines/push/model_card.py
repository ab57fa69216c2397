"""Writes the README of an uploaded model from what its training recorded. It names no local file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from swift.llm.hub import ID
from swift.system.files import read_json

SETTINGS = (
    *("tuner_type", "rlhf_type", "lora_rank", "lora_alpha", "target_modules", "learning_rate", "lr_scheduler_type"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_length", "seed"),
)
# Each of these task types has the hub's name for it, and the class of sentence-transformers that loads it.
_KINDS = {
    "embedding": ("sentence-similarity", "SentenceTransformer"),
    **dict.fromkeys(("reranker", "generative_reranker"), ("text-ranking", "CrossEncoder")),
}


def model_card(name: str, folder: Path, recorded: Mapping[str, Any], checkpoint: Path) -> str:
    adapter, config = _read(folder / "adapter_config.json"), _read(folder / "config.json")
    gguf = next((path.name for path in sorted(folder.glob("*.gguf"))), None)
    base = str(recorded.get("model") or adapter.get("base_model_name_or_path") or "")
    metadata: dict[str, Any] = {"library_name": "peft" if adapter else "gguf" if gguf else "transformers"}
    if ID.fullmatch(base):
        metadata["base_model"] = base
    scores = adapter.get("task_type") == "SEQ_CLS" or "Classification" in str(config.get("architectures"))
    metadata["pipeline_tag"] = "text-classification" if scores else "text-generation"
    if kind := _KINDS.get(_read(folder / "pooling.json").get("task_type", "")):
        metadata |= {"pipeline_tag": kind[0]} | ({} if adapter else {"library_name": "sentence-transformers"})
    metadata["tags"] = ["swift-lockstep", *(["lora"] if adapter else [])]
    origin = f" of {_code(base if ID.fullmatch(base) else Path(base).name)}" if base else ""
    about = f"A LoRA adapter{origin}" if adapter else f"A fine-tuned version{origin}" if base else "A model"
    if method := (config.get("quantization_config") or {}).get("quant_method"):
        about += f", quantized in the format {_code(method)}"
    parts = [f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", f"# {name.rpartition('/')[2]}"]
    parts += [
        f"{about}, uploaded by swift-lockstep.",
        "## Use",
        _block(_usage(name, folder, gguf, bool(adapter)), "sh"),
    ]
    if kind:
        parts.append(_block(f"from sentence_transformers import {kind[1]}\n\nmodel = {kind[1]}({name!r})", "python"))
    if system := recorded.get("system"):
        parts += ["It was trained with this system prompt:", _block(str(system), "text")]
    lora_only = () if recorded.get("tuner_type") != "full" else ("lora_rank", "lora_alpha", "target_modules")
    settings = {key: recorded[key] for key in SETTINGS if recorded.get(key) is not None and key not in lora_only}
    for title, values in ("Training", settings), ("Results", _results(_read(checkpoint / "trainer_state.json"))):
        if values:
            parts += [f"## {title}", _block(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "yaml")]
    return "\n\n".join(parts) + "\n"


def _usage(name: str, folder: Path, gguf: str | None, is_adapter: bool) -> str:
    download = f"hf download {name} --local-dir model"
    if (folder / "Modelfile").is_file():
        return f"{download}\nollama create my-model -f model/Modelfile\nollama run my-model"
    if gguf:
        return f"{download}\nllama-server -m model/{gguf}"
    return f"{download}\nswift infer {'--adapters' if is_adapter else '--model'} model"


def _results(state: Mapping[str, Any]) -> dict[str, Any]:
    """The last value that was logged of the loss and of each validation metric."""
    results = {key: state[key] for key in ("global_step", "epoch") if state.get(key)}
    for line in state.get("log_history", ()):
        results |= {key: value for key, value in line.items() if re.match("loss$|eval_(?!runtime|.*per_second)", key)}
    return {key: round(value, 4) for key, value in results.items() if isinstance(value, int | float)}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _block(text: str, language: str) -> str:
    """The fence is longer than any in the text, which therefore stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _code(text: object) -> str:
    return "`" + re.sub(r"[`\s]+", " ", str(text)) + "`"
