"""The two backends, for a model that gives a class, a vector or a score. Both return raw logits or pooled states."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift.config.pooling.spec import PoolingSpec
from swift.llm.infer.engines.backends import BASE, Transformers, Vllm, as_chat
from swift.llm.infer.messages import Piece, Request

_VLLM_POOLING = {"lasttoken": "LAST", "mean": "MEAN", "cls": "CLS"}
_VLLM_ENCODERS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "modernbert": "ModernBert"}
_CHANGES_LOGITS = ("final_logit_softcapping", "logits_scaling", "logit_scale")


class _PoolingReplies:
    def read(self, event: Mapping[str, Any]) -> Piece:
        (result,) = event["data"]
        return Piece(finish_reason="stop", values=(result["score"],) if "score" in result else tuple(result["data"]))


class PoolingTransformers(_PoolingReplies, Transformers):
    def ask(self, request: Request, streaming: bool) -> tuple[str, dict[str, Any]]:
        return "/pooling", super().ask(request, streaming)[1]


@dataclass(frozen=True, kw_only=True)
class PoolingVllm(_PoolingReplies, Vllm):
    def ask(self, request: Request, streaming: bool) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {"model": BASE, "use_activation": False}
        if request.pair:
            return "/score", body | {"text_1": request.pair[0], "text_2": request.pair[1]}
        prompt = {"messages": as_chat(request.prompt)} if request.prompt.media else {"input": request.prompt.ids}
        return "/pooling", body | prompt | {"task": self.options["convert"], "add_special_tokens": False}


def pooling_options(spec: PoolingSpec, config: Any, tokenizer: Any) -> dict[str, Any]:
    """Returns options of `vllm serve`."""
    embeds, overrides = spec.task_type == "embedding", dict[str, Any]()
    options: dict[str, Any] = {"runner": "pooling", "convert": "embed" if embeds else "classify"}
    if embeds or not spec.is_encoder:
        options["pooler_config"] = {"task": options["convert"], "pooling_type": _VLLM_POOLING[spec.pooling]}
    if embeds and config.model_type in _VLLM_ENCODERS:
        overrides["architectures"] = [f"{_VLLM_ENCODERS[config.model_type]}Model"]
    if spec.answer_ids:
        no_and_yes = tokenizer.convert_ids_to_tokens(list(reversed(spec.answer_ids)))
        overrides |= {"classifier_from_token": no_and_yes, "method": "from_2_way_softmax"}
    return options | {"hf_overrides": overrides}


def why_vllm_cannot_pool(spec: PoolingSpec, config: Mapping[str, Any]) -> str | None:
    text, family = config.get("text_config") or config, config.get("model_type")
    reasons = {
        f"it has no {spec.pooling} pooling": spec.pooling not in _VLLM_POOLING,
        f"its encoders are {', '.join(_VLLM_ENCODERS)}, and this is {family}": spec.is_encoder
        and family not in _VLLM_ENCODERS
        and "auto_map" not in config,
        "its reranker would not scale or cap the logits as this model does": spec.answer_ids
        and any(text.get(name) not in (None, 1) for name in _CHANGES_LOGITS),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
