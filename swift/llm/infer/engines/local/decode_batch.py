"""Decodes several answers together, padded on the left, over one KV cache."""

import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import Cache, DynamicLayer

from swift.llm.data.rows import Expanded
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.sampling import choose
from swift.llm.model.structure import base_of

_GROWTH = 64


class _PreallocatedLayer(DynamicLayer):
    """Allocates the KV cache ahead, since transformers' own layer copies all of it for each token."""

    _buffers: tuple[torch.Tensor, ...] = ()

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        keys, values, start = key_states, value_states, self.get_seq_length()
        stop = start + keys.shape[2]
        if not start:
            self.lazy_initialization(keys, values)
            self.hold(keys, values)
            return keys, values
        if not self._buffers or stop > self._buffers[0].shape[2]:
            self._buffers = tuple(F.pad(held, (0, 0, 0, stop - start + _GROWTH)) for held in self.held)
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values

    @property
    def held(self) -> tuple[Any, Any]:
        return self.keys, self.values

    def hold(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.keys, self.values, self._buffers = keys, values, ()


class ModelRunner:
    """Calls a model with only the arguments that it accepts."""

    def __init__(self, model: Any) -> None:
        self.model, self.base = model, base_of(model)
        self.accepts = frozenset(inspect.signature(self.base.forward).parameters)
        self.cache_name = next((name for name in ("cache", "cache_params") if name in self.accepts), "past_key_values")
        self.device = self.base.get_input_embeddings().weight.device
        kinds = getattr(self.base.config.get_text_config(decoder=True), "layer_types", None) or ()
        # Keys and values can be cut and joined by row. A recurrent state can only lose rows.
        is_stateful = getattr(self.base, "_is_stateful", False)
        self.can_join = {*kinds} <= {"full_attention", "sliding_attention"} and not is_stateful

    def without_gradients(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def __call__(self, **inputs: Any) -> Any:
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self.accepts else {}
        if "position_ids" not in self.accepts:
            del inputs["position_ids"]
        return self.base(**inputs, use_cache=True, return_dict=True)


class DecodeBatch:
    """Creating one runs the prefill, and gives each member its first token. A prompt with media comes alone.

    The members of each of `groups` have the same tokens, which are computed once.
    """

    def __init__(self, run: ModelRunner, groups: list[list[Generation]]) -> None:
        members = [group[0] for group in groups]
        self._run, self.members, self.adapter = run, members, members[0].adapter
        width = max(member.length for member in members)
        lines = [torch.tensor(member.prompt.ids.tolist() + member.ids) for member in members]
        ids = torch.stack([F.pad(line, (width - len(line), 0)) for line in lines]).to(run.device)
        self._mask = torch.stack([torch.arange(width) >= width - len(line) for line in lines]).long().to(run.device)
        media, positions = self._media(), (self._mask.cumsum(1) - 1).clamp(min=0)
        if media and (index := getattr(run.base.base_model, "get_rope_index", None)):
            known = inspect.signature(index).parameters
            positions, _ = index(ids, **{name: value for name, value in media.items() if name in known})
        self._next = positions.reshape(-1, *ids.shape).amax((0, 2)) + 1
        self._cache: Any = Cache(layer_class_to_replicate=_PreallocatedLayer) if run.can_join else None
        logits = self._forward(input_ids=ids, position_ids=positions, attention_mask=self._mask, **media)
        if len(rows := [row for row, group in enumerate(groups) for _ in group]) > len(groups):
            self._select(rows)
            self.members, logits = [member for group in groups for member in group], logits[rows]
        self._choose(logits)

    @property
    def width(self) -> int:
        return self._mask.shape[1]

    def advance(self) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        ids = torch.tensor([member.ids[-1:] for member in self.members], device=self._run.device)
        # A finished member gets position 0, since it could otherwise pass the model's last position.
        is_going = torch.tensor([not member.done for member in self.members], device=self._run.device)
        positions, self._next = (self._next * is_going)[:, None], self._next + 1
        has_attention = self._run.can_join or "position_ids" in self._run.accepts
        mask = self._mask if has_attention else None
        self._choose(self._forward(input_ids=ids, position_ids=positions, attention_mask=mask))

    def drop_finished(self) -> None:
        """Dropping members copies the KV cache, so finished ones stay until they are an eighth of the batch."""
        kept = [index for index, member in enumerate(self.members) if not member.done]
        if len(kept) <= len(self.members) * 7 / 8:
            self._keep(kept)

    def evict(self) -> Generation:
        """Removes and returns the last member, which can be prefilled again later from the tokens that it has."""
        last = self.members[-1]
        self._keep(list(range(len(self.members) - 1)))
        return last

    def merge(self, others: Iterable["DecodeBatch"]) -> None:
        batches = [self, *others]
        for batch in batches:
            batch._keep([index for index, member in enumerate(batch.members) if not member.done])
        if not (batches := [batch for batch in batches if batch.members]):
            return
        width = max(batch.width for batch in batches)
        for layers in zip(*(batch._cache.layers for batch in batches), strict=True):
            halves = zip(*(layer.held for layer in layers), strict=True)
            padded = ([F.pad(one, (0, 0, width - one.shape[2], 0)) for one in half] for half in halves)
            layers[0].hold(*map(torch.cat, padded))
        self._cache = batches[0]._cache
        self._mask = torch.cat([F.pad(batch._mask, (width - batch.width, 0)) for batch in batches])
        self._next = torch.cat([batch._next for batch in batches])
        self.members = [member for batch in batches for member in batch.members]

    def _keep(self, kept: list[int]) -> None:
        if kept and len(kept) < len(self.members):
            self._select(kept)
        self.members = [self.members[index] for index in kept]

    def _select(self, indices: list[int]) -> None:
        rows = torch.tensor(indices, device=self._run.device)
        unused = int(self._mask[rows].any(0).int().argmax()) if self._run.can_join else 0
        self._mask, self._next = self._mask[rows, unused:], self._next[rows]
        for layer in self._cache.layers if self._run.can_join else ():
            layer.hold(*(held[rows.to(held.device), :, unused:] for held in layer.held))
        if not self._run.can_join:
            self._cache.reorder_cache(rows)

    def _media(self) -> dict[str, torch.Tensor]:
        prompt, run = self.members[0].prompt, self._run
        if not isinstance(prompt, Expanded):
            return {}
        lines = {name: torch.from_numpy(line) for name, line in prompt.per_token.items() if name in run.accepts}
        inputs = {name: F.pad(line, (0, self.width - len(line)))[None] for name, line in lines.items()}
        for name, value in prompt.per_media.items():
            is_pixels = name.startswith("pixel_values") and value.is_floating_point()
            inputs[name] = value.to(run.base.dtype) if is_pixels else value
        return {name: value.to(run.device) for name, value in inputs.items()}

    def _forward(self, **inputs: Any) -> torch.Tensor:
        outputs = self._run(**inputs, **{self._run.cache_name: self._cache})
        self._cache = next(value for value in outputs.values() if isinstance(value, Cache))
        return torch.as_tensor(outputs.logits[:, -1]).float()

    def _choose(self, logits: torch.Tensor) -> None:
        for member, token, own in zip(self.members, choose(logits, self.members).tolist(), logits, strict=True):
            if not member.done:
                member.add(token, own)
