"""Marked text -> tokens and labels, and back again for display."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Set
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from swift.llm.data.rows import Row, Sequence
from swift.llm.data.spans import Passage
from swift.llm.data.template import shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def tokenize(passages: list[Passage], tokenizer: PreTrainedTokenizerBase) -> list[Sequence]:
    """Tokenizes each passage whole, since tokens merge across the edge of a span.

    The template has already written every special token, so the tokenizer adds none.
    """
    if not passages:
        return []
    texts = [passage.text for passage in passages]
    batch = tokenizer(
        texts,
        add_special_tokens=False,
        return_attention_mask=False,
        return_offsets_mapping=tokenizer.is_fast,
        verbose=False,
    )
    greedy = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.rstrip}
    sequences = []
    for index, (passage, ids) in enumerate(zip(passages, batch["input_ids"], strict=True)):
        trained = np.zeros(len(ids), np.bool_)
        for span in passage.spans:
            if tokenizer.is_fast:
                trained[_by_offsets(span, ids, batch["offset_mapping"][index], greedy)] = True
            else:
                trained[_by_prefixes(span, ids, passage.text, tokenizer)] = True
        trained[:1] = False
        sequences.append(Sequence(np.array(ids, np.int32), trained))
    return sequences


def truncate(sequence: Sequence, max_length: int, side: str) -> Sequence:
    """Cuts tokens from the `left` or the `right` until `max_length` remain."""
    kept = slice(-max_length, None) if side == "left" else slice(max_length)
    trained = sequence.trained[kept].copy()
    trained[:1] = False
    return Sequence(sequence.ids[kept], trained)


def marked_pieces(row: Row, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool]]:
    """The row's text in pieces, each with whether it is trained. Sequences follow one another."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    pieces = []
    for sequence in row.sequences:
        ids, stop, shown = sequence.ids.tolist(), 0, 0
        for trained, run in groupby(sequence.trained.tolist()):
            stop += len(list(run))
            # Decoded from the start, because SentencePiece drops the space that opens a piece.
            text = decode(ids[:stop])
            pieces.append((text[shown:], trained))
            shown = len(text)
    return pieces


def _by_offsets(span: tuple[int, int], ids: list[int], offsets: list[tuple[int, int]], greedy: Set[int]) -> slice:
    """The tokens that hold any character of the span."""
    start, stop = span
    first = bisect_right(offsets, start, key=itemgetter(1))
    # A marker that swallows the white space after it, as Phi's do, is still part of the prompt.
    if first < len(ids) and offsets[first][0] < start and ids[first] in greedy:
        first += 1
    return slice(first, bisect_left(offsets, stop, key=itemgetter(0)))


def _by_prefixes(span: tuple[int, int], ids: list[int], text: str, tokenizer: PreTrainedTokenizerBase) -> slice:
    """The same for tokenizers written in Python, which give no offsets."""
    before, through = (tokenizer.encode(text[:edge], add_special_tokens=False, verbose=False) for edge in span)
    return slice(shared_length(before, ids), len(through))
