"""Decides what is trained: adds the adapter, and freezes the rest."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.config.tuning import Part
from swift.llm.model import adapter_files
from swift.llm.model.load import empty_model
from swift.llm.model.lora import adapt, new_config
from swift.llm.model.parts import parts_of
from swift.llm.model.source import ModelSource, is_multimodal
from swift.llm.model.targets import NOTHING_TO_TRAIN

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuned:
    model: Any
    saved: frozenset[str]
    """The parameters that a checkpoint holds."""
    to_load: dict[str, torch.Tensor] = field(default_factory=dict)
    """An adapter's values. The caller writes them, since their places may be sharded."""


def tune(model: Any, args: TrainArguments, adapter: Path | None) -> Tuned:
    frozen = args.frozen_parts if is_multimodal(model.config) else frozenset()
    in_full: set[Part] = {"vit", "aligner"} if args.tuner_type == "lora_llm" else set()
    to_load = {}
    if args.tuner_type != "full":
        # With lora_llm a frozen language model still gets its adapter, which keeps the checkpoint one.
        untouched = in_full or frozen
        config = adapter_files.read_config(adapter) if adapter else new_config(model, args, untouched)
        model = adapt(model, config, args.lora_dropout)
        to_load = adapter_files.read_weights(model, adapter) if adapter else {}

    parts, saved = parts_of(model), set(to_load)
    for name, parameter in model.named_parameters():
        part = parts[parameter]
        if part in frozen and parameter.requires_grad and name in to_load:
            logger.warning(
                "The adapter's weights in the %s are kept as they are, since --freeze_%s is true.", part, part
            )
        trainable = part not in frozen and (parameter.requires_grad or part in in_full)
        if trainable or parameter.requires_grad:
            saved.add(name)
        parameter.requires_grad_(trainable)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(NOTHING_TO_TRAIN)
    return Tuned(model, frozenset(saved), to_load)


def check_adapter(source: ModelSource, adapter: Path) -> None:
    """Tries the adapter on a model without weights, which takes no memory."""
    config = adapter_files.read_config(adapter)
    config.init_lora_weights = True  # The other ways read the weights.
    with torch.device("meta"):
        try:
            adapted = adapt(empty_model(source), config, dropout=0.0)
        except UsageError as error:
            raise UsageError(f"The adapter in {adapter} does not fit --model: {error.__cause__ or error}") from None
    adapter_files.read_weights(adapted, adapter)
