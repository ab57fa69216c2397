"""Turns a request's prompt into the model's inputs."""

import base64
import tempfile
from pathlib import Path

import numpy as np

from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.media_references import Media
from swift.llm.data.rows import Attachment, Sequence
from swift.llm.infer.messages import Prompt


def as_sequence(prompt: Prompt, vision: MediaProcessor | None) -> Sequence:
    ids = np.array(prompt.ids, np.int32)
    if not prompt.media or vision is None:
        return Sequence(ids, np.zeros(len(ids), bool))
    with tempfile.TemporaryDirectory() as scratch:
        media = []
        for number, shown in enumerate(prompt.media):
            paths = {Path(scratch, f"{number}-{frame}"): data for frame, data in enumerate(shown.files)}
            for path, data in paths.items():
                path.write_bytes(base64.b64decode(data))
            media.append(Media(shown.kind, tuple(map(str, paths)), shown.in_frames))
        # There are no labels to carry over, so no text need be found again.
        attachment = Attachment(prompt.text, tuple(media), (), 0)
        return vision.expand(Sequence(ids[:0], np.zeros(0, bool), attachment))
