"""FP8, GPTQ and AWQ through llm-compressor, written in the format of compressed-tensors."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.offload import remove_dispatch
from compressed_tensors.utils import patch_attr
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import linearize_moe, repack_moe
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from torch.utils.data import DataLoader

from swift.llm.model.structure import language_layers
from swift.llm.quantization.layers import LayerChoice
from swift.llm.quantization.scheme import Scheme
from swift.llm.quantization.smoothing import safe_mappings

_EXPERT_LAYER = re.compile(r"(experts\.\d+\.)(\w+)")


def compress(
    model: Any,
    tokenizer: Any,
    scheme: Scheme,
    choice: LayerChoice,
    calibration: list[dict[str, Any]],
    layer_done: Callable[[], None],
) -> Any:
    """Quantizes a model on the CPU in place, one layer at a time, on a GPU if there is one.

    Returns the `ModelCompressor` that describes the result.
    """
    linearize_moe(model)
    layers = language_layers(model)
    ignored = [*choice.unquantized, *(rf"re:{re.escape(name)}\." for name in choice.unquantized_experts)]
    quantizer = GPTQModifier if scheme.method == "gptq" else QuantizationModifier
    recipe = [quantizer(config_groups={"group_0": scheme.config_group()}, ignore=ignored)]
    if scheme.method == "awq":
        recipe.insert(0, AWQModifier(mappings=safe_mappings(model, calibration[-1]["input_ids"])))
    with nullcontext() if torch.cuda.is_available() else _without_pinned_memory():
        oneshot(
            model,
            processor=tokenizer,
            recipe=[*recipe, _reporting(layers, layer_done)],
            dataset=DataLoader(calibration, batch_size=None) if calibration else None,  # type: ignore[arg-type]
            pipeline="sequential" if calibration else "datafree",
            sequential_targets=[name for name, module in model.named_modules() if module in layers],
            trust_remote_code_model=True,  # It reads only the config again, whose code has run if it has any.
        )
    remove_dispatch(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    # The library lists layers by their names in the files, as vLLM needs. transformers goes by the modules' names.
    config = compressor.quantization_config
    config.ignore = list(dict.fromkeys([*config.ignore, *choice.unquantized]))
    compressor.compress_model(model)
    if choice.unquantized_experts:
        remove_dispatch(repack_moe(model))
    for name in choice.unquantized_experts:  # The library adds this empty parameter, which no loader knows.
        model.get_submodule(name).novices = None
    return compressor


def write_compressed(
    model: Any, compressor: Any, choice: LayerChoice, folder: Path, dtype: torch.dtype, shard_bytes: int
) -> None:
    """`dtype` is that of the scales and of the weights that are not quantized."""
    computed_in = model.dtype
    for weight in model.parameters():
        if weight.dtype == computed_in:
            weight.data = weight.data.to(dtype)
    state = {_as_in_files(name, choice.expert_names): tensor for name, tensor in model.state_dict().items()}
    # llm-compressor's own save_pretrained would copy the source's config.json, without what the flags changed.
    type(model).save_pretrained(model, folder, state_dict=state, max_shard_size=shard_bytes)
    for config in (model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
    model.config.save_pretrained(folder)
    compressor.update_config(folder)


def _without_pinned_memory() -> Any:
    """llm-compressor's AWQ pins its activations, which raises where there is no GPU."""
    return patch_attr(IntermediatesCache, "pin_memory", lambda *_: None)


def _as_in_files(name: str, expert_names: Mapping[str, str]) -> str:
    return _EXPERT_LAYER.sub(lambda found: found[1] + expert_names.get(found[2], found[2]), name)


def _reporting(layers: list[torch.nn.Module], layer_done: Callable[[], None]) -> Any:
    class Reporting(Modifier):  # type: ignore[misc]
        def on_initialize(self, state: Any, **_: Any) -> bool:
            return True

        def on_sequential_epoch_end(self, state: Any, event: Any, modules: list[torch.nn.Module], **_: Any) -> None:
            for _layer in {*modules} & {*layers}:
                layer_done()

    return Reporting()
