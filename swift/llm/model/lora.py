"""LoRA through PEFT's own layers."""

import logging
from collections.abc import Set
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper

from swift.config.errors import UsageError, first_line
from swift.config.train import TrainArguments
from swift.config.tuning import Part
from swift.llm.model.lora_linear import LoraLinear
from swift.llm.model.targets import check_regex, find_targets, find_whole_modules

logger = logging.getLogger(__name__)


def new_config(model: Any, args: TrainArguments, untouched: Set[Part]) -> Any:
    alpha = args.lora_alpha
    init: Any = {"true": True, "false": False}.get(args.init_weights, args.init_weights)
    whole = find_whole_modules(model, args.modules_to_save, has_new_tokens=bool(args.new_special_tokens))
    if args.target_regex:
        check_regex(model, args.target_regex, untouched)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
        target_modules=args.target_regex or find_targets(model, args.target_modules, untouched),
        modules_to_save=whole or None,
        use_dora=args.use_dora,
        use_rslora=args.use_rslora,
        init_lora_weights=init,
    )


def adapt(model: Any, config: Any, dropout: float) -> Any:
    config.lora_dropout = 0.0  # PEFT refuses any other once it adapts fused experts, so dropout is added afterwards
    if not getattr(model, "is_quantized", False):  # bitsandbytes' layers are linear too, and PEFT has its own for them.
        config._register_custom_module({torch.nn.Linear: LoraLinear})
    try:
        adapted = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UsageError(f"PEFT cannot make this adapter: {first_line(error)}") from error
    layers: list[Any] = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.cast_input_dtype_enabled = False  # autocast does that without a float32 copy of every input
        if dropout and not isinstance(layer, ParamWrapper):
            layer.lora_dropout["default"] = torch.nn.Dropout(dropout)
    if not any(isinstance(layer, ParamWrapper) for layer in layers):
        config.lora_dropout = dropout
    elif dropout:
        logger.warning("--lora_dropout does not apply to fused experts, whose adapter is added to their weights.")
    return adapted
