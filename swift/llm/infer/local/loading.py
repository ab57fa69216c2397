"""The model with its adapters, ready to generate."""

from typing import Any

import peft
import torch

from swift.llm.infer.backends import Weights
from swift.llm.model import adapter_files
from swift.llm.model.load import grow_vocabulary, load_model, loading_options
from swift.llm.model.source import cache_bytes_a_token, usable_attention
from swift.llm.train.memory import free_bytes

_SHARE_FOR_THE_CACHE = 0.3  # Joining and shedding copy parts of it, and prompts need room to be read.


def load(weights: Weights, share: float) -> tuple[Any, int]:
    """Also returns how many tokens its cache may hold."""
    flags, source = weights.flags, weights.source
    device, dtype = torch.device("cuda:0" if weights.on_gpu else "cpu"), getattr(torch, str(flags.torch_dtype))
    options = loading_options(flags, source.config(), device, spread=weights.on_gpu and torch.cuda.device_count() > 1)
    options |= {"device_map": {"": device}} if weights.on_gpu and "device_map" not in options else {}
    model = load_model(source, dtype, usable_attention(flags.attn_impl, weights.on_gpu), **options)
    grow_vocabulary(model, source)
    room = _SHARE_FOR_THE_CACHE * free_bytes(device) * (1 if weights.on_gpu else share)
    room //= cache_bytes_a_token(model.config, dtype.itemsize)
    for adapter in weights.adapters:
        config = adapter_files.read_config(adapter.folder)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(adapter.key, config)
        else:
            model = peft.get_peft_model(model, config, adapter.key)
        model.load_state_dict(adapter_files.read_weights(model, adapter.folder, adapter.key), strict=False)
    return model.eval().requires_grad_(False), int(room)
