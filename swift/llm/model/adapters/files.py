"""Reads and writes an adapter in PEFT's format, whichever program saved it."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import load_file, save_file

from swift.config.errors import UsageError, first_line
from swift.llm.model.adapters.module_paths import PREFIX, ModelPaths, moved_config, split_key
from swift.llm.model.parameters import full_shape

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_OLD_WEIGHTS = "adapter_model.bin"
_TOWER_WEIGHTS = "vit.safetensors"  # ms-swift's lora_llm keeps the fully trained weights here.
_SINGLE_EXPERT = re.compile(r"experts\.\d+\.")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass(frozen=True)
class SavedAdapter:
    """Its config and keys have been translated to the module paths of the model at hand."""

    folder: Path
    config: Any
    tensors: dict[str, torch.Tensor]
    of_another_class: bool = False  # Its paths differ from this model's by more than transformers' renaming rules.


def read_adapter(model: Any, folder: Path) -> SavedAdapter:
    """Reads an adapter for a model that has none yet."""
    config, tensors = _read_config(folder), _load(folder)
    if empty := [key for key, tensor in tensors.items() if not tensor.numel()]:
        raise UsageError(
            f"The adapter in {folder} holds {len(empty)} empty tensors, such as {empty[0]}: it was saved under "
            "ZeRO-3 without gathering the shards. Use another checkpoint."
        )
    # Beside a resized embedding, PEFT saves a module that is trained in full under two names, and loads the plain one.
    tensors = {_TRAINED_COPY.sub("", key): tensors[key] for key in sorted(tensors, key=len, reverse=True)}
    paths, parts = ModelPaths(model), {key: split_key(key) for key in tensors}
    moves = {path: new for path, _ in parts.values() if (new := paths.find(path))}
    lost = sorted(key for key, (path, _) in parts.items() if path not in moves)
    # PEFT itself fuses the weights of separate experts, and adds repeated layers.
    if config.layer_replication or any(map(_SINGLE_EXPERT.search, lost)):
        return SavedAdapter(folder, config, tensors)
    if lost:
        raise mismatch(folder, f"{lost[0]} is {tuple(tensors[lost[0]].shape)} in the adapter and absent in the model")
    moved = {PREFIX + moves[path] + rest: tensors[key] for key, (path, rest) in parts.items()}
    if len(moved) < len(tensors):
        raise UsageError(f"The adapter in {folder} holds the same weight under two names, from two layouts of a model.")
    if any(old != new for old, new in moves.items()):
        config = moved_config(config, tensors, moves, paths)
    return SavedAdapter(folder, config, moved, of_another_class=not all(map(paths.renamed, moves)))


def _read_config(folder: Path) -> Any:
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise UsageError(f"Cannot read {folder / 'adapter_config.json'}: {first_line(error)}") from None
    if not isinstance(config, peft.LoraConfig):
        raise UsageError(f"The adapter in {folder} is {config.peft_type}, and only LoRA is supported.")
    config.inference_mode = False
    if config.task_type == "FEATURE_EXTRACTION":  # It was trained on the model without its head.
        config.task_type = "CAUSAL_LM"
    return config


def read_weights(adapted: Any, adapter: SavedAdapter, name: str = "default") -> dict[str, torch.Tensor]:
    """Returns the adapter's tensors by the model's names. Any missing, extra or misshapen tensor is an error."""
    saved, own = adapter.tensors, adapted.state_dict(keep_vars=True)
    needed = _file_keys(adapted, own, name)
    # Whole weights, such as a tower's, go by their own names. PEFT may save a tied head's trainable tokens too.
    places = {key.removesuffix(f".{name}"): key for key in own} | needed
    if not saved.keys() <= places.keys():  # Older transformers had a module for each expert.
        saved = convert_peft_adapter_state_dict_for_transformers(adapted, adapted.peft_config[name], saved)
    for key in sorted(saved.keys() | needed.keys()):
        found = tuple(saved[key].shape) if key in saved else "absent"
        expected = full_shape(own[places[key]]) if key in places else "absent"
        if found != expected:
            raise mismatch(adapter.folder, f"{key} is {found} in the adapter and {expected} in the model")
    first_keys: dict[int, str] = {}
    for key, tensor in saved.items():
        first = first_keys.setdefault(id(own[places[key]]), key)
        if first != key and not torch.equal(saved[first], tensor):
            raise mismatch(adapter.folder, f"{first} and {key} differ in the adapter, and are tied in the model")
    return {places[key]: tensor for key, tensor in saved.items()}


def adapter_writer(adapted: Any, weights: dict[str, torch.Tensor], base_model: str) -> Callable[[Path], None]:
    """Weights that were trained in full go into the same file, from which plain PEFT loads them too."""
    first_names = {id(parameter): name for name, parameter in adapted.named_parameters()}
    weights = weights | {  # PEFT needs both of two modules that were trained in full and kept tied.
        name: weights[first_names[id(parameter)]].clone()
        for name, parameter in adapted.named_parameters(remove_duplicate=False)
        if ".modules_to_save." in name and name not in weights
    }
    keys = {name: key for key, name in _file_keys(adapted, weights).items()}
    tensors = {keys.get(name, name): tensor.contiguous() for name, tensor in weights.items()}
    config = copy.copy(adapted.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base_model, True

    def write(folder: Path) -> None:
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        config.save_pretrained(folder)

    return write


def mismatch(folder: Path, problem: str, wanted: str = "the base model") -> UsageError:
    remedy = f"Give {wanted} that it was trained with."
    return UsageError(f"The adapter in {folder} does not fit --model: {problem.rstrip('.')}. {remedy}")


def _file_keys(adapted: Any, tensors: dict[str, Any], adapter: str = "default") -> dict[str, str]:
    """Maps each key that PEFT would write to the tensor's name in the model."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    written = peft.get_peft_model_state_dict(adapted, tensors, adapter_name=adapter, save_embedding_layers=False)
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
