"""Tells a vision-language model's language model, towers and projector apart, by how it is built."""

import inspect
import re
from typing import Any

import torch
from transformers import PreTrainedModel

from swift.config.choices import ModelPart
from swift.llm.model.config import is_classifier, is_multimodal

_PROJECTOR = re.compile("merger|projector|connector")


def base_of(model: Any) -> Any:
    """Returns the transformers model without PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def attending_model(base: Any) -> Any:
    """The model whose attention runs over the rows. A vision tower keeps its own."""
    return base.get_decoder() if is_multimodal(base.config) else base


def why_rows_need_padding(base: Any, with_media: bool) -> str | None:
    """Finds what a short trial could miss, such as state that leaks faintly between rows, or a mask of long rows."""
    model = attending_model(base)
    config = model.config.get_text_config(decoder=True)
    takes_types = any("token_type_ids" in inspect.signature(one.forward).parameters for one in (base, base.base_model))
    if with_media and (takes_types or getattr(config, "use_bidirectional_attention", None)):
        return "an image's tokens attend to each other in both directions"
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(other)} layers"
    if getattr(model, "_is_stateful", False) or any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        return "it has recurrent or convolutional layers"
    return None if model.is_backend_compatible() else "its attention cannot be replaced"


def has_device_map(model: Any) -> bool:
    """Tells whether the layers lie on several devices, between which accelerate's hooks move tensors."""
    return hasattr(base_of(model), "_hf_hook")


def head_of(base: Any) -> Any:
    """The output head, or a reward model's score head."""
    return base.get_output_embeddings() or getattr(base, "score", None)


def gives_scores(base: Any) -> bool:
    return base.get_output_embeddings() is None and hasattr(base, "score")


def peft_task_of(base: Any) -> str:
    if gives_scores(base) or is_classifier([type(base).__name__]):
        return "SEQ_CLS"
    return "CAUSAL_LM" if base.get_output_embeddings() is not None or base.can_generate() else "FEATURE_EXTRACTION"


def parts_of(model: Any) -> dict[torch.nn.Module | torch.Tensor, ModelPart]:
    """Maps each module and parameter to its part of the model. A text model is all `llm`."""
    parts: dict[torch.nn.Module | torch.Tensor, ModelPart] = {}

    def assign(module: torch.nn.Module, part: ModelPart) -> None:
        parts.update(dict.fromkeys((*module.modules(), *module.parameters()), part))

    assign(model, "llm")
    base = base_of(model)
    if not is_multimodal(base.config):
        return parts
    language = [module for module in (base.get_decoder(), head_of(base)) if module is not None]
    assign(base, "aligner")
    for module in language:
        assign(module, "llm")
    for tower in _towers(base):
        assign(tower, "vit")
        for name, child in tower.named_children():
            if _PROJECTOR.search(name):
                assign(child, "aligner")
    return parts


def _towers(base: Any) -> list[torch.nn.Module]:
    """Finds the submodels that take no tokens."""
    embedding = base.get_input_embeddings()
    models = [base.get_encoder("image"), *(module for module in base.modules() if isinstance(module, PreTrainedModel))]
    return [model for model in dict.fromkeys(models) if all(module is not embedding for module in model.modules())]


def layers_of(base: Any) -> list[torch.nn.Module]:
    """Returns the outermost repeated blocks of the language model and of the towers."""
    names = {name for module in base.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def find(module: torch.nn.Module, in_list: bool) -> list[torch.nn.Module]:
        # FSDP2 gives each layer a subclass of its own class.
        if in_list and (any(kind.__name__ in names for kind in type(module).__mro__) or not names):
            return [module]
        return [layer for child in module.children() for layer in find(child, isinstance(module, torch.nn.ModuleList))]

    return find(base, in_list=False)


def language_layers(base: Any) -> list[torch.nn.Module]:
    parts = parts_of(base)
    return [layer for layer in layers_of(base) if parts[layer] == "llm"]
