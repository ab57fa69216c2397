"""Pairs a row's images and videos with the model's placeholders for them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import Conversation
from swift.llm.data.chat.spans import LabeledText
from swift.llm.data.media_references import TAG
from swift.llm.data.rows import Attachment, Sequence

if TYPE_CHECKING:
    from swift.llm.data.media.files import MediaFiles
    from swift.llm.data.media.processor import MediaProcessor


def check_media(conversation: Conversation, vision: MediaProcessor | None) -> None:
    taken = vision.placeholders if vision else {}
    for message in conversation.messages:
        if refused := [item.kind for item in message.media if item.kind not in taken]:
            article = "an" if refused[0] == "image" else "a"
            raise BadRowError(f"the row has {article} {refused[0]}, and --model takes none.")
        if message.role != "assistant" and (tag := TAG.search(message.content)) and tag[1] in taken:
            raise BadRowError(f'the messages have a {tag[0]} tag, and the row has no "{tag[1]}s". Add or remove one.')


def attach_media(
    sequence: Sequence, labeled: LabeledText, vision: MediaProcessor, files: MediaFiles, source: str
) -> Sequence:
    places: list[int] = []
    for kind, token in vision.placeholders.items():
        found = np.flatnonzero(sequence.ids == vision.processor.tokenizer.convert_tokens_to_ids(token)).tolist()
        if len(found) != (count := sum(item.kind == kind for item in labeled.media)):
            raise BadRowError(
                f"the chat has the model's token {token} {len(found)} times, for {count} of the row's {kind}s. "
                f"Remove that token from the text, and put each <{kind}> in a user message."
            )
        places += found
    if not places:
        return sequence
    media = tuple(files.localize(item, source.rpartition(":")[0]) for item in labeled.media)
    attachment = Attachment(labeled.text[: labeled.cut], media, (*sorted(places),), vision.extra_tokens(media))
    if labeled.cut is not None:
        prompt = vision.processor.tokenizer.encode(attachment.text, add_special_tokens=False, verbose=False)
        attachment = replace(attachment, tail=len(sequence.ids) - len(prompt))
    return replace(sequence, attachment=attachment)
