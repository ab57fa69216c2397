"""Finds the fastest forward pass that gives the model's own results, by trying it on real tokens."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from swift.config.errors import UsageError, first_line
from swift.llm.data.batching.micro_batch import collate, first_tokens, share_prefixes
from swift.llm.data.batching.prefix_tree import SHORTEST_PREFIX
from swift.llm.data.rows import Sequence
from swift.llm.model.kernels.attention import Kernel, UnsupportedAttention
from swift.llm.model.kernels.failures import is_out_of_memory
from swift.llm.model.kernels.head import LossHead
from swift.llm.model.kernels.length_loops import looping_modules
from swift.llm.model.objective import ForwardPath, HeadMode, Objective
from swift.llm.model.sequence_parallel.support import cannot_split
from swift.llm.model.structure import attending_model, why_rows_need_padding

logger = logging.getLogger(__name__)

# This relative error of the logits is far above rounding, and far below that of a wrong mask or wrong positions.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
# Linear attention and state-space layers loop over chunks of up to 256 tokens.
_SHORT_ROW, _LONG_ROW = 29, 521


@dataclass(frozen=True)
class PathCheck:
    """Every rank makes one with the same sample, and gets the same answers."""

    objective: Objective
    sample: Sequence
    forward: Callable[..., torch.Tensor]
    agree: Callable[[str | None], str | None] = lambda fault: fault
    """Gives all ranks the first fault that any of them has, so that they decide alike and the user reads one line."""
    with_media: Collection[Sequence] = ()

    def choose(self, kernel: Kernel = "sdpa", why_padded: str | None = None, whole_logits: bool = False) -> ForwardPath:
        expected, head = _plain_forward(self.objective, self._logits)
        if self.objective.token_loss:
            self.objective.token_loss.check(expected)
        head = "everywhere" if whole_logits else head
        trial: HeadMode = "everywhere" if head == "everywhere" else "trained"
        why_padded = why_padded or _why_not_padding_free(self.objective, bool(self.with_media))
        of_kernel = None
        for candidate in () if why_padded else dict.fromkeys([kernel, "sdpa"]):
            if not (why_padded := self._fault_of(ForwardPath(False, trial, candidate), expected)):
                if candidate != kernel:
                    logger.warning("The variable-length attention kernel is not used, which is slower: %s.", of_kernel)
                return ForwardPath(False, head, candidate)
            of_kernel = why_padded
        if self.objective.row_group:
            raise cannot_split(self.objective.base, str(why_padded))
        logger.warning("Rows are padded for this model, which is slower: %s.", why_padded)
        return ForwardPath(True, "everywhere" if self._fault_of(ForwardPath(True, trial), expected) else head)

    def share(self, longest: int) -> str | None:
        """Leaves the objective sharing prefixes if that gives the logits of separate rows, or else returns why not.

        `longest` is the length of the job's longest row.
        """
        path = self.objective.path
        if fault := _why_not_shared(self.objective, longest):
            return fault
        trial = replace(path, head="trained") if path.head == "fused" else path
        self.objective.take(trial)
        expected = self._run(self._tree(), shares=False)
        fault = self._fault_of(trial, expected, lambda: self._run(self._tree(), shares=True))
        self.objective.take(replace(path, shares_prefixes=not fault))
        return fault

    def compile(
        self, trial_pass: Callable[[], None], can_retry: bool, required: bool = False, longest: int = _LONG_ROW
    ) -> None:
        """Leaves the objective compiled, if that gives its own logits and survives a training pass.

        `longest` is the length of the job's longest row. Where compiling is `required`, a failure is an error.
        """
        path, fault = self.objective.path, None
        trial = replace(path, head="trained") if path.head == "fused" else path
        self._leave_out_loops(min(longest, _LONG_ROW))
        self.objective.take(trial)
        expected = self._logits()
        try:
            self.objective.take(replace(trial, compiled=True))
            fault = self._difference(self._logits(), expected)
            self.objective.take(replace(path, compiled=True))
            trial_pass()
        except Exception as error:  # The compiler's errors share no base class.
            fault = first_line(error)
            if (
                not can_retry
            ):  # A sharded engine is left in the middle of a pass, and other ranks may be inside a collective.
                advice = "Lower --max_tokens_per_micro_batch, or set" if is_out_of_memory(error) else "Set"
                raise UsageError(f"Compiling failed: {fault}\n{advice} --torch_compile false.") from error
        if fault := self.agree(self.objective.failures.causes.pop("compile", fault)):
            if required:
                raise UsageError(f"Compiling failed: {fault}\nSet --torch_compile false.")
            logger.warning("The layers are not compiled, which is slower: %s.", fault)
        elif names := sorted({type(module).__name__ for module in self.objective.uncompiled}):
            logger.warning("%s is not compiled, since it loops in Python over a row's tokens.", " and ".join(names))
        self.objective.take(replace(path, compiled=not fault))

    @torch.no_grad()
    def _leave_out_loops(self, longest: int) -> None:
        def run(length: int) -> None:
            row = Sequence(np.resize(first_tokens(self.sample, length).ids, length), np.arange(length) == length - 1)
            self.forward(self.objective.add_positions(collate([row], padded=self.objective.path.padded)))

        if longest > _SHORT_ROW:
            self.objective.eval()
            looping = looping_modules(self.objective.layers, lambda: run(_SHORT_ROW), lambda: run(longest))
            # All modules of a class are left out, since layers that differ would each be compiled anew.
            classes = set(map(type, looping))
            modules = (module for layer in self.objective.layers for module in layer.modules())
            self.objective.uncompiled = [module for module in modules if type(module) in classes]

    def _logits(self) -> torch.Tensor:
        text = first_tokens(self.sample, len(self.sample.ids))
        backwards = first_tokens(replace(text, ids=text.ids[::-1]), 20)
        logits = self._run([first_tokens(text, 12), *self.with_media, backwards, first_tokens(text, 5)], shares=False)
        if self.objective.path.shares_prefixes:
            return torch.cat([logits, self._run(self._tree(), shares=True)])
        return logits

    def _tree(self) -> list[Sequence]:
        """Sequences that branch at two depths, and after each kind of media. Only what follows a prefix is trained."""
        text, stem = first_tokens(self.sample, len(self.sample.ids)).ids, SHORTEST_PREFIX
        first = np.resize(text, stem + 9)
        second = np.concatenate([first[:stem], np.resize(text[::-1], 13)])
        third = np.concatenate([second[: stem + 3], first[:7]])
        branches = [replace(one, ids=np.concatenate([one.ids[:-3], one.ids[:-4:-1]])) for one in self.with_media]
        texts = [Sequence(ids, np.arange(len(ids)) >= stem) for ids in (first, second, third)]
        return [*texts, *self.with_media, *branches]

    @torch.no_grad()
    def _run(self, sequences: list[Sequence], shares: bool) -> torch.Tensor:
        batch = self.objective.add_positions(collate(sequences, padded=self.objective.path.padded))
        self.objective.eval()
        return self.forward(share_prefixes(batch, sequences) if shares else batch, returns="logits").float()

    def _fault_of(
        self, path: ForwardPath, expected: torch.Tensor, run: Callable[[], torch.Tensor] | None = None
    ) -> str | None:
        self.objective.take(path)
        try:
            fault = self._difference((run or self._logits)(), expected)
        except UnsupportedAttention as error:
            fault = str(error)
        except Exception as error:  # A model's own code may raise anything.
            fault = f"its forward pass fails that way ({first_line(error)})"
        return self.agree(self.objective.failures.causes.pop("kernel", fault))

    def _difference(self, logits: torch.Tensor, expected: torch.Tensor) -> str | None:
        is_close = (logits - expected).norm() <= _TOLERANCE[self.objective.dtype] * expected.norm()
        return None if is_close else "its logits would differ"


def _plain_forward(objective: Objective, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, HeadMode]:
    """The model's own logits, and what can be done with its head, judged by how the model uses it."""
    objective.take(ForwardPath())
    if objective.head is None:
        return run().float(), "everywhere"
    from_head: list[torch.Tensor] = []
    from_model: list[torch.Tensor] = []
    with (
        objective.head.register_forward_hook(lambda _, inputs, output: from_head.append(output.clone())),
        objective.base.register_forward_hook(lambda _, inputs, output: from_model.append(output.logits)),
    ):
        logits = run().float()
    if len(from_head) != 1 or from_head[0].shape[:-1] != from_model[0].shape[:-1]:
        return logits, "everywhere"
    untouched = torch.equal(from_head[0].float(), from_model[0].float())
    return logits, "fused" if untouched and isinstance(objective.head, LossHead) else "trained"


def _why_not_shared(objective: Objective, longest: int) -> str | None:
    """Finds what would make results depend on sharing, and what a short trial could miss."""
    if objective.path.padded:
        return "rows are padded"
    if objective.plain_attention.startswith("flash"):
        return "--attn_impl asks for FlashAttention; without that flag, torch's own kernel shares them"
    if objective.settings.neftune_noise_alpha:
        return "NEFTune gives each row its own noise"
    if objective.settings.router_aux_loss_coef:
        return "the router's load-balancing loss counts each row's tokens"
    if longest > _fixed_rope_length(objective.base.config.get_text_config(decoder=True)):
        return "the model's rotary frequencies depend on the longest row of a micro-batch"
    return None


def _fixed_rope_length(config: Any) -> float:
    """The length up to which the rotary frequencies stay the same."""
    parameters = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for rope in (parameters, *(of_layers for of_layers in parameters.values() if isinstance(of_layers, dict))):
        if rope.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
        elif rope.get("rope_type") == "longrope":
            lengths.append(rope.get("original_max_position_embeddings", 0))
    return min(lengths)


def _why_not_padding_free(objective: Objective, with_media: bool) -> str | None:
    if reason := why_rows_need_padding(objective.base, with_media):
        return reason
    model = attending_model(objective.base)
    config = model.config.get_text_config(decoder=True)
    rates = [value for name, value in vars(config).items() if "attention" in name and "dropout" in name]
    is_slower = not objective.is_causal and any(rates) and next(model.parameters()).is_cuda
    if is_slower and not objective.row_group:
        return "a GPU's variable-length kernel has no attention dropout"
    if model.config._attn_implementation == "eager":
        return "it needs eager attention"
    return None
