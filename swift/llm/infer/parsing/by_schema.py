"""Parses a stream of text with transformers, by the response template that a model ships."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from swift.llm.infer.parsing.by_markup import ContentParser
from swift.llm.infer.parsing.calls import Call, Offered
from swift.llm.infer.parsing.reply import Reply

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALLS = "tool_calls"
_PIECE = 8  # transformers gives none of a piece's events if it fails on a call, so a piece is shorter than any call.
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Event = Mapping[str, Any]


class SchemaParser:
    """Text streams until a call begins, and the rest is read at the end.

    A response template passes over what it has no field for, and strips the white space around an argument. So the
    chat template's own markup, which is `by_markup`, reads the calls where it can, and any text that would be lost.
    """

    def __init__(
        self, new_parser: Callable[[], Any], by_markup: ContentParser, offered: Offered, call_stop: str
    ) -> None:
        """`new_parser` makes transformers' parser for this answer."""
        self._new_parser, self._by_markup, self._offered, self._call_stop = new_parser, by_markup, offered, call_stop
        self._parser = new_parser()
        self._text, self._shown = "", Reply()
        self._is_streaming, self._keeps_space = True, False
        self._spaces: dict[bool, str] = {}  # White space is held back here, apart for reasoning and for content.

    def follow_markup(self, is_shown: bool = False) -> None:
        self._keeps_space = is_shown
        self._by_markup.follow_markup(is_shown)

    def feed(self, text: str, is_last: bool) -> Reply:
        self._text += text
        reply = Reply()
        for start in range(0, len(text), _PIECE):
            reply += self._stream(self._parser.feed, text[start : start + _PIECE])
        if is_last:
            reply += self._stream(lambda _: self._parser.finalize()[1], "")
        self._shown += reply
        return reply + self._ending() if is_last else reply

    def _stream(self, read: Callable[[str], Iterable[Event]], text: str) -> Reply:
        reply = Reply()
        try:
            for event in read(text) if self._is_streaming else ():
                self._is_streaming &= event["field"] != _CALLS
                if self._is_streaming and event["type"] == "region_chunk":
                    reply += self._trimmed(event["text"], event["field"])
        except _UNREADABLE:
            self._is_streaming = False
        return reply

    def _trimmed(self, text: str, field: str) -> Reply:
        """As in transformers, a field has no white space at its ends."""
        if not (is_reasoning := field in REASONING_FIELDS) and field != "content":
            return Reply()
        if is_reasoning in self._spaces or (self._keeps_space and not is_reasoning):
            text = self._spaces.get(is_reasoning, "") + text
        elif not (text := text.lstrip()):
            return Reply()
        shown = text.rstrip()
        self._spaces[is_reasoning] = text[len(shown) :]
        return Reply(reasoning=shown) if is_reasoning else Reply(shown)

    def _ending(self) -> Reply:
        shown = self._shown
        if self._is_streaming and shown.content:
            return Reply()
        whole = self._by_markup.feed(self._text, is_last=True)
        if not whole.calls and not self._is_streaming and (calls := self._own_calls()):
            return Reply(calls=calls)
        rest = whole.content
        if shown.reasoning and not whole.reasoning:  # Only the response template knows the reasoning's markers.
            rest = "" if self._is_streaming or whole.calls else rest.partition(shown.reasoning)[2]
        if shown.content.strip():
            rest = rest.partition(shown.content.strip())[2]
        return Reply(rest, calls=whole.calls)

    def _own_calls(self) -> tuple[Call, ...]:
        """Returns no calls at all if one is cut short, unreadable or not offered."""
        with suppress(*_UNREADABLE):
            # Engines leave the stop token out, and a call's closing pattern may end in it and in white space.
            events = self._new_parser().feed(f"{self._text}{self._call_stop}\0")
            events = [event for event in events if event["field"] == _CALLS]
            values = [event["value"] for event in events if event["type"] == "region_close"]
            found = [one for value in values for one in (value if isinstance(value, list) else [value])]
            functions = [one.get("function", one) for one in found]
            calls = tuple(Call(function["name"], function.get("arguments", {})) for function in functions)
            if events[-1]["type"] == "region_close" and all(call.name in self._offered for call in calls):
                return calls
        return ()
