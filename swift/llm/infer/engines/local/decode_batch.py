"""Answers that advance together, padded on the left, over one cache."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import Cache, DynamicLayer

from swift.llm.data.rows import Expanded
from swift.llm.infer.engines.local.generation import Generation
from swift.llm.infer.engines.local.sampling import choose
from swift.llm.model.structure import base_of

_GROWTH = 64


class _RoomyLayer(DynamicLayer):
    """Keeps room ahead, where transformers' own copies all of itself for each token."""

    _room: tuple[torch.Tensor, ...] = ()

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        keys, values, start = key_states, value_states, self.get_seq_length()
        stop = start + keys.shape[2]
        if not start:
            self.lazy_initialization(keys, values)
            self.hold(keys, values)
            return keys, values
        if not self._room or stop > self._room[0].shape[2]:
            self._room = tuple(F.pad(held, (0, 0, 0, stop - start + _GROWTH)) for held in self.held)
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, start:stop] = new
        self.keys, self.values = (room[:, :, :stop] for room in self._room)
        return self.keys, self.values

    @property
    def held(self) -> tuple[Any, Any]:
        return self.keys, self.values

    def hold(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.keys, self.values, self._room = keys, values, ()


class Runner:
    """A model, and what has been learned of how to call it."""

    def __init__(self, model: Any) -> None:
        self.model, self.base = model, base_of(model)
        self.accepts = frozenset(inspect.signature(self.base.forward).parameters)
        self.cache_name = next((name for name in ("cache", "cache_params") if name in self.accepts), "past_key_values")
        self.device = self.base.get_input_embeddings().weight.device
        kinds = getattr(self.base.config.get_text_config(decoder=True), "layer_types", None) or ()
        # Keys and values can be cut and joined by row. A recurrent state can only lose rows.
        self.can_join = {*kinds} <= {"full_attention", "sliding_attention"} and not getattr(
            self.base, "_is_stateful", False
        )

    def __call__(self, **inputs: Any) -> Any:
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self.accepts else {}
        if "position_ids" not in self.accepts:
            del inputs["position_ids"]
        return self.base(**inputs, use_cache=True, return_dict=True)


class Cohort:
    """Building one reads the prompts, and gives each its first token. A prompt with media comes alone."""

    def __init__(self, run: Runner, members: list[Generation]) -> None:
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
        self._cache: Any = Cache(layer_class_to_replicate=_RoomyLayer) if run.can_join else None
        self._forward(input_ids=ids, position_ids=positions, attention_mask=self._mask, **media)

    @property
    def width(self) -> int:
        return self._mask.shape[1]

    def advance(self) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        ids = torch.tensor([member.ids[-1:] for member in self.members], device=self._run.device)
        # One that rides along could pass the last position that the model has.
        is_going = torch.tensor([not member.over for member in self.members], device=self._run.device)
        positions, self._next = (self._next * is_going)[:, None], self._next + 1
        has_attention = self._run.can_join or "position_ids" in self._run.accepts
        self._forward(input_ids=ids, position_ids=positions, attention_mask=self._mask if has_attention else None)

    def shed(self) -> None:
        """That copies the cache, so the finished ride along until they are an eighth."""
        kept = [index for index, member in enumerate(self.members) if not member.over]
        if len(kept) <= len(self.members) * 7 / 8:
            self._keep(kept)

    def evict(self) -> Generation:
        """Its last member, which can begin again later from the tokens that it has."""
        last = self.members[-1]
        self._keep(list(range(len(self.members) - 1)))
        return last

    def absorb(self, others: Iterable["Cohort"]) -> None:
        cohorts = [self, *others]
        for cohort in cohorts:
            cohort._keep([index for index, member in enumerate(cohort.members) if not member.over])
        if not (cohorts := [cohort for cohort in cohorts if cohort.members]):
            return
        width = max(cohort.width for cohort in cohorts)
        for layers in zip(*(cohort._cache.layers for cohort in cohorts), strict=True):
            halves = zip(*(layer.held for layer in layers), strict=True)
            layers[0].hold(
                *(torch.cat([F.pad(one, (0, 0, width - one.shape[2], 0)) for one in half]) for half in halves)
            )
        self._cache = cohorts[0]._cache
        self._mask = torch.cat([F.pad(cohort._mask, (width - cohort.width, 0)) for cohort in cohorts])
        self._next = torch.cat([cohort._next for cohort in cohorts])
        self.members = [member for cohort in cohorts for member in cohort.members]

    def _keep(self, kept: list[int]) -> None:
        if kept and len(kept) < len(self.members):
            rows = torch.tensor(kept, device=self._run.device)
            unused = int(self._mask[rows].any(0).int().argmax()) if self._run.can_join else 0
            self._mask, self._next = self._mask[rows, unused:], self._next[rows]
            for layer in self._cache.layers if self._run.can_join else ():
                layer.hold(*(held[rows.to(held.device), :, unused:] for held in layer.held))
            if not self._run.can_join:
                self._cache.reorder_cache(rows)
        self.members = [self.members[index] for index in kept]

    def _media(self) -> dict[str, torch.Tensor]:
        prompt, run = self.members[0].prompt, self._run
        if not isinstance(prompt, Expanded):
            return {}
        lines = {name: torch.from_numpy(line) for name, line in prompt.per_token.items() if name in run.accepts}
        inputs = {name: F.pad(line, (0, self.width - len(line)))[None] for name, line in lines.items()}
        for name, value in prompt.per_media.items():
            inputs[name] = (
                value.to(run.base.dtype) if name.startswith("pixel_values") and value.is_floating_point() else value
            )
        return {name: value.to(run.device) for name, value in inputs.items()}

    def _forward(self, **inputs: Any) -> None:
        outputs = self._run(**inputs, **{self._run.cache_name: self._cache})
        self._cache = next(value for value in outputs.values() if isinstance(value, Cache))
        logits = outputs.logits[:, -1].float()
        for member, token, own in zip(self.members, choose(logits, self.members).tolist(), logits, strict=True):
            if not member.over:
                member.add(token, own)
