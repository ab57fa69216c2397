"""Parses a stream of text by the markers that were learned from the chat template."""

import re
from collections.abc import Sequence
from typing import Protocol

from swift.llm.infer.parsing.calls import Offered, Syntax, find_calls, trigger
from swift.llm.infer.parsing.markup import Markup
from swift.llm.infer.parsing.reply import Reply, ReplyParser

_MARKER = re.compile(r"<[^<>]+>")


class ContentParser(ReplyParser, Protocol):
    def follow_markup(self, is_shown: bool = False) -> None:
        """Says that markup came before the text. The white space after it goes unless it `is_shown` in the content."""


class ReasoningParser:
    """Takes the reasoning off the start of an answer, and passes the rest on.

    Unless it `separates`, the reasoning stays in the content with its markers.
    """

    def __init__(
        self, markup: Markup, is_open: bool, separates: bool, triggers: Sequence[str], rest: ContentParser
    ) -> None:
        self._markup, self._separates, self._triggers, self._rest = markup, separates, triggers, rest
        self._state = "inside" if is_open else "header" if markup.header else "before"
        self._held, self._has_text = "", False

    def follow_markup(self, is_shown: bool = False) -> None:
        self._rest.follow_markup(is_shown)

    def feed(self, text: str, is_last: bool) -> Reply:
        self._held += text
        reply = Reply()
        if self._state == "header":
            start, header = self._held.lstrip(), self._markup.header
            if start.startswith(header):
                self._held, self._state = start.removeprefix(header), "before"
                self._rest.follow_markup()
            elif is_last or not header.startswith(start):
                self._state = "before"
        if self._state == "before":
            start, opening = self._held.lstrip(), self._markup.reasoning_open
            if start.startswith(opening):
                reply += self._markers(len(self._held) - len(start) + len(opening))
                self._state = "inside"
            elif is_last or not opening.startswith(start):
                self._state = "after"
                self._held = "" if self._markup.is_cut_marker(start, opening) else self._held
        if self._state == "inside":
            reply += self._inside(is_last)
        if self._state == "after":
            text, self._held = self._held, ""
            reply += self._with_late_reasoning(self._rest.feed(text, is_last))
        return reply

    def _with_late_reasoning(self, ending: Reply) -> Reply:
        """A template that writes calls before the text writes them before the text's <think> block, too."""
        opening, closing = self._markup.reasoning_open, self._markup.reasoning_close
        reasoning, closed, text = ending.content.removeprefix(opening).partition(closing)
        if ending.calls and self._separates and not self._has_text and closed and ending.content.startswith(opening):
            return Reply(text.lstrip(), reasoning.strip(), ending.calls)
        return ending

    def _inside(self, is_last: bool) -> Reply:
        closing = self._markup.reasoning_close
        if (end := self._held.find(closing)) >= 0:
            reply = self._reasoning(len(self._held[:end].rstrip()))
            reply += self._markers(self._held.find(closing) + len(closing))
            self._state = "after"
            self._rest.follow_markup(is_shown=not self._separates)
            return reply
        reply = self._reasoning(certain_length(self._held, self._triggers, [closing]))
        if not is_last:
            return reply
        # A model may go on to a call without closing its reasoning.
        if (ending := self._rest.feed(self._held, is_last)).calls:
            return reply + ending
        if self._markup.is_cut_marker(self._held.strip(), closing):
            return reply
        return reply + self._reasoning(len(self._held.rstrip() if self._separates else self._held))

    def _reasoning(self, length: int) -> Reply:
        text, self._held = self._held[:length], self._held[length:]
        if not self._separates:
            return Reply(text)
        text = text if self._has_text else text.lstrip()
        self._has_text |= bool(text)
        return Reply(reasoning=text)

    def _markers(self, length: int) -> Reply:
        text, self._held = self._held[:length], self._held[length:]
        return Reply("" if self._separates else text)


class BodyParser:
    """Reads an answer's text and calls. Text that may turn out to be a call waits for the end."""

    def __init__(self, markup: Markup, syntaxes: Sequence[Syntax], offered: Offered) -> None:
        self._markup, self._syntaxes, self._offered = markup, syntaxes if offered else (), offered
        self.triggers = [*filter(None, map(trigger, self._syntaxes))]
        self._held, self._has_text = "", False
        self._strips_start, self._is_opened, self._lacks_header = False, not markup.text_open, False

    def follow_markup(self, is_shown: bool = False) -> None:
        self._strips_start = not is_shown

    def feed(self, text: str, is_last: bool) -> Reply:
        self._held += text
        if not self._is_opened:
            start, opening = self._held.lstrip(), self._markup.text_open
            if not start.startswith(opening) and not is_last:
                return Reply()  # Where text has a header, what lacks it is most likely a call's.
            self._held, self._is_opened = start.removeprefix(opening), True
            self._lacks_header = not start.startswith(opening)
        if self._strips_start and not self._has_text:
            self._held = self._held.lstrip()
        if is_last:
            return self._ending()
        if self._syntaxes and not self._has_text and self._held.lstrip()[:1] in "{[":
            return Reply()
        length = certain_length(self._held, self.triggers, [self._markup.text_close], ends_text=True)
        text, self._held = self._held[:length], self._held[length:]
        self._has_text |= bool(text)
        return Reply(text)

    def _ending(self) -> Reply:
        text, closing = self._held, self._markup.text_close
        if closing and text.rstrip().endswith(closing):
            text = text.rstrip().removesuffix(closing)
        for syntax in self._syntaxes:
            # A template may end its calls as it ends its text.
            for candidate in dict.fromkeys((self._held, text)):
                if found := find_calls(candidate, syntax, self._offered, is_start=not self._has_text):
                    before, calls, after = found
                    # Any other text after a call is what a model imagines of its result.
                    rest = before + after.removesuffix(closing) if self._markup.text_follows_calls else before
                    return Reply(self._without_header(rest.rstrip(), beside_calls=True), calls=tuple(calls))
        return Reply(self._without_header(text, beside_calls=False))

    def _without_header(self, text: str, beside_calls: bool) -> str:
        """Models vary the header of a text, as gpt-oss does its channel, but keep its first and last markers."""
        markers = _MARKER.findall(self._markup.text_open) if self._lacks_header else []
        if self._lacks_header and self._markup.is_cut_marker(text, self._markup.text_open):
            return ""
        is_unreadable_call = not beside_calls and any(one in text for one in self.triggers)
        if not markers or not text.startswith(markers[0]) or is_unreadable_call:
            return text
        _, found, rest = text.partition(markers[-1])
        return rest.partition(self._markup.reasoning_close)[0] if found or beside_calls else text


def certain_length(text: str, triggers: Sequence[str], markers: Sequence[str], ends_text: bool = False) -> int:
    """Counts the characters before any trigger, any marker that may be starting, and their white space.

    With `ends_text`, a whole marker counts only while nothing follows it.
    """
    length = min((at for one in triggers if (at := text.find(one)) >= 0), default=len(text))
    for marker in filter(None, (*triggers, *markers)):
        sizes = range(min(len(marker), len(text)), 0, -1)
        length = min(length, len(text) - next((size for size in sizes if text.endswith(marker[:size])), 0))
        if ends_text and text.rstrip().endswith(marker):
            length = min(length, len(text.rstrip()) - len(marker))
    return len(text[:length].rstrip())
