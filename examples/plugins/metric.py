"""Two metrics: --external_plugins examples/plugins/metric.py --metric same_words macro_f1"""

import re
from collections import Counter
from statistics import fmean

from swift.metrics import EvalMetrics, eval_metrics_map


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def same_words(response, label):
    """Scores one row. None leaves it out of the mean."""
    return None if label is None else words(response) == words(label)


class MacroF1(EvalMetrics):
    """Scores all rows at once, taking each distinct label for a class."""

    def compute_metrics(self, eval_prediction):
        rows = zip(eval_prediction.predictions, eval_prediction.label_ids, strict=True)
        pairs = [(words(response), words(label)) for response, label in rows if label is not None]
        given, expected = Counter(response for response, _ in pairs), Counter(label for _, label in pairs)
        right = Counter(label for response, label in pairs if response == label)
        return {"macro_f1": fmean(2 * right[name] / (given[name] + expected[name]) for name in expected)}


eval_metrics_map["same_words"] = same_words
eval_metrics_map["macro_f1"] = MacroF1
