"""Writes the chat template with which sentence-transformers renders a text or a pair as `PooledInputs` does."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from swift.config.media import MediaLimits
from swift.config.pooling.spec import PoolingSpec
from swift.llm.data.chat.pooled_inputs import JUDGE, USUAL_INSTRUCTION, PooledInputs
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.media.processor import MediaProcessor

# Each step rewrites `messages` for the model's own template. `+` joins texts, and lists of parts too.
_PAIR_AS_CHAT = """\
{%- if messages[-1].role == 'document' -%}
{%- set messages = messages[:-2] + [dict(messages[-2], role='user'), dict(messages[-1], role='assistant')] -%}
{%- endif -%}
"""
_PAIR_AS_JUDGEMENT = """\
{%- set swift_instruction = messages[0].content if messages[0].role == 'system' else USUAL -%}
{%- set swift_pair = QUERY + messages[-2].content + DOCUMENT + messages[-1].content -%}
{%- set swift_asked = INSTRUCT + swift_instruction + swift_pair -%}
{%- set messages = [{'role': 'system', 'content': JUDGE}, {'role': 'user', 'content': swift_asked}] -%}
"""
_SYSTEM_IN_QUESTION = """\
{%- if messages[0].role == 'system' -%}
{%- set messages = [dict(messages[1], content=messages[0].content + GAP + messages[1].content)] + messages[2:] -%}
{%- endif -%}
"""
# Some templates trim each part of a message, so texts that follow each other become one part.
_JOIN_TEXTS = """\
{%- set swift = namespace(messages=[]) -%}
{%- for message in messages -%}
{%- set swift.parts = [] -%}
{%- for part in message.content -%}
{%- if part.type == 'text' and swift.parts and swift.parts[-1].type == 'text' -%}
{%- set swift.parts = swift.parts[:-1] + [dict(part, text=swift.parts[-1].text + part.text)] -%}
{%- else -%}
{%- set swift.parts = swift.parts + [part] -%}
{%- endif -%}
{%- endfor -%}
{%- set swift.messages = swift.messages + [dict(message, content=swift.parts)] -%}
{%- endfor -%}
{%- set messages = swift.messages -%}
"""
_TEXTS = {
    "INSTRUCT": "<Instruct>: ",
    "QUERY": "\n<Query>: ",
    "DOCUMENT": "\n<Document>: ",
    "USUAL": USUAL_INSTRUCTION,
    "JUDGE": JUDGE,
    "GAP": "\n\n",
}


@dataclass(frozen=True)
class PairTemplate:
    """It holds no user's text, and the tokenizer's own template stays as it is."""

    spec: PoolingSpec
    processor: Any  # A text model's is its tokenizer.

    @property
    def sees_media(self) -> bool:
        return self._tokenizer is not self.processor and (self._own.takes_parts or self._knows_pairs)

    def options(self) -> dict[str, Any]:
        """Returns the arguments for `apply_chat_template`."""
        generates = self.spec.task_type == "generative_reranker"
        if self._knows_pairs:
            return {"add_generation_prompt": generates}
        options: dict[str, Any] = {"add_generation_prompt": generates or self.spec.generation_prompt}
        steps = [] if self.spec.task_type == "embedding" else [_PAIR_AS_JUDGEMENT if generates else _PAIR_AS_CHAT]
        steps += [] if self._own.system_place == "own" else [_SYSTEM_IN_QUESTION]
        if steps:
            preamble = "".join([*steps, _JOIN_TEXTS] if self.sees_media else steps)
            for name, text in _TEXTS.items():
                preamble = preamble.replace(
                    name, json.dumps([{"type": "text", "text": text}] if self.sees_media else text)
                )
            # The last tag must not strip the white space with which the model's template may begin.
            options["chat_template"] = preamble.removesuffix("-%}\n") + "%}\n" + self._tokenizer.get_chat_template()
        return options | ({"enable_thinking": False} if generates else {})

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @cached_property
    def _own(self) -> ChatTemplate:
        vision = None if self._tokenizer is self.processor else MediaProcessor(self.processor, MediaLimits())
        return ChatTemplate(self._tokenizer, vision=vision)

    @cached_property
    def _knows_pairs(self) -> bool:
        return PooledInputs(self.spec, self._tokenizer, 0, "delete").has_pair_template
