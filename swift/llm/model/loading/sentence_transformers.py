"""The files in which sentence-transformers keeps a model's pooling and prompts. The library itself is not needed."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.pooling.spec import Pooling, PoolingSpec
from swift.llm.model.loading.pair_template import PairTemplate
from swift.system.files import read_json, write_json

_MODULES, _MODEL, _TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
_MODES: dict[str, Pooling] = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
# Each task has the model's output that is read, and the name under which the next module finds it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}


def with_modules(spec: PoolingSpec, folder: Path, tokenizer: Any, limit: int | None) -> PoolingSpec:
    """Takes over what the folder says of a model of this kind. Newer releases keep the `limit` in the tokenizer."""
    if not (folder / _MODULES).is_file():
        return spec
    try:
        paths = {one["type"].rpartition(".")[2]: one["path"] for one in json.loads((folder / _MODULES).read_bytes())}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / _MODULES} is damaged: {error}.") from None
    model, transformer = _read(folder / _MODEL), _read(folder / _TRANSFORMER)
    embeds, is_cross_encoder = spec.task_type == "embedding", model.get("model_type") == "CrossEncoder"
    if embeds == is_cross_encoder or (embeds and "Pooling" not in paths):
        return spec
    if others := paths.keys() - {"Transformer", *(("Pooling", "Normalize") if embeds else ("LogitScore",))}:
        raise UsageError(f"{folder} has sentence-transformers' module {min(others)}, which is not supported.")
    if transformer.get("do_lower_case") and tokenizer.encode("A") != tokenizer.encode("a"):
        raise UsageError(f"{folder} sets do_lower_case for a tokenizer that keeps the case, which is not supported.")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    spec = replace(
        spec,
        prompts=prompts if any(prompts.values()) else {},
        default_prompt_name=name if prompts.get(name := model.get("default_prompt_name")) else None,
        max_length=transformer.get("max_seq_length") or limit,
        chat=spec.task_type == "generative_reranker" or "message" in (transformer.get("modality_config") or ()),
    )
    if embeds:
        pooling = _read(folder / paths["Pooling"] / "config.json")
        if spec.prompts and not pooling.get("include_prompt", True):
            raise UsageError(f"{folder} leaves its prompts out of its pooling, which is not supported.")
        options = (transformer.get("processing_kwargs") or {}).get("chat_template") or {}
        opens_answer = bool(options.get("add_generation_prompt"))
        mode = _mode(pooling, folder)
        return replace(spec, pooling=mode, normalize="Normalize" in paths, generation_prompt=opens_answer)
    if spec.task_type == "generative_reranker" and "LogitScore" in paths:
        score = _read(folder / paths["LogitScore"] / "config.json")
        if score.get("false_token_id") is None:
            raise UsageError(f"{folder} scores by one token's logit, and a generative reranker needs two tokens.")
        return replace(spec, answer_ids=(score["true_token_id"], score["false_token_id"]))
    return spec


def write_modules(spec: PoolingSpec, config: Any, processor: Any, folder: Path) -> None:
    """An embedding model loads as a `SentenceTransformer`, and any other as a `CrossEncoder`."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(_later_modules(spec, config).items(), start=1):
        path = f"{index}_{kind.rpartition('.')[2]}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{kind}"})
        if settings:
            write_json(folder / path / "config.json", settings)
    write_json(folder / _MODULES, modules)
    write_json(folder / _TRANSFORMER, _transformer(spec, config, processor))
    # Where these two names are missing, the library would use no prompt at all.
    sides = {"query": spec.prompt_for("query"), "document": spec.prompt_for("document")}
    prompts = {name: text for name, text in sides.items() if text and spec.task_type == "embedding"} | {**spec.prompts}
    model = {"model_type": "SentenceTransformer", "prompts": prompts, "default_prompt_name": spec.default_prompt_name}
    if spec.task_type != "embedding":
        model |= {"model_type": "CrossEncoder", "activation_fn": f"torch.nn.{'Sigmoid' if spec.ranks else 'Identity'}"}
    write_json(folder / _MODEL, model)


def _later_modules(spec: PoolingSpec, config: Any) -> dict[str, dict[str, Any]]:
    """The older names are the ones that every release knows."""
    if spec.task_type == "generative_reranker":
        yes, no = spec.answer_ids
        return {"cross_encoder.modules.logit_score.LogitScore": {"true_token_id": yes, "false_token_id": no}}
    if spec.has_classifier:
        return {}
    modes = {f"pooling_mode_{name}": mode == spec.pooling for name, mode in _MODES.items()}
    pooling = {"word_embedding_dimension": config.get_text_config().hidden_size, **modes}
    return {"models.Pooling": pooling} | ({"models.Normalize": {}} if spec.normalize else {})


def _transformer(spec: PoolingSpec, config: Any, processor: Any) -> dict[str, Any]:
    """An embedding model of plain text gets none of the settings that older releases would refuse."""
    settings: dict[str, Any] = {"max_seq_length": spec.max_length}
    tokenizer, task = getattr(processor, "tokenizer", processor), "feature-extraction"
    if spec.has_classifier:  # An adapter is loaded with its base model's config.
        padding = {"pad_token_id": tokenizer.pad_token_id}
        own = padding if config.get_text_config() is config else {"text_config": padding}
        task, settings["config_kwargs"] = "sequence-classification", {"num_labels": config.num_labels, **own}
    elif spec.task_type == "generative_reranker":
        task = "text-generation" if tokenizer is processor else "any-to-any"
    if spec.task_type != "embedding":
        settings["transformer_task"] = task
    if spec.chat:
        template, (output, settings["module_output_name"]) = PairTemplate(spec, processor), _OUTPUTS[task]
        call = {"method": "forward", "method_output_name": output}
        message = call | {"format": "structured" if template.sees_media else "flat"}
        kinds = ("text", "image", "video") if template.sees_media else ("text",)
        settings["modality_config"] = dict.fromkeys(kinds, call) | {"message": message}
        settings["processing_kwargs"] = {"chat_template": template.options()}
    return settings


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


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
