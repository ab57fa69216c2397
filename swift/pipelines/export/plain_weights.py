"""Copies the weights of a model that has no adapter, as safetensors, a file at a time."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from swift.config.errors import UsageError
from swift.llm.model.config import is_mxfp4
from swift.llm.model.loading.source import ModelSource, weight_paths
from swift.llm.model.loading.weight_files import read_files
from swift.system.files import write_json


def copy_weights(source: ModelSource, folder: Path, dtype: torch.dtype | None) -> None:
    config, count, places = source.config(), len(weight_paths(source.folder)), dict[str, str]()
    if (tokens := len(source.tokenizer())) > (
        rows := config.get_text_config().vocab_size
    ) and source.overrides.new_tokens:
        raise UsageError(f"{source.name} has weights for {rows} tokens, not {tokens}. New tokens need training.")
    mxfp4_as = (dtype or torch.bfloat16) if is_mxfp4(config) else None
    for number, tensors in enumerate(read_files(source.folder, mxfp4_as), start=1):
        name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        shard = {
            key: (one.to(dtype) if dtype and one.is_floating_point() else one).contiguous() for key, one in tensors
        }
        save_file(shard, folder / name, metadata={"format": "pt"})
        places |= dict.fromkeys(shard, name)
    if count > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    if mxfp4_as:
        del config.quantization_config
    config.dtype = dtype or config.dtype
    config.save_pretrained(folder)
