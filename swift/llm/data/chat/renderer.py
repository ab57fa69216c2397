"""Renders a conversation as the flags ask: through the chat template or as raw text, with its trained spans."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Self

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat import tool_formats
from swift.llm.data.chat.conversation import Conversation
from swift.llm.data.chat.spans import LabeledText, Truncation, label_conversation
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.chat.turns import Span, check_prompt
from swift.llm.data.chat.weights import Weigher
from swift.llm.data.media_references import Media
from swift.llm.data.settings import DataSettings

logger = logging.getLogger(__name__)

_EMPTY_THINK = re.compile(r"\s*(<think>)?\s*</think>\s*")


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    raw: bool = False
    trains_prompts: bool = False
    skips_empty_think: bool = False
    tool_format: tool_formats.ToolFormat | None = None
    weigher: Weigher | None = None

    @classmethod
    def of(cls, settings: DataSettings, template: ChatTemplate) -> Self:
        trains_prompts, tools = settings.loss_scope == "all", chosen_tool_format(settings.agent_template, template)
        weigher = Weigher(settings) if settings.loss_scale_names or settings.is_binary_loss_scale else None
        return cls(template, not settings.use_chat_template, trains_prompts, settings.skips_empty_think, tools, weigher)

    def render(self, conversation: Conversation, limit: Truncation | None = None) -> list[LabeledText]:
        if form := self.tool_format_for(conversation):
            conversation = form.apply(conversation)
        if self.raw or conversation.is_plain_text:
            labeled_texts = self._as_raw_text(conversation)
        else:
            labeled_texts = label_conversation(conversation, self.template, self.trains_prompts, limit)
        if self.skips_empty_think:
            labeled_texts = list(map(_without_empty_think, labeled_texts))
        return [self.weigher(one, self.template.stops) for one in labeled_texts] if self.weigher else labeled_texts

    def whole(self, conversation: Conversation) -> LabeledText:
        """Renders a conversation as `apply_chat_template` does, with all of it marked as trained."""
        if form := self.tool_format_for(conversation):
            conversation = form.apply(conversation)
        is_raw = self.raw or conversation.is_plain_text
        text = self._as_raw_text(conversation)[0].text if is_raw else self.template.render(conversation, prompt=False)
        return LabeledText(text, (Span(0, len(text)),), _media(conversation))

    def prompt(self, conversation: Conversation) -> LabeledText:
        """Renders the text that an answer to the conversation would follow in training."""
        if form := self.tool_format_for(conversation):
            conversation = form.apply(conversation)
        if self.raw:
            return self._as_raw_text(conversation)[0]
        prompt = self.template.render(conversation, prompt=True)
        check_prompt(conversation, prompt, self.template, start=0)
        return LabeledText(prompt, (), _media(conversation))

    def tool_format_for(self, conversation: Conversation) -> tool_formats.ToolFormat | None:
        # The prompt for a first call has no call in it yet, and must be the same as in training.
        calls = conversation.tools or any(message.tool_calls for message in conversation.messages)
        if not calls and not any(message.role == "tool" for message in conversation.messages):
            return None
        lacks = (conversation.tools and not self.template.prints_tools) or (calls and not self.template.prints_calls)
        return self.tool_format or (tool_formats.HERMES if lacks or self.raw else None)

    def notices(self, conversation: Conversation) -> list[str]:
        unused = conversation.unused_columns
        notices = [f'The column "{name}" is not read, since another one gives the question.' for name in unused]
        if self.raw:
            return notices
        if conversation.is_plain_text:
            notices = [
                f'The column "{name}" is not read. If it is the question, name it with --columns.' for name in unused
            ]
            return ["Rows without a question are trained as raw text, as by `swift pt`.", *notices]
        if self.template.system_place == "first" and conversation.messages[0].role == "system":
            notices.append("The chat template has no system role: system prompts open the first user message.")
        if not self.template.reasoning_key and any(message.reasoning for message in conversation.messages):
            notices.append("The chat template has no place for reasoning: it opens the answer, in <think> tags.")
        beside_calls = (one.tool_calls and one.content and not one.reasoning for one in conversation.messages)
        if self.template.writes_text_as_reasoning and not self.tool_format_for(conversation) and any(beside_calls):
            notices.append("The chat template writes the text beside a tool call as reasoning, and so it is trained.")
        if not self.tool_format and self.tool_format_for(conversation):
            notices.append("The chat template has no place for tools: they are written into the text, in Hermes' form.")
        return notices

    def _as_raw_text(self, conversation: Conversation) -> list[LabeledText]:
        text, spans, before = self.template.text_start, [], None
        for message in conversation.messages:
            start, is_answer = len(text), message.role == "assistant"
            text += self.template.as_raw_text(message)
            weights = {*message.part_weights} - {0}
            if len({weight or 1 for weight in weights}) > 1:
                raise BadRowError("in raw text, an answer and its tool calls cannot have different weights.")
            if message.trained or (self.trains_prompts and not is_answer):
                spans.append(Span(start, len(text), next(filter(None, weights), None), before if is_answer else None))
            before = message.content
        return [LabeledText(text, tuple(spans), _media(conversation))]


def chosen_tool_format(agent_template: str | None, template: ChatTemplate) -> tool_formats.ToolFormat | None:
    name = (agent_template or "").lower()
    if name.startswith("react"):
        return tool_formats.REACT
    if name == "hermes" and not template.calls_as_hermes:
        return tool_formats.HERMES
    if name and name != "hermes":
        logger.warning("--agent_template %s is not needed: the model's chat template writes the tools.", name)
    return None


def _media(conversation: Conversation) -> tuple[Media, ...]:
    return tuple(item for message in conversation.messages for item in message.media)


def _without_empty_think(labeled: LabeledText) -> LabeledText:
    blocks = ((span, _EMPTY_THINK.match(labeled.text, span.start, span.stop)) for span in labeled.spans)
    return replace(labeled, spans=tuple(span._replace(start=block.end()) if block else span for span, block in blocks))
