"""Wraps the model's chat template. Its behaviour is learned by rendering probe chats, never from the model's name."""

from __future__ import annotations

import inspect
import json
import logging
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from itertools import product
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

from jinja2.exceptions import SecurityError, TemplateSyntaxError

from swift.config.errors import UsageError
from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.chat.conversation import Conversation, Json, Message
from swift.llm.data.chat.probes import ANSWER, CALL, CALLING, QUESTION, REASONING, SYSTEM, TOOLS, shared_length
from swift.llm.data.chat.stops import StopTokens
from swift.llm.data.media_references import KIND_OF_MARK, MARKS, MediaKind

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from swift.llm.data.media.processor import MediaProcessor

logger = logging.getLogger(__name__)

# Turns end with the end-of-text token: a base model may lack <|im_end|>, and would not stop on it.
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_EDGE = 48  # No token reaches further than this many characters across the end of a prompt.
_SHORT_EDGE = 8
_MOST_EDGES = 2**14
_MARKER = re.compile(r"<\|[^\s<>|]+\|>")

_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_MARK = re.compile(f"([{''.join(KIND_OF_MARK)}])")
_THINK_BLOCK = re.compile(r"\s*<think>\n*(.*?)\n*</think>\n*(.*)", re.DOTALL)
TEMPLATE_SECONDS = 10.0  # A template is untrusted code.


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives a tokenizer that has no chat template ChatML, without adding to its vocabulary."""
    if tokenizer.chat_template:
        return
    if not tokenizer.eos_token:
        raise UsageError(
            "The tokenizer has neither a chat template nor an end-of-text token, so answers could never end. "
            "Set eos_token in the model's tokenizer_config.json."
        )
    tokenizer.chat_template = ("{{ bos_token }}" if _adds_bos(tokenizer) else "") + _CHATML
    logger.warning("The model has no chat template: using ChatML, with turns ending in %s.", tokenizer.eos_token)


def _adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


class ChatTemplate:
    """Renders conversations as inference will.

    Some templates print the date. They are all shown `now`, so that two renderings of one history agree.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, now: datetime | None = None, vision: MediaProcessor | None = None
    ) -> None:
        self._tokenizer, self._vision = tokenizer, vision
        self.text_start = str(tokenizer.bos_token) if _adds_bos(tokenizer) else ""
        # A processor, unlike a tokenizer, adds BOS to a chat that lacks it.
        self._bos = self.text_start if vision else ""
        self._now = now or datetime.now()
        self._reserved_options = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

        self._takes_think_blocks = False
        self._merges: dict[tuple[str, str], bool] = {}
        self._left_out: dict[tuple[bool, bool, int], str | None] = {}
        of_parts = self._probe_parts(QUESTION.content) if vision else ""
        self.takes_parts = QUESTION.content in of_parts and "'type'" not in of_parts
        self._placed_kinds = {kind for kind in MARKS if self.takes_parts and self._places(kind)}
        self.stops = StopTokens(tokenizer, self._probe)
        self.system_place = self._find_system_place()
        self.reasoning_key = self._find_reasoning_key()
        self._takes_think_blocks = self._needs_reasoning_apart()
        self._reasoning_block = self._find_reasoning_block()
        usual, without = self._probe(QUESTION, prompt=True), self._probe(QUESTION, prompt=True, enable_thinking=False)
        self.thinks_by_default = usual.rstrip().endswith(THINK_OPEN) and usual != without
        """The generation prompt opens a reasoning block unless `enable_thinking` is false."""
        called = self._probe(QUESTION, CALLING, tools=TOOLS)
        self.prints_tools = "probe_tool" in self._probe(QUESTION, prompt=True, tools=TOOLS)
        self.prints_calls, self.calls_as_hermes = "probe_call" in called, "<tool_call>\n{" in called
        with_text = self._probe(QUESTION, replace(CALLING, content=REASONING), tools=TOOLS)
        with_reasoning = self._probe(QUESTION, replace(CALLING, reasoning=REASONING), tools=TOOLS)
        self.writes_text_as_reasoning = REASONING in with_text and with_text == with_reasoning
        """The text beside a tool call is written as reasoning, as in gpt-oss's template."""
        self._control_tokens = self._find_control_tokens(called + self._probe(SYSTEM, QUESTION, ANSWER))

    def render(self, conversation: Conversation, *, prompt: bool) -> str:
        """Renders the conversation, followed by the generation prompt if `prompt` is true."""
        if reserved := self._reserved_options & conversation.template_options.keys():
            raise BadRowError(f'"chat_template_kwargs" cannot set {quote(min(reserved))}. Remove that key.')
        messages = [self._as_json(message) for message in self._place_system(conversation.messages)]
        return self._apply(messages, prompt, conversation.tools, conversation.template_options)

    def render_as_given(self, row: Json) -> str:
        """Renders a row's prompt as plain transformers would. It is empty if the template refuses the row."""
        messages = [one | {"content": self._content(one["content"], False)} for one in row["messages"]]
        return self._apply_or_empty(messages, True, row.get("tools", ()), {})

    def as_raw_text(self, message: Message) -> str:
        """Writes a message with no markup except the end-of-text token after an answer."""
        text = _with_reasoning(message)
        for kind in self._vision.placeholders if self._vision and message.media else ():
            text = text.replace(MARKS[kind], self._vision.spelling(kind))  # type: ignore[union-attr]
        end = self.stops.end_of_text if message.role == "assistant" else ""
        return text.removesuffix(end) + end

    def control_token_in(self, conversation: Conversation) -> str | None:
        texts = [text for one in conversation.messages for text in (one.content, one.reasoning, str(one.tool_calls))]
        texts.append(str(conversation.tools))
        return next((found[0] for text in texts if (found := self._control_tokens.search(text))), None)

    def prefill(self, variables: Json) -> str:
        """Returns the end of the generation prompt that a finished turn does not have."""
        prompt = self._probe(QUESTION, prompt=True, **variables)
        shared = shared_length(prompt, self._probe(QUESTION, ANSWER, **variables))
        if prompt.rfind("<", 0, shared) > prompt.rfind(">", 0, shared) and shared < len(prompt):
            shared = prompt.rfind("<", 0, shared)  # Two markers began alike.
        return prompt[shared:] if QUESTION.content in prompt[:shared] else ""

    def left_out_reasoning(self, answer: Message) -> str:
        """Returns the reasoning in the template's markers, if the template prints it only beside tool calls."""
        answer = self._with_reasoning_apart(answer)
        if self._reasoning_block is None or not answer.reasoning or answer.tool_calls:
            return ""
        return answer.reasoning.strip().join(self._reasoning_block)

    def leaves_out(self, answer: Message) -> str | None:
        """Names the kind of part that the template drops from an answer with tool calls, if any."""
        shape = bool(answer.reasoning.strip()), bool(answer.content.strip()), min(2, len(answer.tool_calls))
        if shape not in self._left_out:
            values = [f"ProbeValue{number}" for number in range(shape[2])]
            calls = [CALL | {"function": {"name": "probe_call", "arguments": {"key": value}}} for value in values]
            reasoning, content = REASONING if shape[0] else "", ANSWER.content if shape[1] else ""
            probe = Message("assistant", content, False, reasoning, tuple(calls))
            text = self._probe(QUESTION, probe, tools=TOOLS, enable_thinking=shape[0])
            parts = [("reasoning", probe.reasoning), ("text", probe.content), *(("tool call", one) for one in values)]
            self._left_out[shape] = next((kind for kind, part in parts if text and part not in text), None)
        return self._left_out[shape]

    def merges_across(self, prompt: str, answer: str) -> bool:
        """Tells whether the prompt's tokens change when the answer follows, as when two newlines merge."""
        if (end := prompt[-_EDGE:]).endswith(self.stops.added_tokens):
            return False
        # Nearly all prompts end in a newline, which hardly ever merges with a word, so those edges repeat.
        edge = (end[-_SHORT_EDGE:], answer[:2]) if end.endswith("\n") and answer[:1].strip() else (end, answer[:_EDGE])
        if edge not in self._merges:
            texts = [text.encode(errors="replace").decode() for text in (edge[0], "".join(edge))]
            alone, joined = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
            if len(self._merges) == _MOST_EDGES:
                self._merges.clear()
            self._merges[edge] = alone != joined[: len(alone)]
        return self._merges[edge]

    def usual_options(self) -> Json:
        """Returns the template variables with which an answer without reasoning is trained."""
        choices: list[Json] = [{}, {"enable_thinking": False}]
        for options in choices:
            if self._probe(QUESTION, ANSWER, **options).startswith(self._probe(QUESTION, prompt=True, **options)):
                return options
        return {}

    def _apply(self, messages: list[Json], prompt: bool, tools: Sequence[Json], options: Json) -> str:
        arguments: dict[str, Any] = {**options, "tools": list(tools) or None}
        # transformers refuses an empty history unless it is in a batch.
        batch: Any = [messages]
        try:
            source = freeze_time(self._tokenizer.get_chat_template(tools=arguments["tools"]), self._now)
            with _sandboxed():
                texts: Any = self._tokenizer.apply_chat_template(
                    batch, chat_template=source, tokenize=False, add_generation_prompt=prompt, **arguments
                )
        except UsageError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            roles = [message["role"] for message in messages]
            raise BadRowError(
                f"the model's chat template failed on the messages {quote(roles)}: {str(error)[:300]!r}. "
                "Change the row to a form that the template accepts."
            ) from None
        return self._bos + str(texts[0]).removeprefix(self._bos)

    def _place_system(self, messages: tuple[Message, ...]) -> Sequence[Message]:
        if self.system_place == "own" or not messages or messages[0].role != "system":
            return messages
        system, *rest = messages
        users = [index for index, message in enumerate(rest) if message.role == "user"]
        if not system.content:
            return rest
        if not users:
            return [replace(system, role="user"), *rest]
        index = users[0 if self.system_place == "first" else -1]
        user = rest[index]
        rest[index] = replace(user, content=f"{system.content}\n\n{user.content}", media=system.media + user.media)
        return rest

    def _with_reasoning_apart(self, message: Message) -> Message:
        is_whole = self._takes_think_blocks and message.role == "assistant" and not message.reasoning
        block = _THINK_BLOCK.fullmatch(message.content) if is_whole else None
        return replace(message, reasoning=block[1], content=block[2]) if block else message

    def _as_json(self, message: Message) -> Json:
        message = self._with_reasoning_apart(message)
        result = {**message.extras, "role": message.role, "content": message.content}
        if message.tool_calls:
            result["tool_calls"] = list(message.tool_calls)
        if message.reasoning and self.reasoning_key:
            result[self.reasoning_key] = message.reasoning
        elif message.reasoning:
            result["content"] = _with_reasoning(message)
        return result | {"content": self._content(result["content"], bool(message.media))}

    def _content(self, text: str, has_media: bool) -> str | list[Json]:
        """Returns parts if the template takes them. Media that it cannot place are written into the text."""
        if self._vision is None:
            return text
        for kind in self._vision.placeholders.keys() - self._placed_kinds if has_media else ():
            text = text.replace(MARKS[kind], self._vision.spelling(kind))
        return _parts(text, has_media) if self.takes_parts else text

    def _places(self, kind: MediaKind) -> bool:
        token = self._vision.placeholders.get(kind) if self._vision else None
        return token is not None and self._probe_parts(MARKS[kind] + QUESTION.content).count(token) == 1

    def _probe_parts(self, text: str) -> str:
        return self._apply_or_empty([{"role": "user", "content": _parts(text, True)}], True, (), {})

    def _probe(self, *messages: Message, prompt: bool = False, tools: Sequence[Json] = (), **options: object) -> str:
        return self._apply_or_empty([self._as_json(message) for message in messages], prompt, tools, options)

    def _apply_or_empty(self, messages: list[Json], prompt: bool, tools: Sequence[Json], options: Json) -> str:
        try:
            return self._apply(messages, prompt, tools, options)
        except BadRowError:
            return ""

    def _find_system_place(self) -> Literal["own", "first", "last"]:
        """A system prompt has its own turn, or else opens the first or the last user message."""
        if SYSTEM.content in self._probe(SYSTEM, QUESTION, ANSWER):
            return "own"
        # Mistral's template puts it in the last user message, but only while no answer follows.
        return "last" if SYSTEM.content in self._probe(SYSTEM, QUESTION, prompt=True) else "first"

    def _find_reasoning_key(self) -> str | None:
        """Finds the key that the template reads reasoning from. Without one, <think> tags are used."""
        for answer, key in product((ANSWER, CALLING), ("reasoning_content", "thinking", "reasoning")):
            if REASONING in self._probe(QUESTION, replace(answer, extras={key: REASONING}), enable_thinking=True):
                return key
        return None

    def _find_reasoning_block(self) -> tuple[str, str] | None:
        """Finds the markers around reasoning, if the template prints it only before tool calls."""
        answers = replace(ANSWER, reasoning=REASONING), CALLING, replace(CALLING, reasoning=REASONING)
        plain, called, reasoned = (self._probe(QUESTION, answer, enable_thinking=True) for answer in answers)
        if not self.reasoning_key or REASONING in plain:
            return None
        start = shared_length(self._probe(QUESTION, prompt=True, enable_thinking=True), called)
        opening, _, closing = reasoned[start:].removesuffix(called[start:]).partition(REASONING)
        return opening, closing

    def _find_control_tokens(self, rendered: str) -> re.Pattern[str]:
        """Matches the special tokens that the template writes, except tags for reasoning and tools."""
        written = rendered + self._probe(QUESTION, ANSWER) + str(self._tokenizer.chat_template)
        tokens = {token for token in self.stops.special_tokens if token in written} | set(_MARKER.findall(written))
        tokens |= {str(token) for token in (self._tokenizer.eos_token, self._tokenizer.bos_token) if token}
        kept = sorted((token for token in tokens if not re.search("think|tool", token)), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, kept)) or "(?!)")

    def _needs_reasoning_apart(self) -> bool:
        """Tells whether the template has other markers for reasoning, or would add a second <think> block."""
        answer = replace(ANSWER, content=f"<think>\n{REASONING}\n</think>\n\n{ANSWER.content}")
        turn = self._probe(QUESTION, answer).partition(QUESTION.content)[2]
        reasoned = (replace(one, reasoning=REASONING) for one in (ANSWER, CALLING))
        has_other_markers = all(THINK_CLOSE not in self._probe(QUESTION, one, enable_thinking=True) for one in reasoned)
        return self.reasoning_key is not None and (has_other_markers or turn.count(THINK_CLOSE) > 1)


def _with_reasoning(message: Message) -> str:
    block = f"<think>\n{message.reasoning.strip()}\n</think>\n\n" if message.reasoning else ""
    return block + message.content


def _parts(text: str, has_media: bool) -> list[Json]:
    if not has_media:
        return [{"type": "text", "text": text}]
    pieces = filter(None, _MARK.split(text))
    return [{"type": KIND_OF_MARK[one]} if one in KIND_OF_MARK else {"type": "text", "text": one} for one in pieces]


@lru_cache(maxsize=4)
def freeze_time(source: str, now: datetime) -> str:
    """Writes the time into the template, since transformers lets no function be passed to one."""
    return _CLOCK_CALL.sub(lambda call: json.dumps(now.strftime(call[2])), source)


@contextmanager
def _sandboxed() -> Iterator[None]:
    """Limits a template's run time, which Jinja's sandbox does not. An error in the template itself stops the job."""
    timed = threading.current_thread() is threading.main_thread()
    if timed:
        # The timer counts CPU time, so that neither a busy machine nor another user of SIGALRM interferes.
        earlier = signal.signal(signal.SIGVTALRM, _too_slow)
        signal.setitimer(signal.ITIMER_VIRTUAL, TEMPLATE_SECONDS)
    try:
        yield
    except SecurityError as error:
        raise UsageError(f"The chat template is refused: it reaches outside its sandbox ({error})") from None
    except TemplateSyntaxError as error:
        raise UsageError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
    finally:
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier)


def _too_slow(number: int, frame: FrameType | None) -> None:
    raise UsageError(f"The chat template has run for {TEMPLATE_SECONDS:g} s on one row. Give another --chat_template.")
