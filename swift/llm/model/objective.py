"""The module that engines wrap: a micro-batch in, its summed loss and number of right guesses out."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch

from swift.llm.data.batches import MicroBatch
from swift.llm.model.attention import END_TO_END
from swift.llm.model.head import LossHead, score

# everywhere: logits at all positions. trained: only where there is a target. fused: the same, in chunks with the loss.
HeadMode = Literal["everywhere", "trained", "fused"]


@dataclass(frozen=True)
class ForwardPath:
    padded: bool = True
    head: HeadMode = "everywhere"


class Objective(torch.nn.Module):
    def __init__(self, model: Any, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.model = model
        self.autocast = autocast
        self.plain_attention: str = self.base.config._attn_implementation
        self.path = ForwardPath()
        if type(self.head) is torch.nn.Linear:
            self.base.set_output_embeddings(LossHead(self.head))

    @property
    def base(self) -> Any:
        """The transformers model, without PEFT's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def head(self) -> Any:
        return self.base.get_output_embeddings()

    @property
    def _is_flash(self) -> bool:
        """FlashAttention takes sequences end to end by itself."""
        return self.plain_attention.startswith("flash")

    def take(self, path: ForwardPath) -> None:
        if path.padded != self.path.padded and not self._is_flash:
            self.base.set_attn_implementation(self.plain_attention if path.padded else END_TO_END)
        self.path = path

    def forward(self, batch: MicroBatch, *, logits_only: bool = False) -> torch.Tensor:
        with ExitStack() as stack:
            device = batch.input_ids.device.type
            stack.enter_context(torch.autocast(device, self.autocast, enabled=self.autocast is not None))
            if self.path.head != "everywhere":
                # The model still calls its own head, so whatever it does to the logits afterwards is honoured.
                hook = self.head.register_forward_pre_hook(lambda _, inputs: _at(inputs[0], batch.predictors)[None])
                stack.callback(hook.remove)
            if self.path.head == "fused":
                self.head.targets = batch.targets
                stack.callback(setattr, self.head, "targets", None)
            output: torch.Tensor = self.base(**_inputs(batch, self._is_flash), use_cache=False, return_dict=True).logits
        if self.path.head == "fused":
            return output.flatten()
        logits = _at(output, batch.predictors) if self.path.head == "everywhere" else output[0]
        return logits if logits_only else score(logits, batch.targets)


def _at(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, 1).index_select(0, positions)


def _inputs(batch: MicroBatch, flash: bool) -> dict[str, Any]:
    if batch.attention_mask is not None:
        return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
    if not flash:
        return inputs | {"sequence_lengths": batch.lengths}
    longest = dict.fromkeys(("max_length_q", "max_length_k"), max(batch.lengths))
    return inputs | longest | dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.boundaries)
