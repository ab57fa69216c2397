"""Flags that say which model is loaded, and how. Every command that takes a model has them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift.config.choices import Attention, Dtype
from swift.config.errors import UsageError
from swift.config.flags import Flags, flag, needless, unsupported
from swift.config.media import MediaLimits

DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "auto": "none"}
OF_4_BITS = "bnb_4bit_compute_dtype bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage"


@dataclass(frozen=True, kw_only=True)
class HubFlags(Flags):
    """Hubs"""

    use_hf: bool | None = flag(
        None, "False takes ids from ModelScope; also USE_HF. Unset: Hugging Face.", affects="nothing"
    )
    hub_token: str | None = flag(
        None, "The hub's access token; HF_TOKEN is safer. It is never recorded.", affects="nothing", secret=True
    )


@dataclass(frozen=True, kw_only=True)
class ModelFlags(HubFlags):
    """Model"""

    model: str = flag(
        "",
        "A local folder, or a hub id, which may begin hf:: or ms::.",
        affects="weights",
        aliases=("model_id_or_path", "model_name_or_path"),
    )
    model_revision: str | None = flag(None, "The hub model's branch, tag or commit.", affects="weights")
    torch_dtype: Dtype | None = flag(
        None,
        "Precision of the forward pass. Unset: the model's own on GPUs, float32 on CPUs.",
        affects="weights",
        aliases=("dtype",),
        spellings=DTYPE_SPELLINGS,
    )
    attn_impl: Attention | None = flag(
        None,
        "Attention kernel; flash_attn means flash_attention_2. Unset: torch's own.",
        affects="rounding",
        spellings={"flash_attn": "flash_attention_2"},
    )
    experts_impl: Literal["grouped_mm", "batched_mm", "eager"] | None = flag(
        None, "Kernel for a mixture's experts. Unset: transformers' choice.", affects="rounding"
    )
    trust_remote_code: bool = flag(False, "Allow a model to run the Python code that it ships with.", affects="nothing")
    external_plugins: tuple[str, ...] = flag(
        (),
        "Python files to import before the model is read, on every rank.",
        affects="weights",
        aliases=("custom_register_path",),
    )
    chat_template: str | None = flag(
        None, "A Jinja file to use in place of the model's chat template.", affects="tokens"
    )
    new_special_tokens: tuple[str, ...] = flag(
        (), "Tokens to add to the vocabulary, or a .txt file of them.", affects="weights"
    )
    rope_scaling: str | None = flag(
        None,
        "Stretch the positions: linear, dynamic, yarn, or their settings as JSON.",
        affects="weights",
        spellings={"None": ""},
    )
    max_model_len: int | None = flag(
        None, "The context length, which rope_scaling stretches to.", affects="weights", at_least=2
    )
    max_pixels: int | None = flag(
        None, "Larger images are shrunk to this area; also MAX_PIXELS.", affects="tokens", at_least=1
    )
    model_kwargs: Mapping[str, Any] | None = flag(
        None, 'Variables for images and video, as in {"fps_max_frames": 8}.', affects="tokens"
    )
    quant_method: Literal["bnb"] | None = flag(
        None, "Quantize the weights as they load, with bitsandbytes (QLoRA).", affects="weights"
    )
    quant_bits: int | None = flag(
        None, "4 or 8. Unset: 4 with quant_method.", affects="weights", aliases=("quantization_bit",)
    )
    bnb_4bit_compute_dtype: Dtype | None = flag(
        None, "Unset: torch_dtype.", affects="weights", spellings=DTYPE_SPELLINGS
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = flag("nf4", "The 4-bit number format.", affects="weights")
    bnb_4bit_use_double_quant: bool = flag(True, "Quantize the scales too.", affects="weights")
    bnb_4bit_quant_storage: Literal["uint8", "bfloat16", "float16", "float32"] = flag(
        "uint8", "The type that holds the packed weights.", affects="nothing"
    )
    template: str | None = needless("the model's own chat template is used; --chat_template FILE gives another")
    model_type: str | None = needless("a model is handled by its structure, and not by a name")
    check_model: bool | None = needless("a local model is never compared with a hub")
    task_type: str = unsupported("only generative models (causal_lm) are", harmless="causal_lm")

    def __post_init__(self) -> None:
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
        return super().idle_flags() + self.without_effect((self.bits != 4, "without --quant_bits 4", OF_4_BITS))
