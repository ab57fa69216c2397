"""Reads a class, a score or a vector for each sequence of a micro-batch, whether it is padded or padding-free."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from swift.config.errors import UsageError
from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.structure import language_layers


@dataclass(frozen=True)
class Readout:
    """Gives one line for each trained token. Vectors are not yet normalized."""

    base: Any
    spec: PoolingSpec

    def __post_init__(self) -> None:
        if self._scores_one_token and not hasattr(self.base, "score"):
            raise UsageError(f"{type(self.base).__name__} has no layer called score, as a decoder's classifier must.")

    @property
    def backbone(self) -> Any:
        """A decoder's classifier would pool one token for each line of the batch, so only its backbone is called."""
        return self.base.base_model if self._scores_one_token else self.base

    @property
    def _scores_one_token(self) -> bool:
        return self.spec.has_classifier and not self.spec.is_encoder

    @property
    def reads_whole_sequences(self) -> bool:
        """Otherwise each line comes from the state of its trained token alone."""
        spec = self.spec
        is_one_token = spec.pooling == "lasttoken" and not (spec.has_classifier and spec.is_encoder)
        return not is_one_token and spec.task_type != "generative_reranker"

    def prepare(self, batch: MicroBatch, inputs: dict[str, Any], hooks: ExitStack) -> None:
        """Completes the model's inputs, and adds hooks for one pass."""
        spec = self.spec
        if spec.separator is not None:
            inputs["token_type_ids"] = _token_types(batch, spec.separator)
        embeddings: Any = getattr(self.base.base_model, "embeddings", None)
        if "position_ids" in inputs and hasattr(embeddings, "create_position_ids_from_input_ids"):
            inputs["position_ids"] = inputs["position_ids"] + embeddings.padding_idx + 1  # RoBERTa counts from there.
        if spec.task_type == "generative_reranker":
            head = self.base.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, given: _at(given[0], batch)[None]))
        elif spec.has_classifier and spec.is_encoder and batch.boundaries is not None:
            starts = batch.boundaries[:-1].long()

            def first_tokens(_: Any, given: Any, output: Any) -> None:
                """The pooler and the head read the first token of each line, so each sequence gets a line."""
                output["last_hidden_state"] = output[0][0, starts, None]

            hooks.enter_context(self.holder_of_layers.register_forward_hook(first_tokens))

    def values(self, from_model: Any, batch: MicroBatch) -> Tensor:
        spec = self.spec
        if spec.task_type == "generative_reranker":
            yes, no = (from_model.logits[0, :, token].float() for token in spec.answer_ids)
            return torch.unsqueeze(yes - no, 1)
        if spec.has_classifier and spec.is_encoder:
            return torch.as_tensor(from_model.logits).float()[_owners(batch).to(from_model.logits.device)]
        hidden = from_model.last_hidden_state
        if spec.pooling == "lasttoken":
            last = _at(hidden, batch)
            return torch.as_tensor(self.base.score(last) if spec.has_classifier else last).float()
        lines = (hidden if batch.boundaries is None else pad_sequence(hidden[0].split(batch.lengths), True)).float()
        lengths = torch.tensor(batch.lengths).to(lines.device, non_blocking=True)[:, None]
        is_padding = (torch.arange(lines.shape[1], device=lines.device) >= lengths)[..., None]
        if spec.pooling == "mean":
            pooled: Tensor = lines.masked_fill(is_padding, 0).sum(1) / lengths
        else:
            pooled = lines[:, 0] if spec.pooling == "cls" else lines.masked_fill(is_padding, -torch.inf).amax(1)
        return pooled[_owners(batch).to(pooled.device)]

    @cached_property
    def holder_of_layers(self) -> Any:
        last = language_layers(self.base)[-1]
        return next(one for one in self.base.modules() if any(last in child.children() for child in one.children()))


def _at(hidden: Tensor, batch: MicroBatch) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, batch.target_positions.to(hidden.device))


def _owners(batch: MicroBatch) -> Tensor:
    """For each trained token, the number of its sequence."""
    if batch.boundaries is None:
        return batch.target_positions // batch.input_ids.shape[1]
    return torch.searchsorted(batch.boundaries.long(), batch.target_positions, right=True) - 1


def _token_types(batch: MicroBatch, separator: int) -> Tensor:
    is_separator = (batch.input_ids == separator).long()
    before = is_separator.cumsum(1) - is_separator
    if batch.position_ids is not None:
        starts = torch.arange(before.shape[1], device=before.device) - batch.position_ids
        before = before - before.gather(1, starts)
    return before.clamp(max=1)
