"""Merges an adapter into its base model's files, one tensor at a time. The model itself is never loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from swift.config.errors import UsageError, first_line
from swift.llm.model.adapters.files import mismatch, read_weights
from swift.llm.model.adapters.tuning import prepare_for
from swift.llm.model.config import is_mxfp4
from swift.llm.model.loading.load import empty_model, resize_vocabulary, vocabulary_rows
from swift.llm.model.loading.score_head import is_of_the_head
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.loading.weight_files import read_files
from swift.system.files import write_json

_PEFT_PARTS = ("base_model.model.", ".base_layer", ".modules_to_save.default", ".token_adapter")


class Merger:
    """Runs PEFT's own merge on a meta-device model that is given one weight at a time."""

    def __init__(self, source: ModelSource, adapter: Path, dtype: torch.dtype | None) -> None:
        self._source, self._dtype, self._base = source, dtype, empty_model(source)
        saved = prepare_for(self._base, source, adapter)
        self._shapes, rules = self._base.state_dict(), get_model_conversion_mapping(self._base)
        self._rules = (
            [rule for rule in rules if isinstance(rule, WeightRenaming)],
            [rule for rule in rules if isinstance(rule, WeightConverter)],
        )
        config = saved.config
        if config.lora_bias or config.layer_replication:
            raise UsageError(f"The adapter in {adapter} has lora_bias or repeated layers. Merge it with PEFT.")
        self._init, config.init_lora_weights = str(config.init_lora_weights), True
        with torch.device("meta"):
            resize_vocabulary(model := empty_model(source), vocabulary_rows(self._base))
            try:
                adapted = peft.get_peft_model(model, config)
            except ValueError as error:
                raise mismatch(adapter, first_line(error)) from None
        own = adapted.state_dict(keep_vars=True)
        values = {id(own[name]): value.float() for name, value in read_weights(adapted, saved).items()}
        trained = {name: values[id(place)] for name, place in own.items() if id(place) in values}
        adapted.load_state_dict(trained, strict=False, assign=True)
        self._whole = {_base_name(name): value for name, value in trained.items() if _base_name(name) in self._shapes}
        self._layers: dict[str, Any] = {}
        self._tokens: dict[str, Any] = {}
        for name, layer in adapted.named_modules():
            weight = f"{_base_name(name)}.{layer.parameter_name if isinstance(layer, ParamWrapper) else 'weight'}"
            if isinstance(layer, LoraLayer):
                self._layers[weight] = layer
            elif isinstance(layer, TrainableTokensLayer):
                self._tokens[weight] = layer.token_indices["default"], layer.trainable_tokens_delta["default"].data
        names = {module: f"{name}.weight" for name, module in self._base.named_modules()}
        embedding, head = self._base.get_input_embeddings(), self._base.get_output_embeddings()
        self._ends, self._generates = (names[embedding], names[head or embedding]), head is not None
        is_tied = self._generates and embedding.weight is head.weight
        self._adapted = self._layers.keys() | self._whole.keys() | self._tokens.keys()
        self._unties = is_tied and not self._adapted.isdisjoint(self._ends)
        self._by_token = {*self._ends, self._ends[1].removesuffix("weight") + "bias"}
        # The base model's files may have no such head or pooler.
        new = (name for name in self._whole if is_of_the_head(self._base, name) or "pooler." in name)
        self._new = [] if self._generates else list(new)
        self._deltas: dict[str, torch.Tensor] = {}
        self._done: set[str] = set()

    def write(self, folder: Path, shard_bytes: int) -> None:
        places, total = dict[str, int](), 0
        for number, shard in enumerate(self._shards(shard_bytes), start=1):
            save_file(shard, folder / f"{number}", metadata={"format": "pt"})
            places |= dict.fromkeys(shard, number)
            total += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
        is_headless = self._base.base_model is self._base  # It never uses its pooler, which the files may lack.
        if left := sorted(name for name in self._adapted - self._done if not (is_headless and "pooler." in name)):
            raise UsageError(f"The files of {self._source.name} have no place for the adapter's {left[0]}.")
        count = max(places.values())
        names = {number: f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)}
        for number, name in names.items():
            (folder / f"{number}").rename(folder / (name if count > 1 else "model.safetensors"))
        if count > 1:
            index = {"metadata": {"total_size": total}, "weight_map": {key: names[n] for key, n in places.items()}}
            write_json(folder / "model.safetensors.index.json", index)
        config = self._base.config
        if not self._generates:
            config.architectures = [type(self._base).__name__]
            config.get_text_config().pad_token_id = self._source.tokenizer().pad_token_id
        for part in (config, *(getattr(config, name) for name in config.sub_configs if getattr(config, name, None))):
            part.dtype = self._dtype or self._source.config().dtype
        if self._unties:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        config.save_pretrained(folder)

    def _shards(self, limit: int) -> Iterator[dict[str, torch.Tensor]]:
        shard, size = dict[str, torch.Tensor](), 0
        mxfp4_as = (self._dtype or torch.bfloat16) if is_mxfp4(self._source.config()) else None
        for name in self._new:
            shard[name] = self._merged(name, self._whole[name]).to(self._dtype or self._source.config().dtype)
        for tensors in read_files(self._source.folder, mxfp4_as):
            for key, tensor in (merged for pair in tensors for merged in self._merge(*pair)):
                if shard and size + tensor.nbytes > limit:
                    yield shard
                    size = 0
                shard[key], size = tensor, size + tensor.nbytes
            if shard:  # This keeps every shard within the size of the base model's.
                yield shard
                size = 0

    def _merge(self, key: str, stored: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        key = key if self._generates else self._with_own_prefix(key)
        name, is_converted = self._name_of(key)
        if not self._generates and (name in self._new or name not in self._shapes):
            return
        if not stored.is_floating_point():
            yield key, stored
            return
        dtype = self._dtype or stored.dtype
        if is_converted and (name in self._layers or name in self._whole):
            yield key, self._converted(key, name, stored).to(dtype).contiguous()
        elif not (self._unties and name == self._ends[1]):
            yield key, self._merged(name, stored).to(dtype).contiguous()
        if self._unties and name == self._ends[0]:
            head, _ = next(iter(revert_weight_conversion(self._base, {self._ends[1]: stored}).items()))
            yield head, self._merged(self._ends[1], stored).to(dtype, copy=True)

    def _merged(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        self._done.add(name)
        if name in self._by_token:
            weight = _resized(weight, len(self._shapes[name]))
        weight = self._whole.get(name, weight)
        if name in self._tokens:
            indices, rows = self._tokens[name]
            weight = weight.float().index_copy(0, torch.tensor(indices), rows)
        if (layer := self._layers.get(name)) is None:
            return weight
        base, own = layer.get_base_layer(), name.rpartition(".")[2]
        empty = getattr(base, own)
        setattr(base, own, torch.nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False))
        if self._init.startswith(("pissa", "olora")):  # These methods subtract the initial adapter from the base.
            kept = [half["default"].weight.data for half in (layer.lora_A, layer.lora_B)]
            layer.olora_init("default") if self._init == "olora" else layer.pissa_init("default", self._init)
            layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data = kept
        with torch.no_grad():
            layer.merge()
        merged: torch.Tensor = getattr(base, own).data
        setattr(base, own, empty)
        return merged

    def _converted(self, key: str, name: str, stored: torch.Tensor) -> torch.Tensor:
        """The files split or transpose this weight, as they do experts, so its delta is converted in the same way."""
        if key not in self._deltas:
            delta = self._merged(name, torch.zeros(self._shapes[name].shape))
            self._deltas |= revert_weight_conversion(self._base, {name: delta})
        if key not in self._deltas or self._deltas[key].shape != stored.shape:
            raise UsageError(f"{key} in the files of {self._source.name} is laid out in a way that cannot be merged.")
        return self._deltas.pop(key) + (0 if name in self._whole else stored)

    def _with_own_prefix(self, key: str) -> str:
        """A model with a head keeps its backbone under a prefix, and one without a head does not."""
        prefix = f"{self._base.base_model_prefix}."
        keys = key, key.removeprefix(prefix), prefix + key
        return next((one for one in keys if rename_source_key(one, *self._rules)[0] in self._shapes), key)

    def _name_of(self, key: str) -> tuple[str, bool]:
        name, converter = rename_source_key(key, *self._rules, self._base.base_model_prefix, self._shapes)
        return (name, converter is not None) if name in self._shapes else (key, False)


def _resized(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """As in training, a new token's weights are the mean of the others, and its bias is zero."""
    if rows <= len(weight):
        return weight[:rows]
    new = weight.mean(0, dtype=torch.float32).to(weight.dtype) if weight.dim() > 1 else weight.new_zeros(())
    return torch.cat([weight, new.expand(rows - len(weight), *new.shape)])


def _base_name(name: str) -> str:
    for part in _PEFT_PARTS:
        name = name.replace(part, "")
    return name
