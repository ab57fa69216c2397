"""Tells from how a model is built whether its rows can be split. The model needs no weights for that."""

from typing import Any

from swift.config.errors import UsageError
from swift.llm.model.config import is_encoder
from swift.llm.model.structure import attending_model, why_rows_need_padding


def why_not_split(base: Any, with_media: bool) -> str | None:
    """Tokens may meet only in attention, and only in the kinds that the padding-free kernel computes."""
    model = attending_model(base)
    config = model.config.get_text_config(decoder=True)
    if reason := why_rows_need_padding(base, with_media):
        return reason
    if getattr(config, "attn_logit_softcapping", None):
        return "its attention has a soft cap"
    if any(name.endswith("sinks") for name, _ in model.named_parameters()):
        return "its attention has sinks"
    if is_encoder(config) and "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "its attention has a window in both directions"
    return None


def cannot_split(base: Any, reason: str) -> UsageError:
    return UsageError(
        f"--sequence_parallel_size cannot split the rows of {type(base).__name__}: {reason}. Leave the flag out."
    )
