"""ROUGE and BLEU, from 0 to 100, for text in any script."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import regex
from rapidfuzz.distance import LCSseq

# These scripts put no spaces between words, so each character, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_WORD = regex.compile(rf"{_LETTER}[{_LETTER}\p{{M}}]*|{_UNSPACED}\p{{M}}*", regex.VERSION1)
_WORD_OR_SIGN = regex.compile(rf"{_WORD.pattern}|\S", regex.VERSION1)


def rouge(response: str, label: str) -> dict[str, float]:
    """Returns F1 scores over lower-case words, as rouge-score does without stemming."""
    ours, theirs = (_WORD.findall(unicodedata.normalize("NFC", text.lower())) for text in (response, label))
    scores = {}
    for size in (1, 2):
        a, b = _grams(ours, size), _grams(theirs, size)
        scores[f"rouge-{size}"] = 200 * (a & b).total() / max(1, a.total() + b.total())
    return scores | {"rouge-l": 200 * LCSseq.similarity(ours, theirs) / max(1, len(ours) + len(theirs))}


def bleu(response: str, label: str) -> dict[str, float]:
    """Returns NLTK's sentence BLEU with smoothing method 3, over words and punctuation. Case counts."""
    ours, theirs = (_WORD_OR_SIGN.findall(unicodedata.normalize("NFC", text)) for text in (response, label))
    matches = [(_grams(ours, size) & _grams(theirs, size)).total() for size in (1, 2, 3, 4)]
    if not matches[0]:
        return {"bleu-4": 0.0}
    # The first size that has no match counts half a match, the next a quarter, and so on.
    smoothed = [count or 0.5 ** matches[: at + 1].count(0) for at, count in enumerate(matches)]
    precision = fmean(math.log(count / max(1, len(ours) - at)) for at, count in enumerate(smoothed))
    return {"bleu-4": 100 * math.exp(precision + min(0, 1 - len(theirs) / len(ours)))}


def compute_rouge_bleu(preds: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
    rows = [rouge(*pair) | bleu(*pair) for pair in zip(preds, labels, strict=True)]
    return {key: fmean(row[key] for row in rows) for key in (rows[0] if rows else ())}


def _grams(words: list[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[at:] for at in range(size)), strict=False))
