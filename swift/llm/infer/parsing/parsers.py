"""Chooses how one model's answers are parsed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from swift.config.errors import UsageError, first_line
from swift.llm.data.chat.conversation import Json
from swift.llm.data.chat.template import THINK_CLOSE, ChatTemplate
from swift.llm.infer.parsing.by_markup import BodyParser, ContentParser, ReasoningParser
from swift.llm.infer.parsing.by_schema import REASONING_FIELDS, SchemaParser
from swift.llm.infer.parsing.calls import USUAL
from swift.llm.infer.parsing.markup import Markup
from swift.llm.infer.parsing.reply import ReplyParser

_PROMPT_END = 32  # Tokens, which hold any marker that opens reasoning.


class Parsers:
    """Parses by the model's response template if it has one, and otherwise by what its chat template writes."""

    def __init__(self, tokenizer: Any, template: ChatTemplate | None) -> None:
        """A model that is prompted with raw text has no `template`."""
        self._tokenizer = tokenizer
        self.markup = Markup.learn(template) if template else Markup()
        self._syntaxes = (*filter(None, [self.markup.calls]), *USUAL)
        self._call_stop = template.stops.tokens[-1] if template and template.stops.tokens else ""
        self._schema = getattr(tokenizer, "response_template", None) if template else None
        if self._schema:
            try:
                tokenizer.get_response_parser(prefix="")
            except (ValueError, TypeError, AttributeError) as error:
                raise UsageError(f"The tokenizer's response_template is not valid: {first_line(error)}") from None

    def for_answer(
        self, prompt: Sequence[int], tools: Sequence[Json], separates: bool, tools_in_text: bool
    ) -> ReplyParser:
        """Reasoning in <think> tags is taken out only if it `separates`. In other markup it always is."""
        functions = [function for tool in tools if isinstance(function := tool.get("function"), dict)]
        offered = {str(function.get("name")): function.get("parameters") for function in functions}
        markup, body = self.markup, BodyParser(self.markup, self._syntaxes, offered)
        is_open = self.ends_in(prompt, markup.reasoning_open)
        separates = separates or not markup.has_think_tags
        behind_reasoning = partial(ReasoningParser, markup, is_open, separates, body.triggers)
        if not self._schema or tools_in_text:
            return behind_reasoning(body)

        def by_schema(prefix: str, by_markup: ContentParser) -> SchemaParser:
            new_parser = partial(self._tokenizer.get_response_parser, prefix=prefix, tools=list(tools) or None)
            return SchemaParser(new_parser, by_markup, offered, self._call_stop)

        if not markup.has_think_tags:
            return by_schema(self._decode(prompt), behind_reasoning(body))
        # Reasoning in <think> tags may have to stay in the content, so it is taken off first.
        reasoning = [str(field) for name, field in self._schema["fields"].items() if name in REASONING_FIELDS]
        if any(THINK_CLOSE not in field for field in reasoning):
            return behind_reasoning(by_schema(self._decode(prompt), body))
        return behind_reasoning(by_schema("", body) if offered else body)

    def ends_in(self, prompt: Sequence[int], marker: str) -> bool:
        return self._decode(prompt[-_PROMPT_END:]).rstrip().endswith(marker)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))
