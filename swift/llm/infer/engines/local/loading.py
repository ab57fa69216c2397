"""Loads the model and its adapters for inference."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import ParamWrapper

from swift.config.errors import UsageError, first_line
from swift.llm.infer.engines.backends import EngineModel
from swift.llm.infer.engines.local.attention import use_grouped_decoding
from swift.llm.model.adapters.files import read_weights
from swift.llm.model.adapters.tuning import prepare_for
from swift.llm.model.config import kv_cache_bytes_per_token, usable_attention
from swift.llm.model.loading.load import grow_vocabulary, load_model, loading_options, vocabulary_rows
from swift.llm.model.structure import base_of
from swift.llm.parallel.device_memory import free_bytes

_KV_CACHE_SHARE = 0.3  # Merging and shrinking batches copies parts of the KV cache, and prefill needs memory too.
_FEW_ROWS = range(2, 129)


class WeightFirstLinear(torch.nn.Linear):
    """With the few rows of a decoding step, MKL multiplies up to twice as fast when the weight is on the left."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[:-1].numel() not in _FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ input.reshape(-1, input.shape[-1]).T).T.contiguous()
        return (output if self.bias is None else output.add_(self.bias)).view(*input.shape[:-1], -1)


class AdapterSwitch:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._active: str | None = None

    def using(self, adapter: str | None) -> AbstractContextManager[Any]:
        model = self._model
        if adapter is None:
            return model.disable_adapter() if model is not base_of(model) else nullcontext()
        if adapter != self._active:
            model.set_adapter(adapter, inference_mode=True)
            self._active = adapter
        return nullcontext()


def load(weights: EngineModel, share: float) -> tuple[Any, int]:
    """Returns the model, and the number of tokens that its KV cache may hold."""
    settings, source = weights.load, weights.source
    device, dtype = torch.device("cuda:0" if weights.on_gpu else "cpu"), getattr(torch, str(settings.torch_dtype))
    spread = weights.on_gpu and torch.cuda.device_count() > 1
    options = loading_options(settings, source.config(), device, spread=spread)
    options |= {"device_map": {"": device}} if weights.on_gpu and "device_map" not in options else {}
    # An adapter is added to the experts' weights, so MXFP4 is dequantized for it as it is in training.
    options["to_train"] = weights.is_trained or any(one.config.get("target_parameters") for one in weights.adapters)
    if source.pooling and source.pooling.has_classifier and weights.adapters:
        options["to_train"] = True  # The adapter's head may have other classes than the base model's.
    model = load_model(source, dtype, usable_attention(settings.attn_impl, weights.on_gpu), **options)
    grow_vocabulary(model, source)
    if weights.is_trained:
        use_grouped_decoding(model)
    capacity = kv_capacity(model, weights, share)
    model = with_adapters(model, weights)
    if [adapter.name for adapter in weights.adapters] == [None]:
        _merge_into_experts(model)
    for module in model.modules() if not weights.on_gpu and dtype == torch.float32 else ():
        if type(module) is torch.nn.Linear:
            module.__class__ = WeightFirstLinear
    return model.eval().requires_grad_(False), capacity


def kv_capacity(model: Any, weights: EngineModel, share: float) -> int:
    """The number of tokens that the KV cache may hold, from the memory that is free now."""
    device, dtype = torch.device("cuda:0" if weights.on_gpu else "cpu"), getattr(torch, str(weights.load.torch_dtype))
    room = _KV_CACHE_SHARE * free_bytes(device) * (1 if weights.on_gpu else share)
    return int(room // kv_cache_bytes_per_token(model.config, dtype.itemsize))


def with_adapters(model: Any, weights: EngineModel) -> Any:
    is_alone, rows = [adapter.name for adapter in weights.adapters] == [None], vocabulary_rows(model)
    saved = {}
    for adapter in weights.adapters:
        saved[adapter.key] = prepare_for(model, weights.source, adapter.folder)
        if vocabulary_rows(model) != rows and not is_alone:
            raise UsageError(
                f"The adapter in {adapter.folder} has a vocabulary of another size, so it cannot share a model. "
                "Serve it alone, unnamed."
            )
    for key, own in saved.items():
        try:
            if isinstance(model, peft.PeftModel):
                model.add_adapter(key, own.config)
            else:
                model = peft.get_peft_model(model, own.config, key)
        except ValueError as error:
            raise UsageError(f"PEFT cannot add the adapter in {own.folder}: {first_line(error)}") from None
        model.load_state_dict(read_weights(model, own, key), strict=False)
    return model


def _merge_into_experts(module: torch.nn.Module) -> None:
    """PEFT would add the adapter to every expert's weights again for each token."""
    for name, child in list(module.named_children()):
        if isinstance(child, ParamWrapper):
            setattr(module, name, child.unload_and_optionally_merge_module(True, False, None))
        else:
            _merge_into_experts(child)
