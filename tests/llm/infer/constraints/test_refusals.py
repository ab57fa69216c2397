"""What no engine may be given is refused with its cause."""

import asyncio
import json
from functools import reduce

import pytest
from schemas import as_format, function
from toy_models import toy_tokenizer

from swift.config.errors import UsageError
from swift.config.infer import InferArguments
from swift.llm.infer.constraints.grammars import AnswerForm, Grammars
from swift.llm.infer.constraints.options import Constraints
from swift.llm.infer.messages import RequestError

NESTED = reduce(lambda inner, _: {"type": "array", "items": inner}, range(64), {})
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(8000)} | {"8000": {}}}


def build(tools=(), **fields):
    return asyncio.run(Grammars(toy_tokenizer("chatml"), [1]).build(Constraints.read(fields), tools, AnswerForm()))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "xml"}}, "response_format takes"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "response_format takes"),
        ({"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "response_format takes"),
        ({"response_format": as_format({"const": "a" * 2**18})}, "the limit is 262,144"),
        ({"response_format": as_format(NESTED)}, "64 levels"),
        ({"response_format": as_format({"maximum": float("nan")})}, "not JSON"),
        ({"tool_choice": "any"}, "tool_choice takes"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "b"}}, "tools": [function("a")]}, "names 'b'"),
        ({"logit_bias": {"-1": 1}}, "not a token id"),
        ({"logit_bias": {"word": 1}}, "not a token id"),
        *(({"logit_bias": {"1": bias}}, "-100 to 100") for bias in (101, "1", True, None, float("nan"))),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1,024"),
    ],
)
def test_a_malformed_or_oversized_field(fields, cause):
    with pytest.raises(RequestError, match=cause):
        build(**fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "response_format: .* Invalid type"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"enum": []}, "Unsatisfiable"),
        ({"$ref": "#"}, "only to itself"),
        ({"const": "\ud800"}, "invalid"),
        pytest.param({"type": "array", "minItems": 10**9}, "too complex", marks=pytest.mark.full),
        pytest.param(CHAIN, "too complex|invalid", marks=pytest.mark.full),
    ],
)
def test_a_schema_that_does_not_compile(schema, cause):
    with pytest.raises(RequestError, match=cause) as error:
        build(response_format=as_format(schema))
    assert error.value.status == 400


@pytest.mark.slow
def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "integer"}')
    with pytest.raises(RequestError, match=r"the tool 'b': .*does not fetch"):
        build([function("a"), function("b", key={"$ref": other.as_uri()})], tool_choice="required")


def test_a_flag_holds_a_files_content_and_a_bad_one_is_refused(tmp_path):
    schema = {"type": "object", "properties": {"b": {}, "a": {}}}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema, indent=2))
    forms = {InferArguments(model="m", response_format=given).response_format for given in (path, schema)}
    assert forms == {json.dumps(schema)}
    for given, cause in (("json", "Cannot read json"), ("{broken", "not valid JSON")):
        with pytest.raises(UsageError, match=cause):
            InferArguments(model="m", response_format=given)
