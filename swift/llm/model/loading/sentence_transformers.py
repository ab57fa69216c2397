"""The files in which sentence-transformers keeps a model's pooling and prompts. The library itself is not needed."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.pooling.spec import Pooling, PoolingSpec
from swift.system.files import read_json, write_json

_MODULES, _MODEL, _TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
_MODES: dict[str, Pooling] = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}


def with_modules(spec: PoolingSpec, folder: Path) -> PoolingSpec:
    """Takes over what the folder says of an embedding model."""
    if spec.task_type != "embedding" or not (folder / _MODULES).is_file():
        return spec
    try:
        paths = {one["type"].rpartition(".")[2]: one["path"] for one in json.loads((folder / _MODULES).read_bytes())}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / _MODULES} is damaged: {error}.") from None
    if "Pooling" not in paths:
        return spec
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise UsageError(f"{folder} has sentence-transformers' module {min(others)}, which is not supported.")
    pooling, model, transformer = (
        read_json(path) if path.is_file() else {}
        for path in (folder / paths["Pooling"] / "config.json", folder / _MODEL, folder / _TRANSFORMER)
    )
    prompts = {name: text for name, text in (model.get("prompts") or {}).items() if text}
    if prompts and not pooling.get("include_prompt", True):
        raise UsageError(f"{folder} leaves its prompts out of its pooling, which is not supported.")
    template_options = (transformer.get("processing_kwargs") or {}).get("chat_template") or {}
    return replace(
        spec,
        pooling=_mode(pooling, folder),
        normalize="Normalize" in paths,
        prompts=prompts,
        default_prompt_name=model.get("default_prompt_name"),
        max_length=transformer.get("max_seq_length") or spec.max_length,
        chat="message" in (transformer.get("modality_config") or ()),
        generation_prompt=bool(template_options.get("add_generation_prompt")),
    )


def write_modules(spec: PoolingSpec, config: Any, folder: Path) -> None:
    if spec.task_type != "embedding":
        return
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if spec.normalize else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / _MODULES, modules)
    write_json(folder / _MODEL, {"prompts": dict(spec.prompts), "default_prompt_name": spec.default_prompt_name})
    write_json(folder / _TRANSFORMER, {"max_seq_length": spec.max_length})
    modes = {f"pooling_mode_{name}": mode == spec.pooling for name, mode in _MODES.items()}
    (folder / paths["Pooling"]).mkdir(exist_ok=True)
    size = config.get_text_config().hidden_size
    write_json(folder / paths["Pooling"] / "config.json", {"word_embedding_dimension": size, **modes})


def _mode(pooling: dict[str, Any], folder: Path) -> Pooling:
    older = [
        name.removeprefix("pooling_mode_") for name, on in pooling.items() if name.startswith("pooling_mode_") and on
    ]
    named = pooling.get("pooling_mode") or [_MODES.get(name, name) for name in older]
    modes = [named] if isinstance(named, str) else named
    if (mode := next((mode for mode in _MODES.values() if modes == [mode]), None)) is None:
        raise UsageError(
            f"{folder} pools by {' and '.join(modes)}, and only {', '.join(_MODES.values())} are supported."
        )
    return mode
