"""Answers questions about a model from its config. Importing this loads neither torch nor transformers."""

import logging
from typing import Any

from swift.config.choices import Attention, Dtype

logger = logging.getLogger(__name__)


def context_length(config: Any) -> int | None:
    """Returns the longest sequence that the model was built for, or None if its config does not say."""
    text = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_seq_len", "seq_length"):
        if isinstance(limit := getattr(text, name, None), int) and limit > 0:
            rope = getattr(text, "rope_parameters", None) or {}
            return int(limit * rope["factor"]) if rope.get("rope_type") == "dynamic" else limit
    return None


def kv_cache_bytes_per_token(config: Any, width: int) -> int:
    """Counts keys and values in all layers, at `width` bytes per number."""
    text = config.get_text_config(decoder=True)
    hidden, heads = getattr(text, "hidden_size", 4096), getattr(text, "num_attention_heads", 1)
    size = (getattr(text, "num_key_value_heads", None) or heads) * (getattr(text, "head_dim", None) or hidden // heads)
    return int(2 * getattr(text, "num_hidden_layers", 32) * size * width)


def is_multimodal(config: Any) -> bool:
    import transformers

    if getattr(config, "vision_config", None) is None:
        return False
    own_code = "AutoModelForImageTextToText" in getattr(config, "auto_map", ())
    return own_code or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def is_encoder(config: Any) -> bool:
    """Tells whether tokens attend in both directions, as in BERT."""
    import transformers

    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_masked |= "AutoModelForMaskedLM" in getattr(config, "auto_map", ())
    return is_masked and not config.is_encoder_decoder and not getattr(config, "is_decoder", False)


def quantized_by(config: Any) -> str | None:
    """Names the method by which weights stay quantized in training. MXFP4 is dequantized, and so gives None."""
    return None if is_mxfp4(config) else _stored_as(config)


def is_mxfp4(config: Any) -> bool:
    return _stored_as(config) == "mxfp4"


def _stored_as(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def has_experts(config: Any) -> bool:
    return any("expert" in name and value for name, value in config.get_text_config(decoder=True).to_dict().items())


def own_dtype(config: Any) -> Dtype:
    own: Any = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    if own == "None" and is_mxfp4(config):  # Such a config may name no precision, and the rest of it is bfloat16.
        return "bfloat16"
    return own if own in ("bfloat16", "float16") else "float32"


def default_dtype(config: Any, on_gpu: bool) -> Dtype:
    """Most CPUs emulate 16-bit arithmetic, many times slower, and GPUs before Ampere emulate bfloat16."""
    own = own_dtype(config)
    if on_gpu and own == "bfloat16" and _a_gpu_emulates_bfloat16():
        logger.warning("This GPU has no bfloat16, so float16 is used. If that overflows, set --torch_dtype float32.")
        return "float16"
    return own if on_gpu else "float32"


def _a_gpu_emulates_bfloat16() -> bool:
    import torch

    from swift.llm.model.gpu import emulates_bfloat16

    # The first GPU stands for the job's. A rank on an older one warns for itself.
    return emulates_bfloat16(torch.device("cuda", 0))


def usable_attention(wanted: Attention | None, on_gpu: bool) -> Attention | None:
    """FlashAttention changes speed and not results, so its absence does not stop a job."""
    from transformers import utils

    if not wanted or not wanted.startswith("flash"):
        return wanted
    if on_gpu and getattr(utils, f"is_flash_attn_{wanted[-1]}_available")():
        return wanted
    logger.warning("--attn_impl %s is not available here, so torch's own attention kernel is used.", wanted)
    return None


def is_classifier(architectures: list[str] | None) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in architectures or ())
