"""The metrics of generated answers, and the registry that a file of `--external_plugins` adds its own to."""

from swift.metrics.base import EvalMetrics, EvalPrediction
from swift.metrics.mapping import eval_metrics_map
from swift.metrics.nlg import bleu, compute_rouge_bleu, rouge
from swift.metrics.structured import json_scores, read_json_answer, tool_call_scores

__all__ = [
    "EvalMetrics",
    "EvalPrediction",
    "bleu",
    "compute_rouge_bleu",
    "eval_metrics_map",
    "json_scores",
    "read_json_answer",
    "rouge",
    "tool_call_scores",
]
