"""What this layer is told of a model. Fields are named for the flags that they come from."""

from dataclasses import dataclass

from swift.config.choices import Attention, Dtype, ModelPart, Tuner
from swift.llm.hub import HubSettings


@dataclass(frozen=True, kw_only=True)
class SourceSettings(HubSettings):
    """Which model it is, and what is changed about its tokenizer and config."""

    model: str
    model_revision: str | None = None
    trust_remote_code: bool = False
    external_plugins: tuple[str, ...] = ()
    chat_template: str | None = None
    new_special_tokens: tuple[str, ...] = ()
    rope_scaling: str | None = None
    max_model_len: int | None = None
    max_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    torch_dtype: Dtype | None
    attn_impl: Attention | None
    experts_impl: str | None
    bits: int | None
    bnb_4bit_compute_dtype: Dtype | None
    bnb_4bit_quant_type: str
    bnb_4bit_use_double_quant: bool
    bnb_4bit_quant_storage: str


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    tuner_type: Tuner
    frozen_parts: frozenset[ModelPart]
    lora_rank: int
    lora_alpha: float
    lora_dropout: float
    target_modules: tuple[str, ...]
    target_regex: str | None
    modules_to_save: tuple[str, ...]
    new_special_tokens: tuple[str, ...]
    use_dora: bool
    use_rslora: bool
    init_weights: str
    disable_dropout: bool = False


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """What training adds to a task's loss. Validation has none of it."""

    router_aux_loss_coef: float = 0.0
    neftune_noise_alpha: float | None = None
    enable_dft_loss: bool = False
