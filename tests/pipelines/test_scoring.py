"""One set of metrics scores result lines. The user's code runs in other processes, and its faults are named."""

from pathlib import Path

import psutil
import pytest

from swift.config.errors import UsageError
from swift.llm.model.loading.source import ModelSource
from swift.metrics import eval_metrics_map
from swift.pipelines.metric_process import MetricError
from swift.pipelines.scoring import Scoring, metric_for

PLUGIN = Path(__file__).parents[1] / "support" / "metric_plugin.py"


def line(response, label, **columns):
    failure = {"error": "it failed"} if response is None else {}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": response}]
    return {"response": response, "labels": label, "messages": messages, **columns, **failure}


def line_of(mark):
    lines = PLUGIN.read_text().splitlines()
    return next(f"{PLUGIN}:{number}" for number, text in enumerate(lines, 1) if text.endswith(f"# {mark}"))


def test_failed_rows_are_wrong_and_rows_without_a_label_are_left_out():
    lines = [line("a", "a "), line(None, ""), line("c", None), line("1", "b")]
    with Scoring(["acc", "tool_call", "json_valid"], (), "--metric") as scoring:
        assert scoring.means(lines) == pytest.approx(
            {"acc": 1 / 3, "tool_call_match": 2 / 3, "tool_name_match": 2 / 3, "json_valid": 1 / 4}
        )
        assert scoring.means([]) == {}


def test_separated_reasoning_is_taken_out_of_the_label_too():
    lines = [line("4", "<think>2 and 2</think>\n\n4"), line("5", "5"), line("6", None)]
    for separates, share in (True, 1), (False, 0.5):
        with Scoring(["acc"], (), "--metric", flags={"separate_reasoning": separates}) as scoring:
            assert scoring.means(lines) == {"acc": share}


def test_scores_name_their_metric_and_unknown_names_are_refused():
    keys = ["rouge-l", "bleu-4", "json_fields/a.b", "format", "loss"]
    assert list(map(metric_for, keys)) == ["rouge", "bleu", "json", "format", None]
    assert {*Scoring(["nlg", "ROUGE"], (), "--metric").keys} == {"rouge-1", "rouge-2", "rouge-l", "bleu-4"}
    with pytest.raises(UsageError, match=r"--metric rogue is unknown\. Did you mean rouge\?"):
        Scoring(["rogue"], (), "--metric")


@pytest.mark.parametrize("registered", [lambda completions, **columns: [1], (len, None)], ids=["reward", "tuple"])
def test_what_is_no_metric_is_refused_at_once(monkeypatch, registered):
    monkeypatch.setitem(eval_metrics_map, "mine", registered)
    with pytest.raises(UsageError, match=r"must be a function of \(response, label\)"):
        Scoring(["mine"], (), "--metric")


@pytest.mark.full
def test_the_example_plugin():
    lines = [line("Yes.", "yes"), line("yes", "no"), line("no", "no"), line("no", "no")]
    with Scoring(["same_words", "macro_f1"], [PLUGIN.parents[2] / "examples/plugins/metric.py"], "--metric") as scoring:
        assert scoring.means(lines) == pytest.approx({"same_words": 3 / 4, "macro_f1": (2 / 3 + 4 / 5) / 2})


@pytest.mark.full
def test_rewards_of_length_count_the_answers_tokens(tiny_model):
    source = ModelSource("tiny", tiny_model)
    count = len(source.tokenizer().encode("Hello there", add_special_tokens=False))
    flags = {"max_completion_length": count + 1, "soft_cache_length": 2}
    with Scoring(["soft_overlong"], (), "--metric", flags=flags, source=source) as scoring:
        assert scoring.means([line("Hello there", None)]) == {"soft_overlong": -0.5}


def test_labels_with_endless_keys_get_a_bounded_number_of_scores():
    lines = [line("{}", f'{{"id": 1, "key{number}": 2}}') for number in range(200)]
    means = Scoring(["json"], (), "--metric").means(lines)
    assert len(means) == 3 + 50
    assert "json_fields/id" in means


@pytest.mark.slow
def test_the_users_metrics_and_rewards_get_the_rows_columns():
    lines = [line("a a a a", "x", gold="a a a a", weight=4), line("b", "x"), line(None, "x"), line("b", None, weight=2)]
    names, before = ["signed", "weighted", "lengths", "whole", "repetition"], psutil.Process().children()
    with Scoring(names, [PLUGIN], "--metric", flags={"columns": {"gold": "solution"}}) as scoring:
        sheet = scoring.sheet(lines)
        assert scoring.keys == ("signed", "weighted", "lengths", "distinct", "repetition")
    assert sheet.means == pytest.approx(
        {"signed": -1 / 3, "weighted": 2, "length": 9 / 4, "weight": 2, "distinct": 3, "repetition": -1 / 4}
    )
    assert (sheet.ranked_by, list(sheet.by_row[:3])) == ("signed", [1, -1, -1])
    assert psutil.Process().children() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "says", "mark", "code"),
    [
        ("holds the GIL", "gave no answer in 1 s", "holds the GIL", 3),
        pytest.param("raises", "raised KeyError: 'b'", "raises", 1, marks=pytest.mark.full),
        pytest.param("sleeps", "gave no answer in 1 s", "sleeps", 3, marks=pytest.mark.full),
        pytest.param("crashes", "ended its process", "crashes", 1, marks=pytest.mark.full),
        pytest.param("NaN", "returned nan", "definition", 1, marks=pytest.mark.full),
        pytest.param("text", "returned '1', not a number", "definition", 1, marks=pytest.mark.full),
        pytest.param("list", "returned [1], not a number", "definition", 1, marks=pytest.mark.full),
        pytest.param("name", "returned a score named 'rows'", "definition", 1, marks=pytest.mark.full),
    ],
)
def test_a_fault_is_named_by_its_line_and_row(fault, says, mark, code):
    with Scoring(["faulty"], [PLUGIN], "--metric", flags={"stall_timeout": 1}) as scoring:
        with pytest.raises(MetricError) as raised:
            scoring.means([line("a", "a"), line("b", "b", fault=fault)])
        assert scoring.means([line("a", "a")]) == {"faulty": 1}
    assert f"The metric faulty {says}" in str(raised.value)
    assert f"at {line_of(mark)}, on row 2." in str(raised.value)
    assert raised.value.exit_code == code
