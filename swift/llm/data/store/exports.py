"""Says what decided the tokens of an exported store, and opens one only for a job that would give the same."""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import quote
from swift.llm.data.chat.conversation import Json
from swift.llm.data.chat.weights import Weigher
from swift.llm.data.readers.exported import RECORDS, ExportedFolder
from swift.llm.data.store.inputs import Inputs, read_system_prompt
from swift.llm.data.store.request import DataRequest
from swift.llm.data.store.row_store import RowStore
from swift.loss_scale import LossScale

logger = logging.getLogger(__name__)

_DIGEST = "sha256:"
_PROBE = "  Ünïcode's ﬁne,\t12345 + x_y\r\n\n中文 🙂 "  # Its tokens show how a tokenizer normalizes and splits text.
_OF_THE_LOSS = ("--loss_type", "--infonce_hard_negatives")
_ONLY_ON_READING = ("--columns", "--model_name", "--model_author")


def made_with(request: DataRequest, has_media: bool) -> dict[str, Any]:
    """What decides a row's tokens and weights, apart from its length."""
    settings, tokenizer, vision = request.settings, request.tokenizer, request.vision
    facts = {
        "--template_mode": request.row_format.template_mode,
        "the tokenizer": _digest(_tokenizer_facts(tokenizer)),
        "the number of tokens in the vocabulary": len(tokenizer),
        "--use_chat_template": settings.use_chat_template,
        "the chat template": _digest(tokenizer.chat_template) if settings.use_chat_template else None,
        "--system": read_system_prompt(settings.system),
        "--agent_template": settings.agent_template,
        "--loss_scale": settings.loss_scale,
        "the definition of --loss_scale": _digest(list(map(_scale_facts, Weigher(settings).scales))),
        "--is_binary_loss_scale": bool(settings.is_binary_loss_scale),
        **{flag: getattr(settings, flag.removeprefix("--")) or None for flag in _ONLY_ON_READING},
    }
    facts |= _pooling_facts(request)
    if has_media and vision:
        facts["the image processor"] = _digest(vision.processor.image_processor.to_dict())
        facts |= {f"the media limit {name}": value for name, value in asdict(vision.limits).items()}
        del facts["the media limit url_timeout"]
    return dict(json.loads(json.dumps(facts)))


def open_exports(request: DataRequest, inputs: Inputs) -> dict[str, tuple[RowStore, Json]]:
    """Returns each exported store with its template variables, by the file of its records."""
    opened: dict[str, tuple[RowStore, Json]] = {}
    for export in dict.fromkeys(inputs.exports):
        _refuse_differences(export, request, inputs.is_all_exported)
        _warn_of_lengths(export, request)
        export.verify()
        if flag := other_loss_flag(export, request):
            logger.warning(
                "The rows of %s are tokenized again, since they were exported with another %s.", export.path, flag
            )
            continue
        opened[str(export.fetch())] = RowStore(export.path), export.manifest.template_variables
    return opened


def other_loss_flag(export: ExportedFolder, request: DataRequest) -> str | None:
    """Names a flag of a pooling model's loss for which the export's records must be tokenized again."""
    theirs, ours = export.manifest.made_with, _pooling_facts(request)
    return next((flag for flag in _OF_THE_LOSS if theirs.get(flag) != ours.get(flag)), None)


def _refuse_differences(export: ExportedFolder, request: DataRequest, is_all_exported: bool) -> None:
    theirs, ours = export.manifest.made_with, made_with(request, export.manifest.has_media)
    for flag in _ONLY_ON_READING:  # Training need not repeat these, and may give them for its other rows.
        if ours[flag] is None or not is_all_exported:
            del ours[flag]
    names = [name for name, value in ours.items() if theirs.get(name) != value]
    for name, part in ("--loss_scale", "the definition of --loss_scale"), ("--use_chat_template", "the chat template"):
        names = [other for other in names if other != part or name not in names]
    if names := [name for name in names if export.manifest.has_media or name not in _OF_THE_LOSS]:
        differences = "; ".join(_describe(name, theirs.get(name), ours[name]) for name in names)
        raise UsageError(
            f"The rows of {export.path} were prepared for another job: {differences}. Give the export and the "
            f"training the same model and flags, or prepare the rows anew from --dataset {export.path / RECORDS}."
        )


def _warn_of_lengths(export: ExportedFolder, request: DataRequest) -> None:
    """A shorter limit is applied to the stored rows, but what the export has dropped or cut off is gone."""
    then, strategy = export.manifest, request.settings.truncation_strategy
    fits = request.max_length == then.max_length if strategy == "split" else request.max_length <= then.max_length
    if then.too_long and not (fits and strategy == then.truncation_strategy):
        logger.warning(
            "%s was exported with --max_length %d and --truncation_strategy %s, which dropped or cut %d of the rows. "
            "They stay so, though this job has %d and %s.",
            *(export.path, then.max_length, then.truncation_strategy, then.too_long, request.max_length, strategy),
        )


def _describe(name: str, theirs: object, ours: object) -> str:
    if str(ours).startswith(_DIGEST):
        return f"{name} was another"
    then, now = (
        "unset" if one is None else quote(one) if isinstance(one, str) else json.dumps(one) for one in (theirs, ours)
    )
    return f"{name} was {then}, and is now {now}"


def _pooling_facts(request: DataRequest) -> dict[str, Any]:
    if not (spec := (task := request.row_format).pooling):
        return {}
    facts: dict[str, Any] = {
        "the model's prompt": _digest([spec.prompts, spec.prompt_for(None), spec.generation_prompt])
    }
    if spec.has_classifier:
        facts["the padding token"] = request.tokenizer.pad_token
    if spec.task_type == "seq_cls":
        return facts | {"--class_names": spec.class_names, "--problem_type": spec.problem_type}
    hard_negatives = getattr(task, "infonce_hard_negatives", None)
    return facts | {"--loss_type": getattr(task, "loss_type", "infonce"), "--infonce_hard_negatives": hard_negatives}


def _tokenizer_facts(tokenizer: Any) -> list[object]:
    """These do not depend on how a release of the tokenizers library writes its files."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges") if tokenizer.is_fast else None
    ends = tokenizer.bos_token_id, tokenizer.eos_token_id
    return [tokenizer.get_vocab(), merges, ends, tokenizer.encode(_PROBE), tokenizer.split_special_tokens]


def _scale_facts(scale: LossScale) -> list[object]:
    facts = [getattr(scale, "loss_scale_map", None)]
    if type(scale).__module__ != LossScale.__module__:
        with suppress(OSError, TypeError):  # A notebook's code has no file.
            facts.append(inspect.getsource(scale.get_loss_scale))
    return facts


def _digest(facts: object) -> str:
    return _DIGEST + hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
