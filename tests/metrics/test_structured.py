import json

import pytest

from swift.metrics import json_scores, tool_call_scores

LABEL = '{"name": "Ann", "age": 30, "home": {"city": "Oslo", "zip": null}, "tags": ["a", "b"]}'
SAME = '{"tags":["a","b"],"home":{"zip":null,"city":"\\u004fslo"},"age":30.0,"name":"Ann"}'


@pytest.mark.parametrize(
    "form",
    ["{}", " {}\n", "```json\n{}\n```", "Here:\n```\n{}\n```\nDone.", "```JSON {}```", "<think>{{x</think>\n{}"],
)
def test_order_spacing_fences_and_reasoning_do_not_count(form):
    assert {*json_scores(form.format(SAME), LABEL).values()} == {1}


def test_each_leaf_of_the_label_is_a_field():
    assert json_scores('{"name": "Ann", "age": "30", "home": {"city": "Oslo"}, "tags": ["b", "a"]}', LABEL) == {
        "json_valid": 1,
        "json_match": 0,
        "json_fields": 2 / 5,
        "json_fields/name": 1,
        "json_fields/age": 0,
        "json_fields/home.city": 1,
        "json_fields/home.zip": 0,
        "json_fields/tags": 0,
    }


@pytest.mark.parametrize(
    ("response", "label", "valid", "match", "fields"),
    [
        ('{"a": 1, "b": 2}', '{"a": 1}', 1, 0, 1),
        ('{"a": true}', '{"a": 1}', 1, 0, 0),
        ('{"a": NaN}', '{"a": 1}', 0, 0, 0),
        ('{"a": 1} or so', '{"a": 1}', 0, 0, 0),
        ("[1]", '{"a": 1}', 1, 0, 0),
        ("[1]", "[1]", 1, 1, 1),
        ("", "null", 0, 0, 0),
        ("{}", "{}", 1, 1, 1),
        ('```\n{"a": "```b```"}\n```', '{"a": "```b```"}', 1, 1, 1),
        ('{"a": "</think>"}', '{"a": "</think>"}', 1, 1, 1),
        pytest.param("[" * 100_000, "{}", 0, 0, 0, id="deep"),
        ("{}", "prose", 1, None, None),
        ("{}", None, 1, None, None),
    ],
)
def test_json(response, label, valid, match, fields):
    scores = json_scores(response, label)
    assert [scores.get(f"json_{name}") for name in ("valid", "match", "fields")] == [valid, match, fields]


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("response", "label", "calls", "names"),
    [
        ("Sure.\n" + hermes("f", b=2.0, a=1), hermes("f", a=1, b=2), 1, 1),
        (hermes("g") + hermes("f"), hermes("f") + "\n" + hermes("g"), 1, 1),
        (hermes("f", a=2), hermes("f", a=1), 0, 1),
        (hermes("f") * 2, hermes("f"), 0, 0),
        ('Thought: hm\nAction: f\nAction Input: {"a": 1}', hermes("f", a=1), 1, 1),
        ('{"name": "f", "parameters": {"a": 1}}', hermes("f", a=1), 1, 1),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', hermes("f", a=1), 1, 1),
        (hermes("f", a="<tool_call>"), hermes("f", a="<tool_call>"), 1, 1),
        (hermes("f") + '<tool_call>{"name', hermes("f"), 0, 0),
        ("No.", hermes("f"), 0, 0),
        (hermes("f"), "No.", 0, 0),
        ('{"name": "Ann"}', "No.", 1, 1),
    ],
)
def test_tool_calls(response, label, calls, names):
    assert tool_call_scores(response, label) == {"tool_call_match": calls, "tool_name_match": names}
