"""The metrics by name."""

from typing import Any

from swift.metrics.base import BuiltinMetric
from swift.metrics.nlg import bleu, rouge
from swift.metrics.structured import json_scores, tool_call_scores

_ROUGE = ("rouge-l", "rouge-1", "rouge-2")


def _exact_match(key: str) -> BuiltinMetric:
    return BuiltinMetric((key,), lambda response, label: {key: float(response.strip() == label.strip())})


eval_metrics_map: dict[str, Any] = {
    "acc": _exact_match("acc"),
    "exact_match": _exact_match("exact_match"),
    "rouge": BuiltinMetric(_ROUGE, rouge),
    "bleu": BuiltinMetric(("bleu-4",), bleu),
    "nlg": BuiltinMetric((*_ROUGE, "bleu-4"), lambda response, label: rouge(response, label) | bleu(response, label)),
    "json": BuiltinMetric(("json_fields", "json_match", "json_valid"), json_scores, needs_label=False),
    "tool_call": BuiltinMetric(("tool_call_match", "tool_name_match"), tool_call_scores),
}
