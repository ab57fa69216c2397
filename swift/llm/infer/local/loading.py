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
_FEW_ROWS = range(2, 129)


class _WeightFirstLinear(torch.nn.Linear):
    """With the few rows of a decoding step, MKL multiplies up to twice as fast when the weight is on the left."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[:-1].numel() not in _FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ input.reshape(-1, input.shape[-1]).T).T.contiguous()
        return (output if self.bias is None else output.add_(self.bias)).view(*input.shape[:-1], -1)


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
    for module in model.modules() if not weights.on_gpu and dtype == torch.float32 else ():
        if type(module) is torch.nn.Linear:
            module.__class__ = _WeightFirstLinear
    return model.eval().requires_grad_(False), int(room)
