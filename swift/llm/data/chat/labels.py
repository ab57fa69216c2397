"""Turns labeled text into tokens and labels, and back again for display."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Set
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from swift.llm.data.chat.probes import shared_length
from swift.llm.data.chat.spans import LabeledText
from swift.llm.data.rows import Row, Sequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEPARATOR = "\ue000"


def tokenize(labeled_texts: list[LabeledText], tokenizer: PreTrainedTokenizerBase) -> list[Sequence]:
    """Tokenizes each text whole, unless it has a `cut`, after which the answer is tokenized alone.

    The template has already written every special token, so the tokenizer adds none.
    """
    if not labeled_texts:
        return []
    texts = [labeled.text[: labeled.cut] for labeled in labeled_texts]
    outputs: dict[str, Any] = {"return_attention_mask": False, "return_offsets_mapping": tokenizer.is_fast}
    batch = tokenizer(texts, add_special_tokens=False, verbose=False, **outputs)
    greedy = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.rstrip}
    sequences = []
    for index, (labeled, ids) in enumerate(zip(labeled_texts, batch["input_ids"], strict=True)):
        trained = np.zeros(len(ids), np.bool_)
        for span in ((start, min(stop, len(texts[index]))) for start, stop in labeled.spans):
            if span[0] >= span[1]:
                continue
            if tokenizer.is_fast:
                trained[_by_offsets(span, ids, batch["offset_mapping"][index], greedy)] = True
            else:
                trained[_by_prefixes(span, ids, labeled.text, tokenizer)] = True
        if labeled.cut is not None:
            answer = _after_cut(labeled, labeled.cut, tokenizer)
            ids, trained = ids + answer.ids.tolist(), np.concatenate([trained, answer.trained])
        trained[:1] = False
        sequences.append(Sequence(np.array(ids, np.int32), trained))
    return sequences


def truncate(sequence: Sequence, max_length: int, side: str) -> Sequence | None:
    """Cuts tokens from one side until `max_length` remain. Returns None if the cut would reach an image."""
    excess, size = max(0, len(sequence) - max_length), len(sequence.ids)
    start, stop = (excess, size) if side == "left" else (0, size - excess)
    trained = sequence.trained & (np.arange(size) > start) & (np.arange(size) < stop)
    if (attached := sequence.attachment) is None:
        return Sequence(sequence.ids[start:stop], trained[start:stop])
    # The tokens on each side of a placeholder may be the image's own markers.
    if (start and start >= attached.places[0]) or (stop < size and stop <= attached.places[-1] + 1):
        return None
    return Sequence(sequence.ids, trained, replace(attached, cut=(start, size - stop)))


def split(sequence: Sequence, max_length: int) -> list[Sequence] | None:
    """Splits a sequence into pieces of at most `max_length` tokens. Returns None if it has images."""
    if sequence.attachment:
        return None
    trained, starts = sequence.trained.copy(), range(0, len(sequence), max_length)
    trained[::max_length] = False
    return [Sequence(sequence.ids[at : at + max_length], trained[at : at + max_length]) for at in starts]


def marked_pieces(row: Row, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool]]:
    """Decodes a row into pieces of text, each with whether it is trained."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    pieces = []
    for sequence in row.sequences:
        ids, stop, shown = sequence.ids.tolist(), 0, 0
        whole = decode(ids)
        for trained, run in groupby(sequence.trained.tolist()):
            stop += len(list(run))
            # Decoding starts at the first token, because SentencePiece drops a leading space, and a token may end
            # in the middle of a character.
            end = len(whole) if stop == len(ids) else max(shown, shared_length(decode(ids[:stop]), whole))
            pieces.append((whole[shown:end], trained))
            shown = end
    return pieces


def _after_cut(labeled: LabeledText, cut: int, tokenizer: PreTrainedTokenizerBase) -> Sequence:
    """SentencePiece puts a space before a text, so the answer is tokenized behind a character that merges with none."""
    shift = len(_SEPARATOR) - cut
    spans = tuple((max(start, cut) + shift, stop + shift) for start, stop in labeled.spans if stop > cut)
    (answer,) = tokenize([LabeledText(_SEPARATOR + labeled.text[cut:], spans)], tokenizer)
    start = shared_length(tokenizer.encode(_SEPARATOR, add_special_tokens=False), answer.ids.tolist())
    return Sequence(answer.ids[start:], answer.trained[start:])


def _by_offsets(span: tuple[int, int], ids: list[int], offsets: list[tuple[int, int]], greedy: Set[int]) -> slice:
    """Finds the tokens that hold any character of the span."""
    start, stop = span
    first = bisect_right(offsets, start, key=itemgetter(1))
    # A marker that swallows the white space after it, as Phi's do, is still part of the prompt.
    if first < len(ids) and offsets[first][0] < start and ids[first] in greedy:
        first += 1
    return slice(first, bisect_left(offsets, stop, key=itemgetter(0)))


def _by_prefixes(span: tuple[int, int], ids: list[int], text: str, tokenizer: PreTrainedTokenizerBase) -> slice:
    """Finds a span's tokens for a tokenizer that gives no offsets."""
    before, through = (tokenizer.encode(text[:edge], add_special_tokens=False, verbose=False) for edge in span)
    return slice(shared_length(before, ids), len(through))
