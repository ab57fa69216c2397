"""The module that engines wrap: a micro-batch in, its summed loss and number of right guesses out."""

import inspect
import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from swift.llm.data.batching.loader import MicroBatch
from swift.llm.model.config import is_multimodal
from swift.llm.model.kernels.attention import END_TO_END, Kernel, Layout
from swift.llm.model.kernels.compiled import Compiled, Compiler
from swift.llm.model.kernels.failures import Failures
from swift.llm.model.kernels.head import LossHead, score, score_with_gradient
from swift.llm.model.structure import base_of, has_device_map, language_layers

logger = logging.getLogger(__name__)

# everywhere: logits at all positions. trained: only where there is a target. fused: the same, in chunks with the loss.
HeadMode = Literal["everywhere", "trained", "fused"]


@dataclass(frozen=True)
class ForwardPath:
    padded: bool = True
    head: HeadMode = "everywhere"
    kernel: Kernel = "sdpa"
    compiled: bool = False


@dataclass(frozen=True)
class Extras:
    """What training adds to the plain loss. Validation has none of it."""

    balance_weight: float = 0.0
    embedding_noise: float | None = None
    by_probability: bool = False


class Objective(torch.nn.Module):
    def __init__(self, model: Any, autocast: torch.dtype | None, extras: Extras | None = None) -> None:
        super().__init__()
        self.model = model
        self.autocast = autocast
        self.dtype: torch.dtype = self.base.get_input_embeddings().weight.dtype
        self.extras = extras or Extras()
        self.multimodal = is_multimodal(self.base.config)
        self.accepts = frozenset(inspect.signature(self.base.forward).parameters)
        self.plain_attention: str = self._attending.config._attn_implementation
        self.path = ForwardPath()
        self.failures = Failures()
        self.uncompiled: list[torch.nn.Module] = []
        """The modules that the compiler must leave out."""
        self._own_forwards: dict[torch.nn.Module, Any] = {}
        self.layers = language_layers(self.base)
        if type(self.head) is torch.nn.Linear and not has_device_map(self.base):
            self.base.set_output_embeddings(LossHead(self.head, self.failures))

    @property
    def base(self) -> Any:
        return base_of(self.model)

    @property
    def _attending(self) -> Any:
        """The model whose attention runs over the rows. A tower keeps its own."""
        return self.base.get_decoder() if self.multimodal else self.base

    @property
    def head(self) -> Any:
        return self.base.get_output_embeddings()

    @property
    def _is_flash(self) -> bool:
        """FlashAttention takes sequences end to end by itself."""
        return self.plain_attention.startswith("flash")

    def take(self, path: ForwardPath) -> None:
        if path.padded != self.path.padded and not self._is_flash:
            self._attending.set_attn_implementation(self.plain_attention if path.padded else END_TO_END)
        if path.compiled != self.path.compiled:
            self._compile(path.compiled)
        self.path = path

    def _compile(self, on: bool) -> None:
        """Each layer by itself: they share one piece of code, and the engines' hooks stay outside it."""
        while self._own_forwards:
            module, own = self._own_forwards.popitem()
            del module.forward
            if own is not None:  # accelerate's hooks live in a forward of the instance's own.
                module.forward = own
        compiler = Compiler(self.failures)
        for module in dict.fromkeys([*self.uncompiled, *self.layers]) if on else ():
            self._own_forwards[module] = vars(module).get("forward")
            is_left_out = module in self.uncompiled
            module.forward = (
                torch.compiler.disable(module.forward) if is_left_out else Compiled(module.forward, compiler)
            )
        if isinstance(self.head, LossHead):
            self.head.scorer = Compiled(score_with_gradient, compiler) if on else score_with_gradient

    def locate(self, batch: MicroBatch) -> MicroBatch:
        """Gives rows that lie end to end the model's multimodal rotary positions, where it has such."""
        index = getattr(self.base.base_model, "get_rope_index", None)
        if index is None or batch.boundaries is None or not batch.media:
            return batch
        known = inspect.signature(index).parameters
        positions, _ = index(batch.input_ids, **{name: value for name, value in batch.media.items() if name in known})
        # The model counted on through all the rows, so each is shifted back to start at 0.
        starts = positions[..., batch.boundaries[:-1].long()]
        return replace(batch, position_ids=positions - starts.repeat_interleave(torch.tensor(batch.lengths), dim=-1))

    def forward(self, batch: MicroBatch, *, logits_only: bool = False) -> torch.Tensor:
        extras = self.extras if self.training else Extras()
        balances = extras.balance_weight > 0
        inputs = self._inputs(batch) | ({"output_router_logits": True} if balances else {})
        with ExitStack() as stack:
            device = batch.input_ids.device.type
            stack.enter_context(torch.autocast(device, self.autocast, enabled=self.autocast is not None))
            if self.multimodal:  # The model would pass them to its tower too.
                layout = self._layout(batch)
                tell = self._attending.register_forward_pre_hook(lambda _, a, kw: (a, kw | layout), with_kwargs=True)
                stack.enter_context(tell)
            else:
                inputs |= self._layout(batch)
            if alpha := extras.embedding_noise:
                noisy = self.base.get_input_embeddings().register_forward_hook(
                    lambda _, a, out: _noisy(out, batch, alpha)
                )
                stack.enter_context(noisy)
            if self.path.head != "everywhere":
                # The model still calls its own head, so whatever it does to the logits afterwards is honoured.
                hook = self.head.register_forward_pre_hook(lambda _, inputs: _at(inputs[0], batch.predictors)[None])
                stack.enter_context(hook)
            if self.path.head == "fused":
                self.head.targets, self.head.by_probability = batch.targets, extras.by_probability
                stack.callback(setattr, self.head, "targets", None)
            outputs = self.base(**inputs, use_cache=False, return_dict=True)
        if self.path.head == "fused":
            totals: torch.Tensor = outputs.logits.flatten()
        else:
            logits = _at(outputs.logits, batch.predictors) if self.path.head == "everywhere" else outputs.logits[0]
            totals = logits if logits_only else score(logits, batch.targets, extras.by_probability)
        return self._with_balance(totals, outputs, len(batch.targets)) if balances else totals

    def _with_balance(self, totals: torch.Tensor, outputs: Any, targets: int) -> torch.Tensor:
        """A micro-batch's balancing loss counts for as much as its targets do."""
        if not torch.is_tensor(balance := getattr(outputs, "aux_loss", None)):
            logger.warning("--router_aux_loss_coef has no effect: the model computes no balancing loss.")
            self.extras = replace(self.extras, balance_weight=0.0)
            return totals
        return torch.stack([totals[0] + self.extras.balance_weight * targets * balance.float(), totals[1]])

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids}
        if batch.attention_mask is None:
            inputs["position_ids"] = batch.position_ids
        else:
            inputs["attention_mask"] = batch.attention_mask
        if self.multimodal and "token_type_ids" in self.accepts:  # Such models insist on them while training.
            inputs["token_type_ids"] = torch.zeros_like(batch.input_ids)
        for name, value in batch.media.items():
            if name in self.accepts or not name.endswith("type_ids"):
                is_pixels = name.startswith("pixel_values") and value.is_floating_point()
                inputs[name] = value.to(self.dtype) if is_pixels else value
        return inputs

    def _layout(self, batch: MicroBatch) -> dict[str, Any]:
        """What attention must know of sequences that lie end to end."""
        if batch.boundaries is None:
            return {}
        if not self._is_flash:
            layout = Layout(batch.lengths, batch.boundaries, max(batch.lengths), self.path.kernel, self.failures)
            return {"sequence_layout": layout}
        longest: dict[str, Any] = dict.fromkeys(("max_length_q", "max_length_k"), max(batch.lengths))
        return longest | dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.boundaries)


def _at(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, 1).index_select(0, positions.to(tensor.device))


def _noisy(embedded: torch.Tensor, batch: MicroBatch, alpha: float) -> torch.Tensor:
    """NEFTune, scaled by each row's own length, so that its neighbours in the batch do not matter."""
    if embedded.shape[:-1] != batch.input_ids.shape:  # A model may look up its image token too.
        return embedded
    lengths = torch.tensor(batch.lengths)
    lengths = lengths[:, None] if batch.boundaries is None else lengths.repeat_interleave(lengths)[None]
    bound = (alpha / (lengths * embedded.shape[-1]).sqrt()).to(embedded)
    return embedded + torch.empty_like(embedded).uniform_(-1, 1) * bound[..., None]
