"""LoRA through PEFT's own layers and files."""

import logging
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from safetensors.torch import load_file, save_file

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.model.counts import full_shape
from swift.llm.model.source import first_line
from swift.llm.model.targets import find_targets

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def add_lora(model: Any, args: TrainArguments) -> Any:
    alpha = args.lora_alpha
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
        target_modules=find_targets(model, args.target_modules),
    )
    return _adapt(model, config, args.lora_dropout)


def _adapt(model: Any, config: Any, dropout: float) -> Any:
    config.lora_dropout = 0.0  # PEFT refuses any other once it adapts fused experts, so dropout is added afterwards
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"LoRA cannot be applied: {first_line(error)} Check --target_modules.") from error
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


def load_lora(model: Any, folder: Path, dropout: float) -> Any:
    """Adds the adapter in `folder` to the model, to be trained further. Every tensor must find its place."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    config.inference_mode = False
    adapted = _adapt(model, config, dropout)
    saved = load_file(folder / ADAPTER_WEIGHTS)
    trainable = {name: parameter for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    expected = {name: full_shape(parameter) for name, parameter in _file_names(adapted, trainable).items()}
    found = {name: tuple(tensor.shape) for name, tensor in saved.items()}
    for name in sorted(expected | found):
        if expected.get(name) != found.get(name):
            raise UsageError(
                f"The adapter in {folder} does not fit --model: {name} is {found.get(name, 'absent')} in the adapter "
                f"and {expected.get(name, 'absent')} in the model."
            )
    peft.set_peft_model_state_dict(adapted, saved)
    return adapted


def save_lora(model: Any, weights: dict[str, torch.Tensor], folder: Path, base_model: str) -> None:
    save_file(_file_names(model, weights), folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = base_model, True
    config.save_pretrained(folder)
    config.inference_mode = False


def _file_names(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    return dict(peft.get_peft_model_state_dict(model, state_dict=tensors, save_embedding_layers=False))
