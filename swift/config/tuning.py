"""Flags that say which weights are trained, and on what loss."""

import re
from dataclasses import dataclass

from swift.config.choices import ModelPart, Tuner
from swift.config.errors import UsageError
from swift.config.flags import Flags, weights_flag

ADAPTER_FLAGS = (
    *("lora_rank", "lora_alpha", "lora_dropout", "target_modules", "target_regex", "modules_to_save"),
    *("use_dora", "use_rslora", "init_weights"),
)
_INITS = re.compile(r"true|false|gaussian|orthogonal|olora|pissa(_niter_\d+)?")


@dataclass(frozen=True, kw_only=True)
class TuningFlags(Flags):
    """What is trained"""

    tuner_type: Tuner = weights_flag(
        "lora", "lora_llm adapts the language model, and trains the rest in full.", aliases=("train_type", "sft_type")
    )
    lora_rank: int = weights_flag(8, "Rank of the adapter.", at_least=1)
    lora_alpha: float = weights_flag(32.0, "The adapter's output is scaled by lora_alpha / lora_rank.", above=0)
    lora_dropout: float = weights_flag(0.05, "Dropout on the adapter's input.", at_least=0, below=1)
    target_modules: tuple[str, ...] = weights_flag(
        ("all-linear",),
        "Ends of the names of the modules to adapt; all-linear leaves out the output head.",
        aliases=("lora_target_modules",),
        spellings={"ALL": "all-linear"},
    )
    target_regex: str | None = weights_flag(None, "Adapt modules whose whole name matches, not target_modules.")
    modules_to_save: tuple[str, ...] = weights_flag((), "Modules to train in full beside the adapter, such as lm_head.")
    use_dora: bool = weights_flag(False, "Also learn the length of each adapted weight's rows (DoRA).")
    use_rslora: bool = weights_flag(False, "Scale by lora_alpha / sqrt(lora_rank) (rsLoRA).")
    init_weights: str = weights_flag(
        "true", "The adapter's first values: true, false, gaussian, orthogonal, olora, pissa or pissa_niter_N."
    )
    adapters: tuple[str, ...] = weights_flag((), "A LoRA adapter's folder, to start from its weights.")
    freeze_vit: bool | None = weights_flag(None, "Leave the vision tower untrained. Unset: true, except with lora_llm.")
    freeze_aligner: bool | None = weights_flag(None, "Freeze the projector. Unset: true, except with lora_llm.")
    freeze_llm: bool = weights_flag(False, "Leave the language model untrained.")
    vit_lr: float | None = weights_flag(None, "Peak rate of the vision tower. Unset: learning_rate.", at_least=0)
    aligner_lr: float | None = weights_flag(None, "Peak rate of the projector. Unset: learning_rate.", at_least=0)
    router_aux_loss_coef: float = weights_flag(0.0, "Weight of the loss that balances a mixture's experts.", at_least=0)
    neftune_noise_alpha: float | None = weights_flag(None, "Noise on the embeddings in training (NEFTune).", at_least=0)
    enable_dft_loss: bool = weights_flag(False, "In training, weigh each token's loss by its probability (DFT).")

    def __post_init__(self) -> None:
        given: object = self.init_weights
        object.__setattr__(self, "init_weights", str(given).lower())  # A Python caller may pass True.
        super().__post_init__()
        if not self.target_modules:
            raise UsageError("--target_modules needs at least one name, or all-linear.")
        if len(self.adapters) > 1:
            raise UsageError("--adapters takes one folder for training.")
        if not _INITS.fullmatch(self.init_weights):
            raise UsageError(
                f"--init_weights {given} is not supported. Use true, false, gaussian, orthogonal, olora or pissa."
            )
        try:
            re.compile(self.target_regex or "")
        except re.error as error:
            raise UsageError(f"--target_regex {self.target_regex} is no regular expression: {error}.") from None

    @property
    def train_type(self) -> str:
        return self.tuner_type

    @property
    def init_changes_the_base(self) -> bool:
        return self.tuner_type != "full" and self.init_weights.startswith(("pissa", "olora"))

    @property
    def frozen_parts(self) -> frozenset[ModelPart]:
        given: dict[ModelPart, bool | None] = {
            "llm": self.freeze_llm,
            "vit": self.freeze_vit,
            "aligner": self.freeze_aligner,
        }
        unset = self.tuner_type != "lora_llm"
        return frozenset(part for part, frozen in given.items() if (unset if frozen is None else frozen))

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect(
            (self.tuner_type == "full", "in full training", " ".join(ADAPTER_FLAGS)),
            (self.tuner_type != "full" and self.target_regex, "beside --target_regex", "target_modules"),
            ("vit" in self.frozen_parts, "while the tower is frozen (--freeze_vit)", "vit_lr"),
            ("aligner" in self.frozen_parts, "while the projector is frozen (--freeze_aligner)", "aligner_lr"),
        )
