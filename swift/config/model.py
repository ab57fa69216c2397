"""Flags that say which model is loaded, and how. Every command that takes a model has them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from swift.config.choices import Attention, Dtype
from swift.config.errors import UsageError
from swift.config.flags import Flags, needless, neutral_flag, rounding_flag, tokens_flag, weights_flag
from swift.config.media import MediaLimits
from swift.config.values import without_none

TaskType = Literal["causal_lm", "seq_cls", "embedding", "reranker", "generative_reranker"]
ExpertsKernel = Literal["grouped_mm", "batched_mm", "eager"]
PackedDtype = Literal["uint8", "bfloat16", "float16", "float32"]
DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "auto": "none"}
FOUR_BIT_FLAGS = "bnb_4bit_compute_dtype bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage"
_EXPORT_METHODS = ("fp8", "gptq", "gptq_v2", "awq")


@dataclass(frozen=True, kw_only=True)
class HubFlags(Flags):
    """Hubs"""

    use_hf: bool | None = neutral_flag(None, "False takes ids from ModelScope; also USE_HF. Unset: Hugging Face.")
    hub_token: str | None = neutral_flag(None, "The hub's token, never recorded; HF_TOKEN is safer.", secret=True)


@dataclass(frozen=True, kw_only=True)
class ModelFlags(HubFlags):
    """Model"""

    model: str = weights_flag(
        "", "A folder, or a hub id, which may begin hf:: or ms::.", aliases=("model_id_or_path", "model_name_or_path")
    )
    model_revision: str | None = weights_flag(None, "The hub model's branch, tag or commit.")
    torch_dtype: Dtype | None = weights_flag(
        None,
        "Precision of the forward pass. Unset: the model's own on GPUs, float32 on CPUs.",
        aliases=("dtype",),
        spellings=DTYPE_SPELLINGS,
    )
    attn_impl: Attention | None = rounding_flag(
        None, "Kernel; flash_attn is flash_attention_2. Unset: torch's.", spellings={"flash_attn": "flash_attention_2"}
    )
    experts_impl: ExpertsKernel | None = rounding_flag(None, "Kernel for MoE experts. Unset: transformers' choice.")
    trust_remote_code: bool = neutral_flag(False, "Allow a model to run the Python code that it ships with.")
    external_plugins: tuple[str, ...] = weights_flag(
        (), "Python files to import before the model is read, on every rank.", aliases=("custom_register_path",)
    )
    chat_template: str | None = tokens_flag(None, "A Jinja file to use in place of the model's chat template.")
    new_special_tokens: tuple[str, ...] = weights_flag((), "Tokens to add to the vocabulary, or a .txt file of them.")
    rope_scaling: str | None = weights_flag(
        None, "Stretch the positions: linear, dynamic, yarn, or their settings as JSON.", spellings={"None": ""}
    )
    max_model_len: int | None = weights_flag(None, "The context length, which rope_scaling stretches to.", at_least=2)
    max_pixels: int | None = tokens_flag(None, "Larger images are shrunk to this area; also MAX_PIXELS.", at_least=1)
    model_kwargs: Mapping[str, Any] | None = tokens_flag(None, 'Media variables, as in {"fps_max_frames": 8}.')
    quant_method: Literal["bnb"] | None = weights_flag(None, "Quantize weights on loading, with bitsandbytes (QLoRA).")
    quant_bits: int | None = weights_flag(None, "4 or 8. Unset: 4 with quant_method.", aliases=("quantization_bit",))
    bnb_4bit_compute_dtype: Dtype | None = weights_flag(None, "Unset: torch_dtype.", spellings=DTYPE_SPELLINGS)
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = weights_flag("nf4", "The 4-bit number format.")
    bnb_4bit_use_double_quant: bool = weights_flag(True, "Quantize the scales too.")
    bnb_4bit_quant_storage: PackedDtype = neutral_flag("uint8", "The type that holds the packed weights.")
    template: str | None = needless("the model's own chat template is used; --chat_template FILE gives another")
    model_type: str | None = needless("a model is handled by its structure, and not by a name")
    check_model: bool | None = needless("a local model is never compared with a hub")
    task_type: TaskType = neutral_flag("causal_lm", "What the model gives: text, a class, a vector or a score.")

    def __post_init__(self) -> None:
        method = str(self.quant_method).lower()
        taken = get_args(without_none(self.__dataclass_fields__["quant_method"].type))
        if method in _EXPORT_METHODS and method not in taken:
            raise UsageError(
                f"--quant_method {method} is only for `swift export`, and `swift infer` reads its result with no "
                "such flag. Training and inference quantize weights as they load only with --quant_method bnb."
            )
        super().__post_init__()
        if self.quant_bits not in (None, 4, 8):
            raise UsageError(f"--quant_bits takes 4 or 8, not {self.quant_bits}.")

    @property
    def bits(self) -> int | None:
        return self.quant_bits or (4 if self.quant_method else None)

    @property
    def media_limits(self) -> MediaLimits:
        return MediaLimits.read(os.environ, self.max_pixels, self.model_kwargs)

    def idle_flags(self) -> list[str]:
        return super().idle_flags() + self.without_effect((self.bits != 4, "without --quant_bits 4", FOUR_BIT_FLAGS))
