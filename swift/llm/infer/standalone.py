"""Writes what `swift infer` adds to a prompt into the chat template itself, so that an export needs no flags."""

import json
import keyword
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat import probes
from swift.llm.data.chat.conversation import Conversation, Json, ParseOptions, parse_conversation
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.chat.tool_formats import ToolFormat
from swift.llm.model.loading.preprocessor import Preprocessor

# llama.cpp's Jinja runs these too, and may lack dict(), \u escapes and filters that take a filter's name.
# A message's content is text, or a list of parts. These keep a list a list, since it may hold images.
_HELPERS = """\
{%- macro swift_text(content) -%}
{{- content if content is string else (content or []) | selectattr('text') | map(attribute='text') | join -}}
{%- endmacro -%}
{%- set swift = namespace(messages=[], role='', done=false) -%}
{%- if messages and messages[0]['role'] == 'developer' -%}
{%- set messages = [{'role': 'system', 'content': messages[0]['content']}] + messages[1:] -%}
{%- endif -%}
"""
_VARIABLE = "{%- if NAME is not defined -%}{%- set NAME = VALUE -%}{%- endif -%}\n"
_SYSTEM = """\
{%- if not messages or messages[0]['role'] != 'system' -%}
{%- set messages = [{'role': 'system', 'content': CONTENT(SYSTEM)}] + messages -%}
{%- endif -%}
"""
_TOOLS = """\
{%- if WHEN -%}
{%- for swift_message in messages -%}
{%- if swift_message['role'] == 'tool' -%}
{%- set swift_result = RESULT[0] ~ swift_text(swift_message['content']) ~ RESULT[1] -%}
{%- if swift.role == 'tool' -%}
{%- set swift_result = swift_text(swift.messages[-1]['content']) ~ '\\n' ~ swift_result -%}
{%- set swift.messages = swift.messages[:-1] -%}
{%- endif -%}
{%- set swift.messages = swift.messages + [{'role': 'user', 'content': CONTENT(swift_result)}] -%}
{%- elif swift_message['tool_calls'] -%}
{%- set swift_texts = namespace(all=swift_text(swift_message['content'])) -%}
{%- for swift_call in swift_message['tool_calls'] -%}
{%- set swift_function = swift_call['function'] or swift_call -%}
{%- set swift_name = swift_function['name'] -%}
{%- set swift_arguments = swift_function['arguments'] or {} -%}
{%- set swift_arguments = swift_arguments if swift_arguments is string else swift_arguments | tojson -%}
{%- set swift_json = '{"name": ' ~ (swift_name | tojson) ~ ', "arguments": ' ~ swift_arguments ~ '}' -%}
{%- set swift_texts.all = swift_texts.all ~ ('\\n' if swift_texts.all else '') ~ CALL -%}
{%- endfor -%}
{%- set swift_answer = swift_texts.all -%}
{%- set swift_plain = {'role': 'assistant', 'content': CONTENT(swift_answer)} -%}
{%- set swift_reasoned = {'role': 'assistant', 'content': CONTENT(swift_answer), THOUGHT: swift_message[THOUGHT]} -%}
{%- set swift.messages = swift.messages + [swift_reasoned if swift_message[THOUGHT] else swift_plain] -%}
{%- else -%}
{%- set swift.messages = swift.messages + [swift_message] -%}
{%- endif -%}
{%- set swift.role = swift_message['role'] -%}
{%- endfor -%}
{%- set messages = swift.messages -%}
{%- if tools -%}
{%- set swift_tools = namespace(all=[]) -%}
{%- for swift_tool in tools -%}{%- set swift_tools.all = swift_tools.all + [swift_tool | tojson] -%}{%- endfor -%}
{%- set swift_offer = OFFER[0] ~ (swift_tools.all | join('\\n')) ~ OFFER[1] -%}
{%- if messages[0]['role'] == 'system' -%}
{%- set swift_offer = swift_text(messages[0]['content']) ~ '\\n\\n' ~ swift_offer -%}
{%- set messages = messages[1:] -%}
{%- endif -%}
{%- set messages = [{'role': 'system', 'content': CONTENT(swift_offer)}] + messages -%}
{%- set tools = none -%}
{%- endif -%}
{%- endif -%}
"""
_SYSTEM_IN_QUESTION = """\
{%- if messages and messages[0]['role'] == 'system' -%}
{%- set swift_system = swift_text(messages[0]['content']) -%}
{%- set swift.messages = [] -%}
{%- for swift_message in messages[1:] -%}
{%- if swift_system and swift_message['role'] == 'user' and not swift.done -%}
{%- set swift_own = swift_message['content'] -%}
{%- set swift_start = swift_system ~ '\\n\\n' -%}
{%- set swift_part = {'type': 'text', 'text': swift_start} -%}
{%- set swift_both = swift_start ~ swift_own if swift_own is string else [swift_part] + swift_own -%}
{%- set swift.messages = swift.messages + [{'role': 'user', 'content': swift_both}] -%}
{%- set swift.done = true -%}
{%- else -%}
{%- set swift.messages = swift.messages + [swift_message] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages = swift.messages -%}
{%- endif -%}
"""
_HAS_CALLS = "messages | selectattr('tool_calls') | list"
_SLOT = "\0"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


@dataclass(frozen=True)
class PromptDefaults:
    """How this package prompts a model when the caller gives no system prompt and no variables."""

    renderer: Renderer
    system: str | None
    variables: Json

    def preamble(self) -> str:
        """Returns the Jinja that goes before the model's own template, which is empty if that needs nothing."""
        template, parts = self.renderer.template, []
        for name, value in self.variables.items():
            if _is_name(name):
                parts.append(_filled(_VARIABLE, False, NAME=name, VALUE=_literal(value)))
        steps = [_filled(_SYSTEM, template.takes_parts, SYSTEM=_literal(self.system))] if self.system else []
        if form := self.renderer.tool_format_for(_as_conversation(_OFFER)):
            steps.append(_tools_step(form, self._when_tools_are_text(), template))
        if template.system_place == "first":
            steps.append(_SYSTEM_IN_QUESTION)
        text = "".join([*parts, _HELPERS, *steps] if steps else parts)
        # The last tag must not strip the white space with which the model's template may begin.
        return text and text.removesuffix("-%}\n") + "%}\n"

    def write_into(self, preprocessor: Preprocessor) -> list[str]:
        """Changes the chat template. Returns a notice for each use in which other programs would still differ."""
        expected = {}
        for use, row in _PROBES.items():
            with suppress(BadRowError):
                conversation = replace(_as_conversation(row, self.system), template_options=self.variables)
                expected[use] = self.renderer.prompt(conversation).text
        preamble, own = self.preamble(), preprocessor.tokenizer.chat_template
        template = preamble + own if isinstance(own, str) else {name: preamble + one for name, one in own.items()}
        if preamble:
            preprocessor.tokenizer.chat_template = preprocessor.files.chat_template = template
        unnamed = {name: value for name, value in self.variables.items() if not _is_name(name)}
        notices = [f"Other programs must be given the template variables {unnamed}."] if unnamed else []
        return notices + [
            f"With {use}, other programs will not prompt as training did. Pass them text in this form: {text!r}"
            for use, text in expected.items()
            if self.renderer.template.render_as_given(_PROBES[use]) != text
        ]

    def _when_tools_are_text(self) -> str:
        if self.renderer.tool_format:
            return f"tools or {_HAS_CALLS} or messages | selectattr('role', 'eq', 'tool') | list"
        return "tools" if self.renderer.template.prints_calls else f"tools or {_HAS_CALLS}"


_QUESTION = {"role": "user", "content": probes.QUESTION.content}
_CALL = probes.CALL | {"function": {"name": "probe_call", "arguments": {"key": "value"}}}
_OFFER = {"messages": [_QUESTION], "tools": [*probes.TOOLS]}
_RESULT = {"role": "tool", "content": probes.RESULT.content, **probes.RESULT.extras}
_PROBES: dict[str, Json] = {
    "a question": {"messages": [_QUESTION]},
    "a system prompt": {"messages": [{"role": "system", "content": probes.SYSTEM.content}, _QUESTION]},
    "several rounds": {"messages": [_QUESTION, {"role": "assistant", "content": probes.ANSWER.content}, _QUESTION]},
    "tools": _OFFER,
    "tool results": _OFFER
    | {"messages": [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT]},
}


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _as_conversation(row: Json, system: str | None = None) -> Conversation:
    return parse_conversation(row, system, ParseOptions(needs_answer=False))


def _tools_step(form: ToolFormat, when: str, template: ChatTemplate) -> str:
    call = form.call.format(**{name: f"{_SLOT}swift_{name}{_SLOT}" for name in ("json", "name", "arguments")})
    pieces = (piece if index % 2 else _literal(piece) for index, piece in enumerate(call.split(_SLOT)))
    result, offer = (_literal(text.format(_SLOT).split(_SLOT)) for text in (form.result, form.offer))
    slots = {"CALL": " ~ ".join(pieces), "THOUGHT": _literal(template.reasoning_key or "reasoning_content")}
    return _filled(_TOOLS, template.takes_parts, WHEN=when, RESULT=result, OFFER=offer, **slots)


def _filled(source: str, takes_parts: bool, **slots: str) -> str:
    """The slots are filled in one pass, so that no user's text is taken for one."""
    source = re.sub(r"CONTENT\((\w+)\)", r"[{'type': 'text', 'text': \1}]" if takes_parts else r"\1", source)
    return re.sub("|".join(slots), lambda slot: slots[slot[0]], source)


def _literal(value: Any) -> str:
    """Writes a value in Jinja. Text is cut into parts, so that programs find no tags or keywords in users' text."""
    if isinstance(value, str):
        parts = [f'"{part.translate(_ESCAPES)}"' for part in re.split(r"(?<=[{<])|(?<=strftime)", value)]
        return f"({' '.join(parts)})" if parts[1:] else parts[0]
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None or (isinstance(value, float) and not math.isfinite(value)) else json.dumps(value)
