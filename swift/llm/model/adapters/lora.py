"""Builds a LoRA config from the flags, and applies it with PEFT."""

import logging
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper

from swift.config.choices import ModelPart
from swift.config.errors import UsageError, first_line
from swift.llm.model.adapters import targets
from swift.llm.model.adapters.lora_linear import LoraLinear
from swift.llm.model.settings import TuningSettings
from swift.llm.model.structure import peft_task_of

logger = logging.getLogger(__name__)


def new_config(model: Any, settings: TuningSettings, frozen: Set[ModelPart]) -> Any:
    alpha: Any = int(settings.lora_alpha) if settings.lora_alpha.is_integer() else settings.lora_alpha
    init: Any = {"true": True, "false": False}.get(settings.init_weights, settings.init_weights)
    whole = targets.find_whole_modules(model, settings.modules_to_save, bool(settings.new_special_tokens))
    if settings.target_regex:
        found = targets.find_regex_targets(model, settings.target_regex, frozen)
    else:
        found = targets.find_targets(model, settings.target_modules, frozen)
    doubled = [rf".*\.{targets.GATE_UP}"] if found.doubles_rank else []
    config = peft.LoraConfig(
        task_type=peft_task_of(model),
        r=settings.lora_rank,
        lora_alpha=alpha,
        target_modules=found.modules,
        target_parameters=found.parameters or None,
        rank_pattern=dict.fromkeys(doubled, 2 * settings.lora_rank),
        alpha_pattern=dict.fromkeys(doubled, 2 * alpha),
        modules_to_save=whole or None,
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
        init_lora_weights=init,
    )
    needs_a_module = settings.use_dora or init not in (True, False, "gaussian")
    if needs_a_module and targets.parameters_of(config, model):
        flag = "--use_dora" if settings.use_dora else f"--init_weights {init}"
        raise UsageError(
            f"{flag} does not work on fused experts. Leave it out, or give --target_modules that name no expert's "
            "weight, such as q_proj k_proj v_proj o_proj."
        )
    return config


def adapt(model: Any, config: Any, dropout: float) -> Any:
    config.lora_dropout = 0.0  # PEFT refuses dropout on fused experts, so it is added afterwards.
    if not getattr(model, "is_quantized", False):  # bitsandbytes' layers are linear too, and PEFT has its own for them.
        config._register_custom_module({torch.nn.Linear: LoraLinear})
    has_paths = not isinstance(config.target_modules, str) and any("." in name for name in config.target_modules or ())
    keeps_paths = has_paths and targets.fused_weights(dict(model.named_modules()))
    try:
        adapted: Any = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UsageError(f"PEFT cannot make this adapter: {first_line(error)}") from error
    if keeps_paths:  # PEFT shortens them to endings, which it would read as the experts' when it loads the adapter.
        config.target_modules = set(adapted.base_model.targeted_module_names)
    layers: list[Any] = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.cast_input_dtype_enabled = False  # Autocast casts without a float32 copy of every input.
        if dropout and not isinstance(layer, ParamWrapper):
            layer.lora_dropout["default"] = torch.nn.Dropout(dropout)
    if not any(isinstance(layer, ParamWrapper) for layer in layers):
        config.lora_dropout = dropout
    elif dropout:
        logger.warning("--lora_dropout does not apply to fused experts, whose adapter is added to their weights.")
    return adapted


@contextmanager
def adapter_turned_off(adapted: Any) -> Iterator[None]:
    """PEFT's own `disable_adapter` also changes which weights require gradients, on which the engines rely."""
    layers = [module for module in adapted.modules() if hasattr(module, "_disable_adapters")]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
