"""Constrained answers of a random model, through OpenAI's client and `swift infer`, on both backends."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from answers import deployed, greedy, read_lines
from commands import SWIFT, Command, swift
from families import family_tokenizer
from schemas import ORDER, Item, Order, as_format, function
from tiny import SIZES, save_tiny_model, tiny_causal_lm, write_rows
from toy_models import chat, toy_tokenizer

pytestmark = pytest.mark.slow

VLLM = os.environ.get("SWIFT_TEST_VLLM")
ON_VLLM = ["--infer_backend=vllm", f"--vllm_executable={VLLM}", "--vllm_enforce_eager", "--torch_dtype=float32"]
NEEDS_VLLM = [pytest.mark.vllm, pytest.mark.timeout(900), pytest.mark.skipif(not VLLM, reason="set SWIFT_TEST_VLLM")]
HELLO = chat("Hello")["messages"]
TOOLS = [function("flip", ["up"], up={"type": "boolean"}), function("roll", ["sides"], sides={"enum": [6, 20]})]
TOKENIZER = toy_tokenizer("chatml")
LETTER = TOKENIZER.convert_tokens_to_ids("z")


@pytest.fixture(scope="module")
def model():
    """It has tokens that its tokenizer lacks, and sizes that vLLM's kernels take."""
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
    return tiny_causal_lm(sizes=sizes, vocab_size=len(TOKENIZER) + 70)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), model)


def check_calls(calls, names):
    assert calls
    for call in calls:
        assert call["name"] in names
        (schema,) = (one["function"]["parameters"] for one in TOOLS if one["function"]["name"] == call["name"])
        jsonschema.validate(json.loads(call["arguments"]), schema)


class TestServer:
    @pytest.fixture(scope="class", params=[[], pytest.param(ON_VLLM, marks=NEEDS_VLLM)], ids=["transformers", "vllm"])
    @classmethod
    def client(cls, request, folder, tmp_path_factory):
        flags = [f"--model={folder}", "--served_model_name=m", "--use_cpu", *request.param]
        with deployed(*flags, cwd=tmp_path_factory.mktemp("server"), timeout=600) as client:
            yield client
            assert "Starting it again" not in client.command.err

    def test_parse_gives_pydantic_models_whole_and_streamed(self, client):
        options = {"model": "m", "messages": HELLO, "response_format": Order, "temperature": 1, "seed": 0, "n": 3}
        whole = client.chat.completions.parse(**options, top_p=0.9, extra_body={"top_k": 20})
        with client.chat.completions.stream(**options) as stream:
            streamed = stream.get_final_completion()
        choices = [*whole.choices, *streamed.choices]
        assert [(type(one.message.parsed), one.finish_reason) for one in choices] == [(Order, "stop")] * 6
        assert len({one.message.content for one in choices}) > 2

    def test_a_forced_call_is_valid_whole_and_streamed(self, client):
        options = {"model": "m", "messages": HELLO, "tools": TOOLS, "temperature": 1, "seed": 0, "n": 2}
        whole = client.chat.completions.create(**options, tool_choice="required", parallel_tool_calls=False)
        named = {"type": "function", "function": {"name": "roll"}}
        with client.chat.completions.stream(**options, tool_choice=named) as stream:
            streamed = stream.get_final_completion()
        for reply, names in ((whole, ("flip", "roll")), (streamed, ("roll",))):
            for choice in reply.choices:
                assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)
                assert not choice.message.content
                check_calls([one.function.model_dump() for one in choice.message.tool_calls], names)

    def test_a_free_answer_is_the_same_beside_constrained_ones(self, client, model):
        def ask(options):
            return client.chat.completions.create(model="m", messages=HELLO, **options).choices[0]

        cases = [{"max_tokens": 8, "response_format": {"type": "text"}}, {"response_format": as_format(ORDER)}] * 3
        with ThreadPoolExecutor(len(cases)) as threads:
            answers = [one.message.content for one in threads.map(ask, cases)]
        assert answers[::2] == [greedy(model, TOKENIZER, HELLO)] * 3
        assert len(set(map(str, map(Order.model_validate_json, answers[1::2])))) == 1

        cut = ask({"response_format": as_format(ORDER), "max_tokens": 5})
        assert (cut.finish_reason, cut.message.content) == ("length", answers[1][:5])

    def test_logit_bias_forces_a_token_but_never_against_the_schema(self, client):
        options = {"model": "m", "prompt": "Hello", "logit_bias": {str(LETTER): 100}}
        assert client.completions.create(**options, max_tokens=3).choices[0].text == "zzz"
        form = as_format({"type": "string", "maxLength": 2})
        assert client.completions.create(**options, extra_body={"response_format": form}).choices[0].text == '"zz"'

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"response_format": as_format({"type": "colour"})}, "Invalid type"),
            ({"logit_bias": {str(len(TOKENIZER)): 1}}, "no token"),
            ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos"),
            (
                {
                    "response_format": as_format(
                        {"prefixItems": [{"$ref": "#/prefixItems/0"}], "minItems": 1, "type": "array"}
                    )
                },
                "schema",
            ),
        ],
    )
    def test_what_cannot_be_served_gets_400(self, client, options, cause):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(model="m", messages=HELLO, **options)

    @pytest.mark.full
    def test_others_are_answered_while_schemas_compile(self, client):
        def ask(**options):
            return client.chat.completions.create(model="m", messages=HELLO, max_tokens=1, **options)

        def slow(number):
            keys = {f"{number}_{key}": {"type": "null"} for key in range(9000)}
            return as_format({"type": "object", "properties": keys})

        ask(response_format=as_format(ORDER))
        with ThreadPoolExecutor(8) as threads:
            compiling = [threads.submit(ask, response_format=slow(number)) for number in range(8)]
            for _ in range(3):
                assert ask().choices
                assert ask(response_format=as_format(ORDER)).choices[0].message.content == "{"
            assert not all(one.done() for one in compiling)
        assert all("too complex" in str(one.exception()) for one in compiling)


@pytest.mark.full
def test_infer_takes_flags_that_a_rows_columns_overrule(folder, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(ORDER))
    rows = [
        chat("A"),
        chat("B", response_format=json.dumps(as_format(Item.model_json_schema()))),
        chat("C", tools=TOOLS, tool_choice="roll"),
        chat("D", response_format="text", logit_bias={str(LETTER): 100}),
        chat("E", response_format={"type": "colour"}),
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    words = ["infer", f"--model={folder}", f"--val_dataset={data}", "--result_path=out", "--max_new_tokens=200"]
    swift(*words, f"--response_format={schema}", "--use_cpu", cwd=tmp_path)

    order, item, called, free, failed = lines = read_lines(tmp_path / "out")
    Order.model_validate_json(order["response"])
    Item.model_validate_json(item["response"])
    check_calls([one["function"] for one in called["tool_calls"]], ["roll"])
    assert free["response"] == "z" * 200
    assert "rows.jsonl:5: response_format: " in failed["error"]

    swift(*words, f"--response_format={json.dumps(ORDER, indent=1)}", "--use_cpu", cwd=tmp_path)
    assert read_lines(tmp_path / "out") == lines
    schema.write_text('{"type": "integer"}')
    changed = Command(*words, f"--response_format={schema}", "--use_cpu", cwd=tmp_path)
    assert changed.finish(60) == 2
    assert "--response_format" in changed.err


@pytest.mark.full
def test_the_chat_of_an_adapter_is_constrained(adapter, tmp_path):
    words = [SWIFT, "infer", f"--adapters={adapter}", '--response_format={"enum": ["yes", "no"]}', "--use_cpu"]
    done = subprocess.run(words, input="Hello\nMore\n", capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stderr
    answers = done.stdout.split("<<< ")[1:-1]
    assert [json.loads(answer) in ("yes", "no") for answer in answers] == [True, True]


@pytest.mark.full
def test_reasoning_that_the_prompt_opens_is_free_and_kept_apart(tmp_path):
    tokenizer = family_tokenizer("deepseek_r1_distill")
    tiny_causal_lm(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    letter, closing = map(str, tokenizer.convert_tokens_to_ids(["z", "</think>"]))
    with deployed("--model=model", "--use_cpu", cwd=tmp_path) as client:
        # The penalty wears the first bias down until the second wins.
        options = {"logit_bias": {letter: 100, closing: 80}, "frequency_penalty": 2, "response_format": Order}
        (choice,) = client.chat.completions.parse(model="model", messages=HELLO, **options).choices
    assert set(choice.message.reasoning_content) == {"z"}
    assert isinstance(choice.message.parsed, Order)
