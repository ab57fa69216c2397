"""Builds the grammar of a whole answer: its reasoning, then JSON or tool calls in the model's markup, then its end."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from swift.llm.data.bad_rows import quote
from swift.llm.data.chat.conversation import Json
from swift.llm.infer.constraints.compiling import GrammarChecker
from swift.llm.infer.constraints.lark import Lark, MarkerTokens, either, tokens
from swift.llm.infer.constraints.options import Constraints
from swift.llm.infer.constraints.tool_calls import InexpressibleError, calls_grammar
from swift.llm.infer.parsing.by_markup import BodyParser, ReasoningParser
from swift.llm.infer.parsing.calls import HERMES, Syntax
from swift.llm.infer.parsing.markup import Markup
from swift.llm.infer.parsing.reply import ReplyParser


@dataclass(frozen=True)
class AnswerForm:
    """How the model would write its answer to one prompt. The default is bare text."""

    markup: Markup = field(default_factory=Markup)
    calls: Syntax = HERMES
    may_reason: bool = False
    is_reasoning: bool = False  # The prompt has opened the reasoning.


@dataclass(frozen=True)
class Grammar:
    source: str
    form: AnswerForm
    calls: Syntax
    tools: Mapping[str, Json]
    allows_json: bool

    def parser(self) -> ReplyParser:
        """Reasoning is always separated, since the content must be nothing but JSON."""
        markup = self.form.markup
        body = BodyParser(markup, [self.calls], self.tools)
        body.follow_markup()
        return ReasoningParser(markup, self.form.is_reasoning, True, (), body)

    def is_complete(self, text: str) -> bool:
        """An engine ends an answer as if it were done when the grammar has no way on, or takes too long to find it."""
        reply = self.parser().feed(text, is_last=True)
        if reply.calls:
            return True
        with suppress(ValueError, RecursionError):
            json.loads(reply.content)
            return self.allows_json
        return False


class Grammars:
    """Builds the grammars of one model."""

    def __init__(self, tokenizer: Any, stop_token_ids: Sequence[int]) -> None:
        added = tokenizer.added_tokens_decoder.items()
        markers = {one.content: index for index, one in added if one.special or one.content.startswith(("<", "["))}
        self._markers, self._stops, self._checker = MarkerTokens(markers), stop_token_ids, GrammarChecker()

    async def build(
        self, constraints: Constraints, offered: Sequence[Json], form: AnswerForm, answers: int = 1
    ) -> Grammar:
        """The grammar is known to compile quickly enough for this many answers."""
        grammar, parts = await asyncio.to_thread(self._write, constraints, offered, form)
        await self._checker.check(parts | {"the answer": grammar.source}, answers)
        return grammar

    def _write(
        self, constraints: Constraints, offered: Sequence[Json], form: AnswerForm
    ) -> tuple[Grammar, dict[str, str]]:
        """Also returns the grammar of each schema alone, so that a fault is reported by its name."""
        tools = constraints.callable_tools(offered)
        schema = None if constraints.tool_choice == "required" else constraints.schema
        several = constraints.parallel_tool_calls and constraints.tool_name is None
        parts = {f"the tool {quote(name)}": _alone(parameters) for name, parameters in tools.items()}
        parts |= {} if constraints.schema is None else {"response_format": _alone(constraints.schema)}

        def in_markup(syntax: Syntax) -> Grammar:
            lark = Lark(self._markers)
            bodies = [calls_grammar(lark, syntax, tools, several)] if tools else []
            bodies += [] if schema is None else [_json_answer(lark, schema, form.markup)]
            # A model that was trained to stop with another token than the tokenizer's own must be able to.
            ending = f"{tokens(self._stops)}?" if self._stops else ""
            source = lark.source(f"{_preamble(lark, form, has_calls=bool(tools))} {either(bodies)} {ending}")
            return Grammar(source, form, syntax, tools, schema is not None)

        # A malformed schema gets this far too, and is then reported by the compiler.
        with suppress(InexpressibleError, TypeError, ValueError, LookupError, AttributeError):
            return in_markup(form.calls), parts
        return in_markup(HERMES), parts


async def check_schema(constraints: Constraints) -> None:
    """Finds a fault in the answer's schema before there is a model."""
    if constraints.schema is not None:
        await GrammarChecker().check({"response_format": _alone(constraints.schema)})


def _preamble(lark: Lark, form: AnswerForm, has_calls: bool) -> str:
    markup, space = form.markup, lark.space()
    reasoning = f"{lark.text_until(markup.reasoning_close)} {space}"
    if form.is_reasoning:
        return reasoning
    parts = [space] if has_calls or form.may_reason or markup.text_open else []
    parts += [f"({lark.markup(markup.header)} {space})?"] if markup.header else []
    parts += [f"({lark.markup(markup.reasoning_open)} {reasoning})?"] if form.may_reason else []
    return " ".join(parts)


def _json_answer(lark: Lark, schema: Json, markup: Markup) -> str:
    closing = f"({lark.markup(markup.text_close)})?" if markup.text_close else ""
    return f"{lark.markup(markup.text_open)} {lark.json(schema)} {closing}"


def _alone(schema: Json) -> str:
    lark = Lark(MarkerTokens({}))
    return lark.source(lark.json(schema))
