"""An adapter on disk, in PEFT's format, whoever wrote it."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from swift.config.errors import UsageError, first_line
from swift.llm.model.counts import full_shape

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_OLD_WEIGHTS = "adapter_model.bin"
_TOWER_WEIGHTS = "vit.safetensors"  # Where ms-swift's lora_llm keeps what it trains in full.


def read_config(folder: Path) -> Any:
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise UsageError(f"Cannot read {folder / 'adapter_config.json'}: {first_line(error)}") from None
    if not isinstance(config, peft.LoraConfig):
        raise UsageError(f"The adapter in {folder} is {config.peft_type}, and only LoRA is supported.")
    config.inference_mode = False
    return config


def read_weights(adapted: Any, folder: Path, adapter: str = "default") -> dict[str, torch.Tensor]:
    """The adapter's tensors by the model's names for them. Each must find its place, and each place its tensor."""
    saved = _load(folder)
    if empty := [key for key, tensor in saved.items() if not tensor.numel()]:
        raise UsageError(
            f"The adapter in {folder} holds {len(empty)} empty tensors, such as {empty[0]}: it was saved under "
            "ZeRO-3 without gathering the shards. Use another checkpoint."
        )
    own = adapted.state_dict(keep_vars=True)
    needed = _file_keys(adapted, own, adapter)
    places = {name: name for name in own} | needed  # Whole weights, such as a tower's, go by their own names.
    if not saved.keys() <= places.keys():  # transformers has renamed some models' modules over the years.
        config = adapted.peft_config[adapter]
        saved = convert_peft_adapter_state_dict_for_transformers(adapted, config, saved)
        saved = {key if key in places else _renamed(adapted, key): tensor for key, tensor in saved.items()}
    for key in sorted(saved.keys() | needed.keys()):
        found = tuple(saved[key].shape) if key in saved else "absent"
        expected = full_shape(own[places[key]]) if key in places else "absent"
        if found != expected:
            raise UsageError(
                f"The adapter in {folder} does not fit --model: {key} is {found} in the adapter and {expected} in the "
                "model. Give the base model that it was trained on."
            )
    return {places[key]: tensor for key, tensor in saved.items()}


def adapter_writer(adapted: Any, weights: dict[str, torch.Tensor], base_model: str) -> Callable[[Path], None]:
    """Weights that were trained in full go into the same file, from which plain PEFT loads them too."""
    keys = {name: key for key, name in _file_keys(adapted, weights).items()}
    tensors = {keys.get(name, name): tensor.contiguous() for name, tensor in weights.items()}
    config = copy.copy(adapted.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base_model, True

    def write(folder: Path) -> None:
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        config.save_pretrained(folder)

    return write


def _renamed(adapted: Any, key: str) -> str:
    """PEFT misses the renamings that transformers lists by class, as Qwen2.5-VL's."""
    rules = [
        rule for rule in get_model_conversion_mapping(adapted.get_base_model()) if isinstance(rule, WeightRenaming)
    ]
    return "base_model.model." + rename_source_key(key.removeprefix("base_model.model."), rules, [])[0]


def _file_keys(adapted: Any, tensors: dict[str, Any], adapter: str = "default") -> dict[str, str]:
    """For each key that PEFT would write, the tensor's name in the model."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    written = peft.get_peft_model_state_dict(
        adapted, state_dict=tensors, adapter_name=adapter, save_embedding_layers=False
    )
    return {key: names[id(tensor)] for key, tensor in written.items()}


def _load(folder: Path) -> dict[str, torch.Tensor]:
    main = next((folder / name for name in (ADAPTER_WEIGHTS, _OLD_WEIGHTS) if (folder / name).is_file()), None)
    if main is None:
        raise UsageError(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}.")
    tensors: dict[str, torch.Tensor] = {}
    for path in filter(Path.is_file, (folder / _TOWER_WEIGHTS, main)):
        try:
            tensors |= torch.load(path, "cpu", weights_only=True) if path.name == _OLD_WEIGHTS else load_file(path)
        except Exception as error:  # Each format's parser has errors of its own.
            raise UsageError(f"{path} is damaged: {first_line(error)}") from None
    return tensors
