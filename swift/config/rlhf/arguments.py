"""The flags of `swift rlhf`, besides those of `swift sft`."""

from dataclasses import dataclass
from typing import Literal, Self

from swift.config.errors import UsageError
from swift.config.flags import flag, needless, neutral_flag, tokens_flag, unsupported, weights_flag
from swift.config.model import TaskType
from swift.config.rlhf.grpo import GrpoFlags
from swift.config.train import PreviewArguments, TrainArguments

_LOSS_TYPES = {
    "dpo": (
        *("sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
        *("apo_zero", "apo_down", "discopop", "sft"),
    ),
    "kto": ("kto", "apo_zero_unpaired"),
    "cpo": ("sigmoid", "hinge", "ipo", "simpo"),
    "simpo": ("simpo",),
    "orpo": (),
    "rm": (),
    "grpo": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "fipo", "real"),
}
_SMOOTHED = {"sigmoid", "robust", "exo_pair", "aot", "aot_unpaired", "simpo"}
_USED_BY = {
    "ref_model ref_model_revision ref_adapters": ("dpo", "kto", "grpo"),
    "beta": ("dpo", "kto", "cpo", "simpo", "orpo", "grpo"),
    "rpo_alpha ld_alpha discopop_tau loss_weights": ("dpo",),
    "desirable_weight undesirable_weight": ("kto",),
    "cpo_alpha simpo_gamma": ("cpo", "simpo"),
    "center_rewards_coefficient": ("rm",),
}


@dataclass(frozen=True, kw_only=True)
class RLHFArguments(GrpoFlags, TrainArguments):
    """Preferences and rewards"""

    rlhf_type: Literal["dpo", "kto", "orpo", "simpo", "cpo", "rm", "grpo"] = flag(
        "dpo", "The algorithm; rm trains a reward model.", affects=("tokens", "weights")
    )
    beta: float | None = weights_flag(
        None, "Scale of the rewards, or GRPO's KL weight. Unset: 0.1; simpo: 2; grpo: 0.04.", at_least=0
    )
    loss_type: tuple[str, ...] = weights_flag(  # type: ignore[assignment]
        (),
        "The form of the loss; dpo mixes several. Unset: sigmoid, kto or grpo.",
        spellings={"aot_pair": "aot_unpaired"},
    )
    loss_weights: tuple[float, ...] = weights_flag((), "DPO: the weight of each loss_type. Unset: 1 each.")
    label_smoothing: float = weights_flag(0.0, "The share of pairs taken to be mislabelled.", at_least=0, below=0.5)
    rpo_alpha: float | None = weights_flag(None, "DPO: weight of the chosen answer's cross-entropy.", at_least=0)
    ld_alpha: float | None = weights_flag(None, "DPO: weight of the tokens past the shorter answer.", at_least=0)
    discopop_tau: float = weights_flag(0.05, "DPO: temperature of the discopop loss.", above=0)
    desirable_weight: float = weights_flag(1.0, "KTO: weight of the rows whose label is true.", at_least=0)
    undesirable_weight: float = weights_flag(1.0, "KTO: weight of the rows whose label is false.", at_least=0)
    cpo_alpha: float = weights_flag(1.0, "CPO and SimPO: weight of the chosen answer's cross-entropy.", at_least=0)
    simpo_gamma: float = weights_flag(1.0, "SimPO: the margin by which the chosen answer should win.")
    center_rewards_coefficient: float | None = weights_flag(None, "RM: pulls rewards towards zero.", at_least=0)
    ref_model: str | None = weights_flag(None, "The reference model. Unset: --model, without an adapter.")
    ref_model_revision: str | None = weights_flag(None, "Its branch, tag or commit on the hub.")
    ref_adapters: tuple[str, ...] = weights_flag((), "A LoRA adapter that is part of the reference model.")
    disable_dropout: bool = weights_flag(True, "Turn off the model's own dropout layers.")
    lora_dropout: float = weights_flag(0.0, "Dropout on the adapter's input.", at_least=0, below=1)
    loss_scale: str = tokens_flag("", "What is trained: default, last_round or all. Unset: last_round; orpo: default.")
    task_type: TaskType = neutral_flag("causal_lm", "Not needed: --rlhf_type rm implies seq_cls.")
    num_labels: int | None = unsupported("a reward model has one output", harmless=1)
    ref_model_type: str | None = needless("a model is handled by its structure, and not by a name")
    precompute_ref_log_probs: bool | None = needless(
        "that is done unless the reference is the adapter turned off, or the rows are streamed"
    )
    max_new_tokens: int | None = needless("GRPO's limit is --max_completion_length")
    predict_with_generate: bool = unsupported(
        "GRPO validates on its rewards, and `swift infer --metric` scores any checkpoint", harmless=False
    )

    def __post_init__(self) -> None:
        if (kind := str(self.rlhf_type).lower()) in ("ppo", "gkd"):
            raise UsageError(f"--rlhf_type {kind} is not supported. These are: {', '.join(_LOSS_TYPES)}.")
        object.__setattr__(self, "loss_scale", self.loss_scale or ("default" if kind == "orpo" else "last_round"))
        super().__post_init__()
        if unknown := [name for name in self.loss_type if name not in _LOSS_TYPES[kind]]:
            choices = f"takes {', '.join(_LOSS_TYPES[kind])}" if _LOSS_TYPES[kind] else "has only one loss"
            raise UsageError(f"--loss_type {unknown[0]} does not fit --rlhf_type {kind}, which {choices}.")
        if len(self.loss_type) > 1 and kind != "dpo":
            raise UsageError(f"--loss_type takes one name with --rlhf_type {kind}. Only dpo mixes losses.")
        if kind == "dpo" and len(self.loss_weights) not in (0, count := len(self.loss_types)):
            raise UsageError(f"--loss_weights has {len(self.loss_weights)} values, and --loss_type has {count}.")
        if len(self.ref_adapters) > 1:
            raise UsageError("--ref_adapters takes one folder.")
        if self.task_type != "causal_lm" and (kind, self.task_type) != ("rm", "seq_cls"):
            raise UsageError(f"--task_type {self.task_type} does not fit --rlhf_type {kind}. Leave it out.")
        if self.truncation_strategy == "split":
            raise UsageError("--truncation_strategy split would cut a row's answers apart. Use delete, left or right.")
        if kind == "grpo":
            self._settle_grpo()
        elif self.beta == 0:
            raise UsageError(f"--beta takes a value above 0 with --rlhf_type {kind}.")

    def _settle_grpo(self) -> None:
        self.check_grpo()
        if self.sync_ref_model and self.kl_weight and self.tuner_type != "full":
            raise UsageError("--sync_ref_model mixes whole weights, so it needs --tuner_type full.")
        if self.min_ranks:
            raise UsageError("--min_ranks does not work with GRPO, whose engines keep their number of devices.")
        if self.use_vllm and self.new_special_tokens:
            raise UsageError("vLLM cannot take --new_special_tokens. Add them in SFT first, or leave out --use_vllm.")

    def with_task_defaults(self) -> Self:
        """GRPO has other defaults for some flags of `swift sft`."""
        if self.rlhf_type != "grpo":
            return self
        defaults = {"truncation_strategy": "left", "metric_for_best_model": "reward"}
        return self.filled_in(**{name: value for name, value in defaults.items() if name not in self.given})

    @property
    def kl_weight(self) -> float:
        return 0.04 if self.beta is None else self.beta

    @property
    def loss_types(self) -> tuple[str, ...]:
        return self.loss_type or _LOSS_TYPES[self.rlhf_type][:1]

    @property
    def reward_scale(self) -> float:
        return self.beta or (2.0 if self.rlhf_type == "simpo" else 0.1)

    @property
    def pools(self) -> bool:
        return False

    def idle_sampling_flags(self) -> list[str]:
        """The other sampling flags are GRPO's here."""
        return self.without_effect((True, "in swift rlhf", "separate_reasoning"))

    def idle_flags(self) -> list[str]:
        kind, losses = self.rlhf_type, {*self.loss_types}
        of_grpo = " ".join(name for name in vars(self) if name in GrpoFlags.__dataclass_fields__ and self.works(name))
        own = self.idle_grpo_flags(self.loss_types[0], self.kl_weight > 0) if kind == "grpo" else []
        own += self.without_effect(
            (kind != "grpo", f"with --rlhf_type {kind}, which generates nothing", of_grpo),
            (kind == "grpo", "in GRPO, whose batches are counted in completions", "packing dataloader_drop_last"),
            (kind == "grpo" and "loss_scale" in self.given, "in GRPO, which trains what was sampled", "loss_scale"),
            (kind == "grpo" and not self.kl_weight, "with --beta 0", "ref_model ref_adapters"),
            *((kind not in users, f"with --rlhf_type {kind}", names) for names, users in _USED_BY.items()),
            (not losses & _SMOOTHED, "on this loss", "label_smoothing"),
            (kind == "dpo" and "discopop" not in losses, "without --loss_type discopop", "discopop_tau"),
            (kind == "cpo" and "simpo" not in losses, "without --loss_type simpo", "simpo_gamma"),
            (kind in ("dpo", "kto", "grpo") and not self.ref_model, "without --ref_model", "ref_model_revision"),
            (kind == "rm" and "loss_scale" in self.given, "on a reward model, which scores whole chats", "loss_scale"),
        )
        return super().idle_flags() + own


@dataclass(frozen=True, kw_only=True)
class RLHFPreviewArguments(RLHFArguments, PreviewArguments):
    """`swift preview --rlhf_type`"""
