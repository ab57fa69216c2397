"""A model with a score head in place of its output head, as transformers' sequence classifiers have."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GenericForSequenceClassification

from swift.config.errors import UsageError
from swift.llm.model.parameters import full_shape


def scoring_class(config: Any, generating: Any) -> Any:
    """`generating` is the auto class that would load the model to generate text."""
    is_known = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not is_known and type(config) in generating._model_mapping:
        _register_generic_class(type(config), generating._model_mapping[type(config)])
    return transformers.AutoModelForSequenceClassification


def _register_generic_class(config_class: type, model_class: type) -> None:
    """Most vision-language models have no such class, so one is made as transformers makes its own."""
    family = next(base for base in model_class.__mro__[1:] if issubclass(base, transformers.PreTrainedModel))
    name = model_class.__name__.partition("For")[0] + "ForSequenceClassification"
    made = type(name, (GenericForSequenceClassification, family), {"config_class": config_class})
    transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING._extra_content[config_class] = made


def is_of_the_head(model: Any, name: str) -> bool:
    return model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")


def head_modules(model: Any, new_weights: list[str]) -> tuple[str, ...]:
    """The modules of a classifier that train in full beside an adapter: its last layers, and any that are new."""
    last = [name for name, _ in model.named_children() if name.endswith(("classifier", "score"))]
    new = [name.partition(".")[0] if is_of_the_head(model, name) else name.rpartition(".")[0] for name in new_weights]
    return tuple(dict.fromkeys([*last, *new]))


def first_values(model: Any, names: list[str], seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each new weight with its first value, which is the same under every engine."""
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if name in names and len(shape := full_shape(weight)) > 1:
            yield weight, deviation * torch.randn(shape, generator=generator)
        elif name in names:
            yield weight, torch.full(shape, 0.0 if name.endswith("bias") else 1.0)


def new_score_weight(model: Any, seed: int) -> torch.Tensor:
    """It is drawn from a generator of its own, so that it is the same under every engine."""
    if not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise UsageError(f"{type(model).__name__} has no linear layer called score, which a reward model needs.")
    return next(first_values(model, ["score.weight"], seed))[1]
