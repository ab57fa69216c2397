"""An exported template prompts in plain transformers as `swift infer` does."""

import pytest
from families import NAMES, call, family_tokenizer, tool
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from toy_models import TEMPLATES, toy_tokenizer

from swift.llm.data.chat import tool_formats
from swift.llm.data.chat.conversation import ParseOptions, parse_conversation
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.infer.standalone import PromptDefaults
from swift.llm.model.loading.preprocessor import Preprocessor

SYSTEM = "Say \"{{ 1 + 1 }}\" {% raw %} \\n é 🙂\r\n{# CONTENT(x) SYSTEM #} strftime_now('%Y') {% generation %} it's"
ASK = {"role": "user", "content": "Where?"}
CALLS = {"role": "assistant", "content": "Wait.", "tool_calls": [call("find", city="São"), call("find", city="B")]}
RESULT = {"role": "tool", "content": "Sunny", "name": "find"}
TOOLS = [tool("find", city="string"), tool("ping")]
ROWS = [
    {"messages": [ASK]},
    {"messages": [{"role": "system", "content": "The caller's own."}, ASK]},
    {"messages": [{"role": "developer", "content": "The caller's own."}, ASK]},
    {"messages": [ASK, {"role": "assistant", "content": "Paris."}, ASK]},
    {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": [ASK], "tools": TOOLS},
    {"messages": [ASK, CALLS, RESULT, RESULT], "tools": TOOLS},
]
QUICK = ("gemma", "nemotron_3_nano", "lfm2", "gptoss", "phi3")


def exported(make, system=SYSTEM, tool_format=None):
    tokenizer = make()
    renderer = Renderer(ChatTemplate(tokenizer), tool_format=tool_format)
    notices = PromptDefaults(renderer, system, {"enable_thinking": False}).write_into(
        Preprocessor(None, tokenizer, None, None)
    )
    return tokenizer, notices


def check(make, tool_format=None, rows=ROWS):
    (tokenizer, notices), ours = exported(make, tool_format=tool_format), make()
    assert not notices
    for row in rows:
        variables = row.get("chat_template_kwargs", {})
        full = row | {"chat_template_kwargs": {"enable_thinking": False} | variables}
        conversation = parse_conversation(full, SYSTEM, ParseOptions(needs_answer=False))
        expected = Renderer(ChatTemplate(ours), tool_format=tool_format).prompt(conversation).text
        options = {"tools": row.get("tools"), "tokenize": False, "add_generation_prompt": True}
        assert tokenizer.apply_chat_template(row["messages"], **options, **variables) == expected
        # `swift infer` on the export passes the system prompt and the variables itself.
        assert Renderer(ChatTemplate(tokenizer), tool_format=tool_format).prompt(conversation).text == expected


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in NAMES])
def test_defaults_and_tools_need_no_flags_and_a_callers_own_win(name):
    check(lambda: family_tokenizer(name), rows=ROWS[:-1] if name.startswith(("llama3_1", "llama3_2")) else ROWS)


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"mistral"}))
def test_react_is_written_by_the_template_too(name):
    check(lambda: toy_tokenizer(name), tool_formats.REACT)


def test_vllm_still_sees_which_variables_a_caller_may_set():
    tokenizer, _ = exported(lambda: family_tokenizer("qwen3"))
    parsed = ImmutableSandboxedEnvironment().parse(tokenizer.chat_template)
    assert "enable_thinking" in meta.find_undeclared_variables(parsed)


def test_what_cannot_be_written_into_the_template_is_said():
    tokenizer = toy_tokenizer("chatml")
    defaults = PromptDefaults(Renderer(ChatTemplate(tokenizer)), None, {"reasoning-effort": "high"})
    assert "reasoning-effort" in defaults.write_into(Preprocessor(None, tokenizer, None, None))[0]
