"""Reads a `PoolingSpec` from a model's files, whoever wrote them, and writes one beside a checkpoint's weights."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from swift.config.errors import UsageError
from swift.config.pooling.spec import PoolingSpec, PoolingType, ProblemType
from swift.llm.model.config import context_length, is_classifier, is_encoder, is_multimodal
from swift.llm.model.loading import sentence_transformers
from swift.llm.model.loading.source import ModelSource
from swift.system.files import read_json, write_json

POOLING = "pooling.json"
FORMAT_VERSION = 1
_NO_LIMIT = 100_000  # A tokenizer without a limit states a huge one.


def saved_spec(folder: Path) -> PoolingSpec | None:
    if not (path := folder / POOLING).is_file():
        return None
    saved = read_json(path)
    if (version := saved.pop("format_version", 0)) > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}. Upgrade swift-lockstep to read it.")
    fields: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in saved.items()}
    try:
        return PoolingSpec(**fields)
    except TypeError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def write_spec(spec: PoolingSpec, config: Any, folder: Path, processor: Any) -> None:
    """Call it once the `processor`, which may be a tokenizer, has been saved in the folder."""
    write_json(folder / POOLING, {"format_version": FORMAT_VERSION, **asdict(spec)})
    sentence_transformers.write_modules(spec, config, processor, folder)
    # Padding on the left would move a text's positions.
    own = {"padding_side": "right"} | ({"model_max_length": spec.max_length} if spec.max_length else {})
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | own)


def find_spec(
    source: ModelSource,
    task_type: PoolingType,
    weights: Path | None = None,
    use_chat_template: bool | None = None,
    answers: tuple[str, str] | None = None,
) -> PoolingSpec:
    """`weights` is an adapter or a checkpoint of the model. `answers` are a generative reranker's two tokens."""
    config = source.config()
    tokenizer = (
        processor.tokenizer if is_multimodal(config) and (processor := source.processor()) else source.tokenizer()
    )
    saved = (saved_spec(folder) for folder in (weights, source.folder) if folder)
    spec = next((one for one in saved if one and one.task_type == task_type), None)
    spec = spec or _of_model(source, config, tokenizer, task_type)
    if task_type == "generative_reranker":
        if spec.is_encoder or use_chat_template is False:
            raise UsageError("A generative reranker is a decoder that is asked in a chat. Use --task_type reranker.")
        if answers or not spec.answer_ids:
            spec = replace(spec, answer_ids=tuple(_one_token(tokenizer, word) for word in answers or ("yes", "no")))
    elif use_chat_template is not None and not spec.is_encoder:
        spec = replace(spec, chat=use_chat_template)
    return spec


def _of_model(source: ModelSource, config: Any, tokenizer: Any, task_type: PoolingType) -> PoolingSpec:
    if config.is_encoder_decoder:
        raise UsageError(f"{source.name} has an encoder and a decoder, and --task_type {task_type} takes only one.")
    encoder, limit = is_encoder(config), tokenizer.model_max_length
    limit = min(limit, context_length(config) or limit) if limit < _NO_LIMIT else None
    # An embedding model reads one text at a time, whose tokens are of one type even if it spells out a separator.
    has_types = encoder and task_type != "embedding" and 1 in tokenizer("a", "b").get("token_type_ids", ())
    spec = PoolingSpec(
        task_type=task_type,
        is_encoder=encoder,
        chat=task_type == "generative_reranker" or (not encoder and bool(tokenizer.chat_template)),
        max_length=limit if encoder else None,
        separator=tokenizer.sep_token_id if has_types else None,
        pooling="mean" if encoder and task_type == "embedding" else "lasttoken",
    )
    if task_type == "seq_cls" and is_classifier(config.architectures):
        names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
        usual: ProblemType = "regression" if len(names) == 1 else "single_label_classification"
        spec = replace(spec, class_names=names, problem_type=config.problem_type or usual)
    return sentence_transformers.with_modules(spec, source.folder, tokenizer, limit)


def _one_token(tokenizer: Any, word: str) -> int:
    known = tokenizer.get_vocab()
    if len(ids := [known[word]] if word in known else tokenizer.encode(word, add_special_tokens=False)) != 1:
        raise UsageError(
            f"{json.dumps(word)} is {len(ids)} tokens for this model, and a reranker's answer must be one. "
            "Set GENERATIVE_RERANKER_POSITIVE_TOKEN and GENERATIVE_RERANKER_NEGATIVE_TOKEN."
        )
    return int(ids[0])
