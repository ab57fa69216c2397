"""The module that engines wrap. It runs the model on a micro-batch, and returns the task's sums as one vector."""

import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.distributed import ProcessGroup

from swift.llm.data.batching.micro_batch import MicroBatch
from swift.llm.model.config import is_multimodal
from swift.llm.model.kernels.attention import PADDING_FREE, Kernel, SequenceLayout
from swift.llm.model.kernels.compiled import Compiled, Compiler
from swift.llm.model.kernels.failures import Failures
from swift.llm.model.kernels.head import HeadRequest, LossHead
from swift.llm.model.readout import Readout
from swift.llm.model.sequence_parallel.token_slice import TokenSlice
from swift.llm.model.settings import LossSettings
from swift.llm.model.structure import attending_model, base_of, has_device_map, language_layers
from swift.llm.model.tiled_mlp import tile_mlps
from swift.llm.tasks.base import LogProbabilities, Scores, Statistic, Sums, Task

logger = logging.getLogger(__name__)

HeadMode = Literal["everywhere", "trained", "fused"]
"""Logits are computed at all positions, only at trained ones, or at those in chunks together with the loss."""


@dataclass(frozen=True)
class ForwardPath:
    padded: bool = True
    head: HeadMode = "everywhere"
    kernel: Kernel = "sdpa"
    compiled: bool = False
    shares_prefixes: bool = False
    mlp_tiles: int = 1


class Objective(torch.nn.Module):
    """The ranks of `row_group` get the same micro-batches, and each runs a slice of those that are padding-free."""

    def __init__(
        self,
        model: Any,
        task: Task[Any],
        autocast: torch.dtype | None = None,
        settings: LossSettings | None = None,
        row_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.row_group = row_group
        self.model, self.task, self.autocast, self.settings = model, task, autocast, settings or LossSettings()
        self.dtype: torch.dtype = self.base.get_input_embeddings().weight.dtype
        self.multimodal = is_multimodal(self.base.config)
        self.readout = Readout(self.base, task.pooling) if task.pooling else None
        self.is_causal = not (task.pooling and task.pooling.is_encoder)
        self.accepts = frozenset(inspect.signature(self._backbone.forward).parameters)
        self.plain_attention: str = self._attending.config._attn_implementation
        self.token_loss = task.token_loss()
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
    def _backbone(self) -> Any:
        if self.readout:
            return self.readout.backbone
        return self.base.base_model if self.task.outputs is Scores else self.base

    @property
    def _attending(self) -> Any:
        return attending_model(self.base)

    @property
    def head(self) -> Any:
        return None if self.readout else self.base.get_output_embeddings()

    @property
    def _is_flash(self) -> bool:
        """FlashAttention handles padding-free batches by itself, unless they are split."""
        return self.plain_attention.startswith("flash") and not self.row_group

    def take(self, path: ForwardPath) -> None:
        if path.padded != self.path.padded and not self._is_flash:
            self._attending.set_attn_implementation(self.plain_attention if path.padded else PADDING_FREE)
        if path.compiled != self.path.compiled:
            self._compile(path.compiled)
        if path.mlp_tiles != self.path.mlp_tiles:
            tile_mlps(self.layers, path.mlp_tiles)
        self.path = path

    def _compile(self, on: bool) -> None:
        """Layers are compiled one by one, so that they share their code and the engines' hooks stay outside it."""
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
            self.head.compile_with(lambda function: Compiled(function, compiler) if on else function)

    def add_positions(self, batch: MicroBatch) -> MicroBatch:
        """Gives padding-free rows the model's multimodal rotary positions, if it has them."""
        index = getattr(self.base.base_model, "get_rope_index", None)
        if index is None or batch.boundaries is None or not batch.media:
            return batch
        known = inspect.signature(index).parameters
        positions, _ = index(batch.input_ids, **{name: value for name, value in batch.media.items() if name in known})
        # The model counted on through all the rows, so each is shifted back to start at 0.
        starts = positions[..., batch.boundaries[:-1].long()]
        return replace(batch, position_ids=positions - starts.repeat_interleave(torch.tensor(batch.lengths), dim=-1))

    def forward(
        self,
        batch: MicroBatch | Callable[[], Any],
        returns: Literal["sums", "outputs", "logits"] = "sums",
        statistic: Statistic | None = None,
    ) -> Any:
        """The sums are the loss, then the total of each of the task's metrics, and then the count of each.

        A function that calls the model itself may stand in for a batch, since engines gather weights in this call.
        """
        if callable(batch):
            with self._autocasting(next(self.parameters())):
                return batch()
        settings = self.settings if self.training else LossSettings()
        per_token, statistic = self.task.outputs is LogProbabilities, statistic or self.task.statistic
        part = self._slice_of(batch)
        joins_targets = not (self.readout and self.readout.reads_whole_sequences)
        own = part.batch if part and joins_targets else batch
        request = HeadRequest(own.targets, per_token, settings.enable_dft_loss, self.task.temperature, statistic)
        request = replace(request, weights=own.target_weights, token_loss=self.token_loss)
        from_model = self._run_model(own, request, settings, part)
        target_axis = 1 if per_token or self._reads_targets else None  # Sums over the targets have none.
        if self.readout:
            with self._autocasting(batch.input_ids):
                outputs: torch.Tensor = self.readout.values(from_model, own)[None]
        elif self.task.outputs is Scores:
            with self._autocasting(batch.input_ids):
                outputs = self.base.score(_at(from_model.last_hidden_state, own.target_positions)).T.float()
        elif self.path.head == "fused":
            outputs = from_model.logits[0] if request.per_token else from_model.logits.flatten()
        else:
            logits = _at(from_model.logits, own.predictors) if self.path.head == "everywhere" else from_model.logits[0]
            outputs, target_axis = (logits, 0) if returns == "logits" else (request.from_logits(logits), target_axis)
        if part and joins_targets:
            outputs = part.sum(outputs) if target_axis is None else part.join_targets(outputs, target_axis)
        if returns != "sums":
            return outputs
        if batch.criterion:
            sums = Sums(batch.criterion(outputs[0]))
        else:  # A filler's loss has a weight of zero, so any value serves that has the same backward pass.
            sums = self.task.loss(self.task.outputs(*outputs), batch.rows) if batch.rows else Sums(outputs[0].sum())
        if settings.router_aux_loss_coef:
            sums = replace(sums, loss=sums.loss + self._router_loss(from_model, batch))
        return self.as_vector(sums)

    def as_vector(self, sums: Sums) -> torch.Tensor:
        loss = sums.loss
        if unknown := sums.metrics.keys() - {*self.task.metrics}:
            raise ValueError(f"{self.task.name} reports {min(unknown)}, which is not among its `metrics`.")
        means = [sums.metrics.get(name, (0, 0)) for name in self.task.metrics]
        numbers = [_scalar(mean[part], loss) for part in (0, 1) for mean in means]
        return torch.stack([loss.float(), *numbers])

    def _autocasting(self, like: torch.Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, self.autocast, enabled=self.autocast is not None)

    @property
    def _reads_targets(self) -> bool:
        """Whether outputs are read at the trained tokens, and not at those that predict them."""
        return bool(self.readout) or self.task.outputs is Scores

    def _slice_of(self, batch: MicroBatch) -> TokenSlice | None:
        if self.row_group is None or batch.boundaries is None:
            return None
        return TokenSlice(batch, batch.target_positions if self._reads_targets else batch.predictors, self.row_group)

    def _split(self, part: TokenSlice, inputs: dict[str, Any], hooks: ExitStack) -> None:
        """Cuts the model's inputs, and adds hooks for one pass."""
        if self.multimodal:  # Images take their places in the whole line, so it is cut after that.
            cut = self._attending.register_forward_pre_hook(lambda _, a, kw: (a, part.cut_inputs(kw)), with_kwargs=True)
            hooks.enter_context(cut)
        else:
            inputs |= part.cut_inputs(inputs)
        if self.readout and self.readout.reads_whole_sequences:
            hooks.enter_context(self.readout.holder_of_layers.register_forward_hook(part.join_states, prepend=True))
        if inputs.get("output_router_logits"):
            hooks.enter_context(self.base.base_model.register_forward_hook(part.join_router_logits))

    def _run_model(
        self, batch: MicroBatch, request: HeadRequest, settings: LossSettings, part: TokenSlice | None
    ) -> Any:
        inputs = self._inputs(batch) | ({"output_router_logits": True} if settings.router_aux_loss_coef else {})
        with ExitStack() as stack:
            stack.enter_context(self._autocasting(batch.input_ids))
            if self.readout:
                self.readout.prepare(batch, inputs, stack)
            if part:
                self._split(part, inputs, stack)
            layout = self._layout(batch, part)
            if self.multimodal:  # The model would pass the layout to its vision tower too.
                tell = self._attending.register_forward_pre_hook(lambda _, a, kw: (a, kw | layout), with_kwargs=True)
                stack.enter_context(tell)
            else:
                inputs |= layout
            if alpha := settings.neftune_noise_alpha:
                embedding, lengths = self.base.get_input_embeddings(), _row_lengths(batch)
                lengths = part.cut(lengths) if part and not self.multimodal else lengths
                stack.enter_context(embedding.register_forward_hook(lambda _, a, out: _noisy(out, lengths, alpha)))
            if self.path.head != "everywhere":
                # The model still calls its own head, so whatever it does to the logits afterwards is honoured.
                hook = self.head.register_forward_pre_hook(lambda _, inputs: _at(inputs[0], batch.predictors)[None])
                stack.enter_context(hook)
            if self.path.head == "fused":
                self.head.request = request
                stack.callback(setattr, self.head, "request", None)
            # A classifier would pool one token for each line of the batch, so only its backbone is called.
            return self._backbone(**inputs, **({"use_cache": False} if self.is_causal else {}), return_dict=True)

    def _router_loss(self, from_model: Any, batch: MicroBatch) -> torch.Tensor | float:
        """A micro-batch's load-balancing loss counts in proportion to its share of the step's trained tokens."""
        if not torch.is_tensor(balance := getattr(from_model, "aux_loss", None)):
            logger.warning("--router_aux_loss_coef has no effect: the model computes no load-balancing loss.")
            self.settings = replace(self.settings, router_aux_loss_coef=0.0)
            return 0.0
        per_token = self.task.denominator(batch.rows.step) / batch.rows.step.trained_tokens if batch.rows else 1.0
        return self.settings.router_aux_loss_coef * len(batch.targets) * per_token * balance.float()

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

    def _layout(self, batch: MicroBatch, part: TokenSlice | None) -> dict[str, Any]:
        """Tells attention where the sequences of a padding-free batch begin."""
        if batch.boundaries is None:
            return {}
        if not self._is_flash:
            most = max(batch.paths.lengths if batch.paths else batch.lengths)
            layout = SequenceLayout(batch.lengths, batch.boundaries, most, self.path.kernel, self.failures, batch.paths)
            return {
                "sequence_layout": replace(layout, is_causal=self.is_causal, exchange=part.exchange if part else None)
            }
        longest: dict[str, Any] = dict.fromkeys(("max_length_q", "max_length_k"), max(batch.lengths))
        return longest | dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.boundaries)


def _scalar(value: torch.Tensor | float, like: torch.Tensor) -> torch.Tensor:
    """Filling a tensor needs no copy from the host, which would wait for the GPU."""
    return value.detach().float() if torch.is_tensor(value) else like.new_full((), value, dtype=torch.float32)


def _at(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, 1).index_select(0, positions.to(tensor.device))


def _row_lengths(batch: MicroBatch) -> torch.Tensor:
    """For each token, the length of its sequence."""
    lengths = torch.tensor(batch.lengths)
    lengths = lengths[:, None] if batch.boundaries is None else lengths.repeat_interleave(lengths)[None]
    return lengths.expand(batch.input_ids.shape)


def _noisy(embedded: torch.Tensor, lengths: torch.Tensor, alpha: float) -> torch.Tensor:
    """Adds NEFTune's noise, scaled by each row's own length, so that its neighbours in the batch do not matter."""
    if embedded.shape[:-1] != lengths.shape:  # A model may look up its image token too.
        return embedded
    bound = (alpha / (lengths * embedded.shape[-1]).sqrt()).to(embedded)
    return embedded + torch.empty_like(embedded).uniform_(-1, 1) * bound[..., None]
