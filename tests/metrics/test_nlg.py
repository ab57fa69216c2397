"""ROUGE and BLEU equal those of rouge-score and NLTK."""

import warnings
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift.metrics import bleu, compute_rouge_bleu, rouge

WORDS = ["the", "The", "cat", "sat", "a", "on", "mat", "42", "x1", ",", ".", "_", '"', "-"]
tokens = st.lists(st.sampled_from(WORDS), max_size=90)
SCRIPTS = [
    ("今天天气很好，用GPU训练。", "今 天 天 气 很 好 用 gpu 训 练", "今天用GPU训练模型", "今 天 用 gpu 训 练 模 型"),  # noqa: RUF001
    ("コーヒーを飲む", "コ ー ヒ ー を 飲 む", "コーヒーが好き", "コ ー ヒ ー が 好 き"),
    ("मुझे हिंदी पसंद है।", "मुझे हिंदी पसंद है", "मुझे चाय पसंद है", "मुझे चाय पसंद है"),
    ("กินข้าว", "กิ น ข้ า ว", "กินน้ำ", "กิ น น้ ำ"),
    ("Привет, мир", "привет мир", "привет всем", "привет всем"),
    ("안녕 세상", "안녕 세상", "안녕 친구", "안녕 친구"),
    ("Cafe\u0301 crème", "café crème", "café noir", "café noir"),
]


def reference_rouge(response, label, tokenizer=None):
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=tokenizer).score(label, response)
    return {f"rouge-{name[-1].lower()}": 100 * score.fmeasure for name, score in scores.items()}


@pytest.mark.slow
@settings(max_examples=100, deadline=None)
@given(tokens, tokens, st.sampled_from([" ", "", "\n"]))
def test_rouge_equals_rouge_score(ours, theirs, space):
    response, label = space.join(ours), space.join(theirs)
    assert rouge(response, label) == pytest.approx(reference_rouge(response, label))


@pytest.mark.slow
@settings(max_examples=100, deadline=None)
@given(tokens, tokens)
def test_bleu_equals_nltk(ours, theirs):
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    with warnings.catch_warnings(action="ignore"):
        expected = sentence_bleu([theirs], ours, smoothing_function=SmoothingFunction().method3)
    assert bleu(" ".join(ours), " ".join(theirs))["bleu-4"] == pytest.approx(100 * expected)


@pytest.mark.slow
@pytest.mark.parametrize(("response", "ours", "label", "theirs"), SCRIPTS, ids=range(len(SCRIPTS)))
def test_other_scripts_are_cut_into_these_words(response, ours, label, theirs):
    assert rouge(response, label) == pytest.approx(reference_rouge(ours, theirs, SimpleNamespace(tokenize=str.split)))


def test_a_case_worked_by_hand():
    assert compute_rouge_bleu(["the cat sat down", ""], ["The cat lay down.", "a"]) == pytest.approx(
        {
            "rouge-1": 75 / 2,
            "rouge-2": 50 / 3,
            "rouge-l": 75 / 2,
            "bleu-4": 50 * 0.7788008 * (1 / 2 / 6 / 8 / 8) ** 0.25,
        }
    )
    assert rouge("你好", "好你")["rouge-l"] == 50
