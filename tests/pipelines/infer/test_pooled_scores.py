"""Rows of classifiers, embedding models and rerankers, and their metrics against scikit-learn's and SciPy's."""

import json
from dataclasses import replace

import numpy as np
import pytest

from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.chat.conversation import ParseOptions
from swift.llm.data.records import Record
from swift.llm.infer.pooling.outputs import OutputReader
from swift.llm.infer.pooling.questions import PooledQuestion
from swift.pipelines.infer.pooled_scores import pooled_sheet

RERANKER = PoolingSpec(task_type="reranker", is_encoder=True, chat=False)
EMBEDDING = replace(RERANKER, task_type="embedding")
SINGLE = replace(RERANKER, task_type="seq_cls", class_names=tuple("abcd"), problem_type="single_label_classification")
MULTI = replace(SINGLE, class_names=tuple(f"LABEL_{at}" for at in range(4)), problem_type="multi_label_classification")
REGRESSION = replace(SINGLE, class_names=("LABEL_0",), problem_type="regression")
ANSWERED = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def means(spec, responses, labels):
    lines = ({"response": response, "labels": label} for response, label in zip(responses, labels, strict=True))
    return pooled_sheet(lines, spec, 0.5, ()).means


def question(spec, row):
    return PooledQuestion.of(Record("rows:1", json.dumps(row)), ParseOptions(needs_answer=False), None, spec)


@pytest.mark.slow
def test_metrics_equal_scikit_learns():
    metrics, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
    rng = np.random.default_rng(0)
    ours, true = rng.choice(list("abc"), (2, 50)).tolist()
    assert means(SINGLE, ours, true) == pytest.approx(
        {"acc": metrics.accuracy_score(true, ours), "f1": metrics.f1_score(true, ours, average="macro")}
    )
    ours, true = rng.random((2, 50, 4)) < [0.5, 0.2, 0.1, 0]
    f1 = {average: metrics.f1_score(true, ours, average=average, zero_division=0) for average in ("macro", "micro")}
    assert means(MULTI, *([np.flatnonzero(row).tolist() for row in one] for one in (ours, true))) == pytest.approx(
        {"acc": metrics.accuracy_score(true, ours), "f1": f1["macro"], "f1_micro": f1["micro"]}
    )
    ours, true = rng.integers(0, 6, (2, 50)) / 5
    related = {"pearson": stats.pearsonr(ours, true)[0], "spearman": stats.spearmanr(ours, true)[0]}
    assert means(REGRESSION, ours, true) == pytest.approx(related | {"mse": metrics.mean_squared_error(true, ours)})
    assert means(EMBEDDING, ours, true) == means(RERANKER, ours, true) == pytest.approx(related)
    assert means(RERANKER, ours, true.round())["f1"] == pytest.approx(metrics.f1_score(true.round(), ours > 0.5))
    ours, true = rng.integers(0, 4, (2, 50, 5))  # Many scores are tied.
    assert means(RERANKER, ours.tolist(), true.tolist())["ndcg"] == pytest.approx(metrics.ndcg_score(true, ours))
    first = np.eye(5, dtype=int)[[0] * 50]
    assert means(RERANKER, ours.tolist(), first.tolist())["mrr"] == pytest.approx(
        metrics.label_ranking_average_precision_score(first, ours)
    )


def test_a_failed_row_counts_as_wrong_and_one_without_a_label_not_at_all():
    assert means(SINGLE, ["a", None, "b"], ["a", "a", None]) == pytest.approx({"acc": 1 / 2, "f1": 2 / 3})
    assert means(RERANKER, [[2, 1], None, [1, 2]], [[1, 0], [1, 0], None]) == {"mrr": 0.5, "ndcg": 0.5}


@pytest.mark.parametrize(
    ("spec", "row", "texts", "is_list", "label"),
    [
        (SINGLE, {"text": "t"}, 1, False, None),
        (SINGLE, {"text": "t", "label": -1}, 1, False, None),
        (SINGLE, {"text": "t", "label": 0}, 1, False, "a"),
        (SINGLE, {"sentence1": "t", "sentence2": "u", "label": "B"}, 1, False, "b"),
        (MULTI, {"text": "t", "label": ""}, 1, False, []),
        (MULTI, {"text": "t", "label": "2,0"}, 1, False, [0, 2]),
        (REGRESSION, {"text": "t", "label": -1}, 1, False, -1),
        (EMBEDDING, {"text": "t", "label": "spam"}, 1, False, None),
        (EMBEDDING, {"sentence1": "t", "sentence2": "u", "score": 0}, 2, False, 0),
        (EMBEDDING, {"anchor": "t", "positive": "u", "negative": "v"}, 3, True, [1, 0]),
        (RERANKER, {"query": "q", "positive": "u"}, 1, True, None),
        (RERANKER, {"query": "q", "documents": ["u", "v"], "labels": [0, 2]}, 2, True, [0, 2]),
        (RERANKER, {"messages": ANSWERED}, 1, False, None),
        (RERANKER, {"messages": ANSWERED, "rejected_response": "b"}, 2, True, [1, 0]),
    ],
)
def test_a_row_gives_its_texts_and_its_label(spec, row, texts, is_list, label):
    asked = question(spec, row)
    assert (asked.fault, len(asked.texts), asked.is_list, asked.kept["labels"]) == ("", texts, is_list, label)
    assert asked.is_answered_by(json.loads(json.dumps(asked.line([np.ones(1)] * texts, OutputReader(spec)))))


@pytest.mark.parametrize(
    ("spec", "row", "cause"),
    [
        (SINGLE, {"text": "t", "label": 7}, "out of range"),
        (SINGLE, {"other": "t"}, "has no text"),
        (RERANKER, {"query": "q"}, "has no positive"),
        (RERANKER, {"query": "q", "documents": ["u", ""]}, "is empty"),
        (RERANKER, {"query": "q", "documents": ["u", "v"], "labels": [1, 0, 0]}, "3 labels for 2 documents"),
    ],
)
def test_a_bad_row_is_named(spec, row, cause):
    asked = question(spec, row)
    error = asked.line(asked.fault, OutputReader(spec))["error"]
    assert error.startswith("rows:1: ")
    assert cause in error
