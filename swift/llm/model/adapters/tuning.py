"""Decides what is trained: adds the adapter, and freezes the rest."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from swift.config.choices import ModelPart
from swift.config.errors import UsageError
from swift.llm.model.adapters.files import SavedAdapter, mismatch, read_adapter, read_weights
from swift.llm.model.adapters.lora import adapt, new_config
from swift.llm.model.adapters.module_paths import PREFIX
from swift.llm.model.adapters.targets import NOTHING_TO_TRAIN
from swift.llm.model.adapters.vocabulary import vocabulary_size
from swift.llm.model.config import is_multimodal
from swift.llm.model.loading.load import Writable, empty_model, resize_vocabulary, vocabulary_rows
from swift.llm.model.loading.score_head import new_score_weight
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.parameters import is_sharded
from swift.llm.model.settings import TuningSettings
from swift.llm.model.structure import gives_scores, parts_of, peft_task_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TunedModel:
    model: Any
    saved: frozenset[str]  # A checkpoint holds these parameters.
    to_load: dict[str, torch.Tensor] = field(default_factory=dict)
    """The caller copies these adapter weights into the model, since its parameters may be sharded."""


def prepare_for(
    model: Any, source: ModelSource, folder: Path, writable: Writable = nullcontext, seed: int = 0
) -> SavedAdapter:
    """Reads an adapter, and gives the model the vocabulary that it was trained with."""
    adapter = read_adapter(model, folder)
    if gives_scores(model) and adapter.config.task_type != "SEQ_CLS":  # It was trained without this head.
        adapter.tensors[f"{PREFIX}score.weight"] = new_score_weight(model, seed)
    if source.scores or source.pooling:
        adapter.config.task_type = peft_task_of(model)
    resize_vocabulary(model, vocabulary_size(model, source, adapter), writable)
    return adapter


def tune(model: Any, settings: TuningSettings, adapter: SavedAdapter | None, fsdp: bool = False) -> TunedModel:
    frozen = settings.frozen_parts if is_multimodal(model.config) else frozenset()
    in_full: set[ModelPart] = {"vit", "aligner"} if settings.tuner_type == "lora_llm" else set()
    to_load = {}
    for module in model.modules() if settings.disable_dropout else ():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "attention_dropout", None), float):  # Attention keeps a rate, not a layer.
            module.attention_dropout = 0.0
    if settings.tuner_type != "full":
        # With lora_llm even a frozen language model gets an adapter, so that the checkpoint is still one.
        config = adapter.config if adapter else new_config(model, settings, in_full or frozen)
        if config.trainable_token_indices and (fsdp or is_sharded(model.get_input_embeddings().weight)):
            remedy = "Train it with DDP, ZeRO-1 or ZeRO-2."
            raise UsageError(f"The adapter has trainable tokens, which need a whole embedding. {remedy}")
        model = adapt(model, config, settings.lora_dropout)
        to_load = read_weights(model, adapter) if adapter else {}

    parts, saved = parts_of(model), set(to_load)
    loaded = {id(tensor) for name, tensor in model.state_dict(keep_vars=True).items() if name in to_load}
    for name, parameter in model.named_parameters():
        part = parts[parameter]
        if part in frozen and parameter.requires_grad and name in to_load:
            logger.warning("The adapter's weights in the %s are not trained, since --freeze_%s is true.", part, part)
        trainable = part not in frozen and (parameter.requires_grad or part in in_full)
        if trainable or parameter.requires_grad or id(parameter) in loaded:  # A tied weight has two names.
            saved.add(name)
        parameter.requires_grad_(trainable)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(NOTHING_TO_TRAIN)
    return TunedModel(model, frozenset(saved), to_load)


def check_adapter(source: ModelSource, folder: Path, for_vllm: bool = False) -> None:
    """Tries the adapter on a model without weights, which takes no memory."""
    rows = vocabulary_rows(model := empty_model(source))
    adapter = prepare_for(model, source, folder)
    resized = vocabulary_rows(model) != rows
    adapter.config.init_lora_weights = True  # The other ways read the weights.
    with torch.device("meta"):
        try:
            adapted = adapt(model, adapter.config, dropout=0.0)
        except UsageError as error:
            raise mismatch(folder, str(error.__cause__ or error)) from None
    read_weights(adapted, adapter)
    if for_vllm and (resized or adapter.of_another_class):
        why = "has a vocabulary of another size" if resized else "names its modules as another class of the model does"
        remedy = "Add --merge_lora true, or use --infer_backend transformers."
        raise UsageError(f"vLLM cannot load the adapter in {folder}: it {why}. {remedy}")
