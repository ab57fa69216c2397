"""Whatever a grammar allows is read back as valid, by jsonschema. What a template writes, its grammar allows."""

import asyncio
import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest
from families import NAMES, UNSEEN, call, family_tokenizer
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from schemas import ORDER, function

from swift.llm.data.chat.conversation import parse_conversation
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.data.chat.turns import render_turn
from swift.llm.infer.constraints.grammars import AnswerForm, Grammars
from swift.llm.infer.constraints.options import Constraints
from swift.llm.infer.parsing.calls import HERMES, REACT
from swift.llm.infer.parsing.markup import Markup

TEXT, NULL = {"type": "string"}, {"type": "null"}
TOOLS = [
    function(
        "search",
        ["city", "days"],
        note={"anyOf": [TEXT, NULL]},
        city=TEXT | {"minLength": 2, "maxLength": 9},
        days={"type": "integer", "minimum": 1, "maximum": 7},
        unit={"enum": ["C", "F", "5"]},
        exact={"type": "boolean"},
        tags={"type": "array", "items": TEXT, "maxItems": 2},
    ),
    function("search_all", anything={}),
    {"type": "function", "function": {"name": "order", "parameters": ORDER}},
    {"type": "function", "function": {"name": "ping"}},
]
EXOTIC = [function("book", ["day", "key"], day=TEXT | {"format": "date"}, key={"type": ["string", "integer"]})]
QUICK = ("qwen2_5", "qwen3_5_think", "gptoss")
FAMILIES = [
    pytest.param(name, marks=pytest.mark.slow if name in QUICK else pytest.mark.full)
    for name in (*NAMES, *UNSEEN)
    if "training" not in name
]


class Family:
    def __init__(self, name):
        self.tokenizer = family_tokenizer(name, UNSEEN.get(name))
        self.template, self.vocabulary = ChatTemplate(self.tokenizer), from_tokenizer(self.tokenizer)
        self.stops = [self.tokenizer.eos_token_id, *self.tokenizer.convert_tokens_to_ids([*self.template.stops.tokens])]
        markup = Markup.learn(self.template)
        self.form = AnswerForm(markup, markup.calls or HERMES, may_reason=True)

    def grammar(self, tools=(), form=None, **fields):
        grammars = Grammars(self.tokenizer, sorted({*self.stops}))
        return asyncio.run(grammars.build(Constraints.read_short(fields), tools, form or self.form))

    def allows(self, grammar, text):
        matcher = LLMatcher(self.vocabulary, grammar.source, log_level=0)
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def random_answers(self, grammar, count):
        """Punctuation and markers are drawn most often, since they end values and are the likeliest to confuse."""
        rng, start = random.Random(0), LLMatcher(self.vocabulary, grammar.source, log_level=0)
        texts = [self.tokenizer.decode([token]) for token in range(len(self.tokenizer))]
        weights = np.array([30 if text in "\"'<>/,()[]{}\n" or len(text) > 2 else 1 for text in texts])
        for _ in range(count):
            matcher, ids, plan = start.deep_copy(), [], []
            while not ids or ids[-1] not in self.stops:
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
                plan = plan or (self.tokenizer.encode(rng.choice(self.closings)) if rng.random() < 0.1 else [])
                if not plan or plan[0] not in allowed:
                    plan = rng.choices(allowed, weights[allowed])
                ids.append(plan.pop(0))
                assert matcher.consume_token(ids[-1]), (matcher.get_error(), self.tokenizer.decode(ids))
                assert len(ids) < 20_000
            yield self.tokenizer.decode(ids[:-1])

    @property
    def closings(self):
        values = getattr(self.form.calls, "after_value", None)
        return [self.form.markup.reasoning_close, *([values.end, values.before_key] if values else [])]


family = cache(Family)


def check_calls(grammar, text, tools):
    reply = grammar.parser().feed(text, is_last=True)
    assert reply.calls, text
    assert not reply.content, text
    schemas = {one["function"]["name"]: one["function"].get("parameters", {"maxProperties": 0}) for one in tools}
    for name, arguments in reply.calls:
        assert jsonschema.Draft202012Validator(schemas[name]).is_valid(arguments), (text, arguments)
    return reply.calls


@pytest.mark.parametrize("name", FAMILIES)
def test_any_answer_that_the_grammar_allows_is_valid(name):
    own = family(name)
    grammar = own.grammar(TOOLS, tool_choice="required")
    assert grammar.calls == own.form.calls
    calls = [one for text in own.random_answers(grammar, 25) for one in check_calls(grammar, text, TOOLS)]
    assert len({one.name for one in calls}) >= 3

    grammar = own.grammar(EXOTIC + TOOLS, replace(own.form, is_reasoning=True), tool_choice="book")
    for text in own.random_answers(grammar, 3):
        assert [one.name for one in check_calls(grammar, text, EXOTIC)] == ["book"]

    grammar = own.grammar(response_format=ORDER)
    for text in own.random_answers(grammar, 3):
        jsonschema.validate(json.loads(grammar.parser().feed(text, is_last=True).content), ORDER)
        assert grammar.is_complete(text)
        assert not grammar.is_complete(text[: text.rindex("}")])


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_as_the_template_writes_it_is_allowed(name):
    own = family(name)

    def check(fields, **answer):
        messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", **answer}]
        tools = TOOLS[:1] if "tool_calls" in answer else []
        turn = render_turn(parse_conversation({"messages": messages, "tools": tools}), 1, own.template)
        form = replace(own.form, is_reasoning=turn.prompt.rstrip().endswith(own.form.markup.reasoning_open))
        assert own.allows(own.grammar(tools, form, **fields), turn.answer), turn.answer

    check({"response_format": "json_object"}, content='{"a": [1, "é"]}', reasoning_content="Let me {see}.")
    # LFM's strings are held to JSON's quotes, and ids inside a call are left out.
    if own.form.markup.calls and not name.startswith(("lfm", "a list with ids")):
        check({"tool_choice": "required"}, tool_calls=[call("search", city="L'Aquila", days=3)])


@pytest.mark.slow
def test_one_call_or_several_as_asked_and_a_call_or_json_with_auto():
    own, ping = family("qwen2_5"), '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    texts = [ping, f"{ping}\n{ping}", "{}", "Hello", "{" + " " * 9 + "}", ""]
    for fields, allowed in [
        ({"tool_choice": "required"}, texts[:2]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [ping]),
        ({"tool_choice": "ping", "response_format": "json_object"}, [ping]),
        ({"tool_choice": "search"}, []),
        ({"response_format": "json_object"}, texts[:3]),
        ({"response_format": "json_object", "tool_choice": "none"}, ["{}"]),
    ]:
        grammar = own.grammar(TOOLS, **fields)
        assert [text for text in texts if own.allows(grammar, text)] == allowed


@pytest.mark.slow
def test_calls_in_reacts_form():
    own = family("qwen2_5")
    grammar = own.grammar(TOOLS, AnswerForm(calls=REACT), tool_choice="required")
    for text in own.random_answers(grammar, 5):
        assert text.lstrip().startswith("Action: ")
        check_calls(grammar, text, TOOLS)


@pytest.mark.slow
def test_closing_markup_inside_a_list_does_not_end_the_value():
    own = family("qwen3_5_think")
    grammar, tags = own.grammar(TOOLS, tool_choice="search"), ["</parameter></function></tool_call>"]
    values = {"tags": json.dumps(tags), "days": 1, "city": '["a'}
    text = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    text = f"<tool_call>\n<function=search>\n{text}</function>\n</tool_call>"
    assert check_calls(grammar, text, TOOLS)[0].arguments == values | {"tags": tags}
