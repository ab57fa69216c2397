"""LoRA through PEFT's own layers and files."""

from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.model.counts import full_shape
from swift.llm.model.source import first_line

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def add_lora(model: Any, args: TrainArguments) -> Any:
    alpha = args.lora_alpha
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
        lora_dropout=args.lora_dropout,
        target_modules=_targets(model, args.target_modules),
    )
    return _adapt(model, config)


def _targets(model: Any, wanted: tuple[str, ...]) -> str | list[str]:
    if wanted == ("all-linear",):
        return "all-linear"
    modules = dict(model.named_modules())
    head = model.get_output_embeddings()
    linear = {name for name, module in modules.items() if _is_linear(module) and module is not head}
    for target in wanted:
        # PEFT only objects when no name at all matches, so one typo among several would pass.
        if target != "all-linear" and not any(f".{name}".endswith(f".{target}") for name in modules):
            endings = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UsageError(f"--target_modules {target} matches no module. The linear layers end in: {endings}.")
    return sorted({*wanted, *(linear if "all-linear" in wanted else ())} - {"all-linear"})


def _is_linear(module: torch.nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, torch.nn.Linear | Conv1D)


def _adapt(model: Any, config: Any) -> Any:
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"LoRA cannot be applied: {first_line(error)} Check --target_modules.") from error
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            # Autocast does this without a float32 copy of every input.
            module.cast_input_dtype_enabled = False  # type: ignore[attr-defined]
    return adapted


def load_lora(model: Any, folder: Path) -> Any:
    """Adds the adapter in `folder` to the model, to be trained further. Every tensor must find its place."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    config.inference_mode = False
    adapted = _adapt(model, config)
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
