"""An answer that is rendered as training does, and parsed as serving does, is the same answer: for every template."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
from families import NAMES, UNSEEN, call, family_tokenizer, source_of, tool

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import parse_conversation
from swift.llm.data.chat.labels import tokenize
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.chat.template import ChatTemplate
from swift.llm.infer.parsing.calls import Call
from swift.llm.infer.parsing.parsers import Parsers
from swift.llm.infer.parsing.reply import Reply

TOOLS = [
    tool("find", city="string", code="string", days="integer", share="number", exact="boolean", near="object"),
    tool("find_all", cities="array", note="string"),
    tool("ping"),
]
FIND = call("find", city="São Paulo", code="75001", days=3, share=0.5, exact=False)
NESTED = call("find", near={"at": [1, {"b": None, "c": True}], "name": "it's, {so}", "none": {}, "list": []})
TRICKY = call("find_all", cities=["a, b", 'say "c"'], note="  def f():\n    return 'a\\n', {\"b\": 1} < 2\n")
QUESTION = {"role": "user", "content": "Where?"}
RESULT = {"role": "tool", "content": "Sunny", "name": "find", "tool_call_id": FIND["id"]}


def answer(content="", reasoning="", *calls):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": list(calls)}


CHATS = {
    "text": [answer("In Paris.\n\nOr <|box_start|> Rome.")],
    "reasoning": [answer("In Paris.", "Let me see.\n\nYes.")],
    "empty text": [answer("")],
    "reasoning alone": [answer("", "Nothing to say.")],
    "call": [answer("", "", FIND)],
    "no arguments": [answer("", "", call("ping"))],
    "nested": [answer("", "", NESTED)],
    "tricky strings": [answer("", "", TRICKY)],
    "parallel": [answer("", "", FIND, call("ping"), NESTED, TRICKY)],
    "one tool twice": [answer("", "", call("find", city="A"), call("find", city="B"))],
    "reasoning and a call": [answer("", "I need a tool.", FIND)],
    "text and a call": [answer("find", "", FIND)],
    "all three": [answer("Looking.", "I need a tool.", FIND)],
    "rounds": [answer("One.", "First."), QUESTION, answer("Two."), QUESTION, answer("Three.", "Third.")],
    "after a result": [answer("", "Ask.", FIND), RESULT, answer("It is sunny.", "Got it.")],
    "a second call": [answer("", "", FIND), RESULT, answer("", "", NESTED), RESULT, answer("Done.")],
}
# The template has no place for these, by the start of its name.
REFUSED = {
    "gptoss": {"parallel", "one tool twice", "all three"},
    "llama3_1": {
        "parallel",
        "one tool twice",
        "text and a call",
        "all three",
        "reasoning and a call",
        "after a result",
    },
    "muse_glimmer": {"text and a call", "all three"},
}
REFUSED["llama3_2"] = REFUSED["llama3_1"]


@cache
def family(name):
    tokenizer = family_tokenizer(name)
    template = ChatTemplate(tokenizer)
    return tokenizer, Renderer(template), Parsers(tokenizer, template)


def answers_as_generated(tokenizer, renderer, row):
    """Each answer with the prompt of inference, and the tokens that training has after that prompt."""
    conversation = parse_conversation(row)
    labeled_texts = renderer.render(conversation)
    variables = iter(one for labeled in labeled_texts for one in labeled.variables)
    runs = []
    for sequence in tokenize(labeled_texts, tokenizer):
        ids, trained = sequence.ids.tolist(), [*sequence.trained.tolist(), False]
        edges = [at for at in range(1, len(trained)) if trained[at] != trained[at - 1]]
        runs += [(ids[:start], ids[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    places = [index for index, message in enumerate(conversation.messages) if message.trained]
    for index, (before, generated) in zip(places, runs, strict=True):
        history = replace(conversation, messages=conversation.messages[:index], template_options=next(variables))
        assert tokenizer.encode(renderer.prompt(history).text, add_special_tokens=False) == before
        stops = {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(renderer.template.stops.tokens))}
        assert [one in stops for one in generated] == [False] * (len(generated) - 1) + [True]
        yield history, conversation.messages[index], before, tokenizer.decode(generated[:-1])


def parsed(parsers, renderer, history, prompt, text, separates=True):
    """The whole text, a character at a time, and in random pieces must all give the same."""
    replies = []
    for most in (len(text) + 1, 1, 7):
        parser = parsers.for_answer(prompt, history.tools, separates, renderer.tool_format_for(history) is not None)
        reply, at, rng = Reply(), 0, random.Random(0)
        while at < len(text):
            size = rng.randint(1, most) if most <= len(text) else most
            reply, at = reply + parser.feed(text[at : at + size], at + size >= len(text) and most > 1), at + size
        replies.append(reply if text and most > 1 else reply + parser.feed("", True))
    assert replies[1:] == replies[:1] * 2
    return replies[0]


def check_round_trip(tokenizer, renderer, parsers, chat, refused=()):
    uses_tools = any(message.get("tool_calls") for message in CHATS[chat])
    row = {"messages": [QUESTION, *CHATS[chat]], "tools": TOOLS if uses_tools else []}
    if chat in refused:
        with pytest.raises(BadRowError, match=r"leaves the (text|reasoning|tool call) '|template failed on"):
            renderer.render(parse_conversation(row))
        return
    for history, message, prompt, text in answers_as_generated(tokenizer, renderer, row):
        calls = tuple(Call(one["function"]["name"], one["function"]["arguments"]) for one in message.tool_calls)
        expected = Reply(message.content, message.reasoning, calls)
        if chat == "text and a call" and renderer.template.writes_text_as_reasoning:
            assert "as reasoning" in renderer.notices(parse_conversation(row))[-1]
            expected = Reply("", message.content, calls)
        found = parsed(parsers, renderer, history, prompt, text)
        assert repr(sorted_arguments(found)) == repr(sorted_arguments(expected)), (chat, text)
        if parsers.markup.has_think_tags and not calls:
            unsplit = parsed(parsers, renderer, history, prompt, text, separates=False)
            assert unsplit == Reply(text.removesuffix(parsers.markup.text_close))


def sorted_arguments(value):
    if isinstance(value, Reply):
        return value.content, value.reasoning, [(one.name, sorted_arguments(one.arguments)) for one in value.calls]
    if isinstance(value, dict):
        return {key: sorted_arguments(value[key]) for key in sorted(value)}
    return [*map(sorted_arguments, value)] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "training" in name else ()) for name in NAMES]
)
def test_every_answer_comes_back_as_it_was_trained_or_is_refused(name):
    refused = next((chats for start, chats in REFUSED.items() if name.startswith(start)), ())
    for chat in CHATS:
        check_round_trip(*family(name), chat, refused)


@pytest.mark.parametrize("name", [name for name in NAMES if "training" not in name])
@pytest.mark.slow
def test_a_models_own_response_template_gives_the_same(name):
    from trl.chat_template_utils import add_response_schema

    tokenizer = family_tokenizer(name)
    with suppress(ValueError):  # TRL has none for this family.
        add_response_schema(tokenizer)
    renderer = Renderer(ChatTemplate(tokenizer))
    parsers = Parsers(tokenizer, renderer.template)
    for chat in CHATS if tokenizer.response_template else ["text"]:
        check_round_trip(tokenizer, renderer, parsers, chat, REFUSED.get(name, ()))
    row = {"messages": [QUESTION, answer("", "", FIND)], "tools": TOOLS}
    ((history, _, prompt, text),) = answers_as_generated(tokenizer, renderer, row)
    cut = parsed(parsers, renderer, history, prompt, text[: text.index("Paulo")])
    assert not cut.calls
    assert cut.content.rstrip().endswith("São")


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "gemma4_v5", "nemotron_3_nano"])
def test_a_think_block_in_the_text_is_trained_as_the_familys_reasoning(name):
    tokenizer, renderer, parsers = family(name)
    row = {"messages": [QUESTION, answer("<think>\nHm.\n</think>\n\nParis.")]}
    ((history, _, prompt, text),) = answers_as_generated(tokenizer, renderer, row)
    assert parsed(parsers, renderer, history, prompt, text) == Reply("Paris.", "Hm.")


def test_a_closing_think_tag_in_an_argument_is_not_taken_for_the_end_of_reasoning():
    row = {"messages": [QUESTION, answer("", "", call("find", city="a </think> b"))], "tools": TOOLS}
    with pytest.raises(BadRowError, match="leaves the text"):
        family("deepseek_r1_distill")[1].render(parse_conversation(row))


@pytest.mark.parametrize("form", UNSEEN)
def test_forms_that_no_known_family_has_are_learned_too(form):
    tokenizer = family_tokenizer(form, UNSEEN[form])
    renderer = Renderer(ChatTemplate(tokenizer))
    parsers = Parsers(tokenizer, renderer.template)
    for chat in CHATS:
        check_round_trip(tokenizer, renderer, parsers, chat)


def test_a_response_template_is_used_where_the_chat_template_shows_nothing():
    tokenizer = family_tokenizer("llama3")
    fields = {"thinking": {"open": "[PLAN]", "close": "[/PLAN]"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant<|end_header_id|>", "fields": fields}
    renderer, history = Renderer(ChatTemplate(tokenizer)), parse_conversation({"messages": [QUESTION, answer("a")]})
    found = parsed(Parsers(tokenizer, renderer.template), renderer, history, [], "[PLAN] Think. [/PLAN] Paris.", False)
    assert found == Reply("Paris.", "Think.")

    fields["tool_calls"] = {"open": "[DO]", "close": "[/DO]", "content": "json", "repeats": True}
    parser = Parsers(tokenizer, renderer.template).for_answer([], TOOLS, False, False)
    assert parser.feed('So. [DO]{"name": "ping"}[/DO]', True) == Reply("So.", calls=(Call("ping", {}),))


def test_a_prompt_that_closes_an_empty_block_which_the_finished_turn_lacks_is_trained_as_prompted():
    """Gemma 4 31B's template does so."""
    closed = (
        "{%- if add_generation_prompt and not enable_thinking -%}{{ '<|channel>thought\\n<channel|>' }}{%- endif -%}"
    )
    tokenizer = family_tokenizer("gemma4", source_of("gemma4") + closed)
    renderer = Renderer(ChatTemplate(tokenizer))
    for chat in ("text", "reasoning", "rounds", "call", "all three"):
        check_round_trip(tokenizer, renderer, Parsers(tokenizer, renderer.template), chat)
    (labeled,) = renderer.render(parse_conversation({"messages": [QUESTION, answer("Paris")]}))
    assert labeled.text.endswith("<|turn>model\n<|channel>thought\n<channel|>Paris<turn|>")


@pytest.mark.parametrize(
    ("name", "last", "trained"),
    [
        ("glm4moe", answer("Paris"), "\n<think></think>\nParis<|user|>"),
        ("glm4moe", answer("", "", call("ping")), "\n<think></think>\n<tool_call>ping\n</tool_call><|observation|>"),
        ("deepseek_r1_distill", answer("Paris", "Hm."), "Hm.\n</think>\n\nParis"),
        ("deepseek_r1_distill", answer("<think>\nHm.\n</think>\n\nParis"), "Hm.\n</think>\n\nParis"),
        ("deepseekv3", answer("Paris"), "\n</think>\n\nParis"),
        ("qwen3_5_think", answer("Paris"), "Paris<|im_end|>"),
    ],
)
def test_what_is_trained(name, last, trained):
    tokenizer, renderer, _ = family(name)
    conversation = parse_conversation({"messages": [QUESTION, last]})
    (sequence,) = tokenize(renderer.render(conversation), tokenizer)
    found = tokenizer.decode(sequence.ids[sequence.trained])
    assert found == trained + tokenizer.eos_token * name.startswith("deepseek")


def test_a_prompts_tokens_stay_a_prefix_where_a_row_insists_on_thinking():
    tokenizer, renderer, _ = family("qwen3_5_think")
    row = {
        "messages": [QUESTION, answer("A"), QUESTION, answer("B")],
        "chat_template_kwargs": {"enable_thinking": True},
    }
    assert [text for *_, text in answers_as_generated(tokenizer, renderer, row)] == [f"\n</think>\n\n{x}" for x in "AB"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen2_5", 'Use <tool_call> so. <tool_call>{"arguments":{},"name":"ping"}', "Use <tool_call> so."),
        ("qwen2_5", '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>', None),
        ("qwen2_5", '<tool_call>\n{"name": "ping", "argum', None),
        ("qwen2_5", "<tool_call>" + "[" * 100_000, None),
        ("qwen2_5", "Thought: so.\nAction: ping\nAction Input: {}", "Thought: so."),
        ("qwen2_5", "Action: ping\nAction Input: {}\nObservation: made up", ""),
        ("qwen2_5", '{"name": "Ada"}', None),
        (
            "gptoss",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>commentary to=functions.ping"
            "<|message|>{}",
            "So.",
        ),
        ("llama3_1", '<|python_tag|>{"name": "ping", "parameters": {}}', ""),
        ("qwen3_5_nothink", "<tool_call><function=ping></function></tool_call>", ""),
        ("qwen3_5_nothink", "<tool_call>\n<function=find>\n<parameter=city>\nPar", None),
        ("gptoss", "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}", ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_calls_as_models_write_them_are_read_and_anything_else_stays_text(name, text, expected):
    _, renderer, parsers = family(name)
    history = parse_conversation({"messages": [QUESTION, answer("a")], "tools": TOOLS})
    parser = parsers.for_answer([], history.tools, False, False)
    found = parser.feed(text, True) if len(text) > 1000 else parsed(parsers, renderer, history, [], text, False)
    assert found == (Reply(text) if expected is None else Reply(expected, calls=(Call("ping", {}),)))
