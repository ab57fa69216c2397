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

    The template has already written every special token, so the tokenizer adds none. A token that holds
    characters of several spans has the highest of their weights.
    """
    if not labeled_texts:
        return []
    texts = [labeled.text[: labeled.cut] for labeled in labeled_texts]
    outputs: dict[str, Any] = {"return_attention_mask": False, "return_offsets_mapping": tokenizer.is_fast}
    batch = tokenizer(texts, add_special_tokens=False, verbose=False, **outputs)
    greedy = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.rstrip}
    sequences = []
    for index, (labeled, ids) in enumerate(zip(labeled_texts, batch["input_ids"], strict=True)):
        weights = np.zeros(len(ids), np.float32)
        for start, stop, weight, _ in labeled.spans:
            if start >= (stop := min(stop, len(texts[index]))) or weight == 0:
                continue
            if tokenizer.is_fast:
                tokens = _by_offsets((start, stop), ids, batch["offset_mapping"][index], greedy)
            else:
                tokens = _by_prefixes((start, stop), ids, labeled.text, tokenizer)
            weights[tokens] = np.maximum(weights[tokens], weight or 1)
        if labeled.cut is not None:
            answer = _after_cut(labeled, labeled.cut, tokenizer)
            ids, weights = ids + answer.ids.tolist(), np.concatenate([weights, answer.loss_weights])
        weights[:1] = 0
        sequences.append(Sequence.weighted(np.array(ids, np.int32), weights))
    return sequences


def truncate(sequence: Sequence, max_length: int, side: str) -> Sequence | None:
    """Cuts tokens from one side until `max_length` remain. Returns None if the cut would reach an image."""
    excess, size, attached = max(0, len(sequence) - max_length), len(sequence.ids), sequence.attachment
    left, right = attached.cut if attached else (0, 0)
    start, stop = (left + excess, size - right) if side == "left" else (left, size - right - excess)
    trained = sequence.trained & (np.arange(size) > start) & (np.arange(size) < stop)
    if attached is None:
        return _part(replace(sequence, trained=trained), slice(start, stop))
    # The tokens on each side of a placeholder may be the image's own markers.
    if (start and start >= attached.places[0]) or (stop < size and stop <= attached.places[-1] + 1):
        return None
    return replace(sequence, trained=trained, attachment=replace(attached, cut=(start, size - stop)))


def split(sequence: Sequence, max_length: int) -> list[Sequence] | None:
    """Splits a sequence into pieces of at most `max_length` tokens. Returns None if it has images."""
    if sequence.attachment:
        return None
    whole = replace(sequence, trained=sequence.trained & (np.arange(len(sequence)) % max_length > 0))
    return [_part(whole, slice(start, start + max_length)) for start in range(0, len(sequence), max_length)]


def _part(sequence: Sequence, tokens: slice) -> Sequence:
    weights = None if sequence.weights is None else sequence.weights[tokens]
    return Sequence(sequence.ids[tokens], sequence.trained[tokens], weights=weights)


def marked_pieces(row: Row, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, float]]:
    """Decodes a row into pieces of text, each with its weight, which is 0 where it is not trained."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    pieces = []
    for sequence in row.sequences:
        ids, stop, shown = sequence.ids.tolist(), 0, 0
        whole = decode(ids)
        for weight, run in groupby(sequence.loss_weights.tolist()):
            stop += len(list(run))
            # Decoding starts at the first token, because SentencePiece drops a leading space, and a token may end
            # in the middle of a character.
            end = len(whole) if stop == len(ids) else max(shown, shared_length(decode(ids[:stop]), whole))
            pieces.append((whole[shown:end], weight))
            shown = end
    return pieces


def _after_cut(labeled: LabeledText, cut: int, tokenizer: PreTrainedTokenizerBase) -> Sequence:
    """SentencePiece puts a space before a text, so the answer is tokenized behind a character that merges with none."""
    shift = len(_SEPARATOR) - cut
    spans = tuple(span._replace(start=max(span.start, cut)).moved(shift) for span in labeled.spans if span.stop > cut)
    (answer,) = tokenize([LabeledText(_SEPARATOR + labeled.text[cut:], spans)], tokenizer)
    start = shared_length(tokenizer.encode(_SEPARATOR, add_special_tokens=False), answer.ids.tolist())
    return _part(answer, slice(start, None))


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
