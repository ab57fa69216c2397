"""The layouts of rows, and what is trained of them."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rows import text, trained
from toy_models import chat, toy_tokenizer

QWEN = toy_tokenizer("qwen3")
TWO_ROUNDS = chat("Q", "A", "R\nS", "B", system="Be brief.")
TURNS = [("system", "Be brief."), ("Human", "Q"), ("GPT", "A"), ("human", "R\nS"), ("bot", "B")]
PAIRED = [{"human": "Q", "assistant": "A"}, {"human": "R\nS", "assistant": "B"}]
EARLIER = {"system": "Be brief.", "history": [["Q", "A"]]}


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"conversations": [{"from": role, "value": value} for role, value in TURNS]}, {}),
        ({"system": "Be brief.", "conversation": PAIRED}, {}),
        ({**EARLIER, "instruction": "R", "input": "S", "output": "B"}, {}),
        ({**EARLIER, "instruction": "R\nS", "input": "", "output": "B"}, {}),
        ({**EARLIER, "query": "R\nS", "response": "B", "tools": "null", "text": "other"}, {}),
        ({"prompt": TWO_ROUNDS["messages"][:-1], "completion": TWO_ROUNDS["messages"][-1:]}, {}),
        (
            {"System_Prompt": "Be brief.", "history": '[["Q", "A"]]', "Problem": "R\nS", "solution": "B", "answer": 1},
            {},
        ),
        (
            {**EARLIER, "frage": "R\nS", "gut": "B", "response": "no"},
            {"columns": {"frage": "query", "gut": "response"}},
        ),
    ],
)
def test_each_layout_gives_the_tokens_of_messages(write, prepare, row, flags):
    assert prepare(write([row]), **flags).train.fingerprint == prepare(write([TWO_ROUNDS])).train.fingerprint


def test_a_column_that_looks_like_part_of_the_question_is_not_lost_in_silence(write, prepare, caplog):
    prepare(write([{"question": "Q", "context": "C", "answer": "A"}]))
    assert 'The column "context" is not read' in caplog.text


def test_keys_of_a_message_may_have_any_case(write, prepare):
    assert trained(prepare(write([chat("Q", {"content": "A", "Loss": False}, "R", "B")])).train[0]) == ["B<|im_end|>"]


def test_a_piece_never_ends_in_the_middle_of_a_character(write, prepare):
    tokenizer = toy_tokenizer("chatml")
    tokenizer.backend_tokenizer.post_processor = None  # So that the first byte is the untrained token.
    (row,) = prepare(write([{"text": "你好"}]), tokenizer=tokenizer, system="Unused").train
    assert trained(row, tokenizer) == ["你好</s>"]


TOOL = {"name": "add", "parameters": {"type": "object"}}
CALLS = [{"name": "add", "arguments": {"a": number}} for number in (1, 2)]


def in_ms_swifts_form(*switches):
    calls = [
        {"role": "tool_call", "content": json.dumps(call), **on}
        for call, on in zip(CALLS, switches or [{}, {}], strict=True)
    ]
    results = [{"role": "tool_response", "content": result} for result in "34"]
    messages = [{"role": "user", "content": "Q"}, *calls, *results, {"role": "assistant", "content": "A"}]
    return {"messages": messages, "tools": json.dumps([TOOL])}


def test_tool_calls_are_the_same_in_ms_swifts_form_and_openais(write, prepare):
    calls = [{"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}} for call in CALLS]
    results = [{"role": "tool", "content": result} for result in "34"]
    row = chat("Q", {"content": None, "tool_calls": calls}, *results, {"role": "assistant", "content": "A"})
    row["tools"] = [{"type": "function", "function": TOOL}]
    ours, theirs = (prepare(write([one]), tokenizer=QWEN).train[0] for one in (in_ms_swifts_form(), row))
    assert ours == theirs
    assert trained(ours, QWEN)[0].endswith("".join(f"<call>{json.dumps(call)}</call>" for call in CALLS) + "<|im_end|>")


@pytest.mark.parametrize("family", ["qwen3", "chatml"])
@pytest.mark.parametrize("switches", [(False, True), (True, False), (False, False)])
def test_a_tool_call_that_is_switched_off_is_not_trained(write, prepare, family, switches):
    tokenizer = toy_tokenizer(family)
    (row,) = prepare(write([in_ms_swifts_form(*({"loss": on} for on in switches))]), tokenizer=tokenizer).train
    assert all(json.dumps(call) in text(row, tokenizer) for call in CALLS)
    assert tuple(json.dumps(call) in "".join(trained(row, tokenizer)) for call in CALLS) == switches


@pytest.mark.parametrize(
    ("form", "call"), [(None, '<tool_call>\n{"name": "add"'), ("react_en", "Action: add\nAction Input")]
)
def test_a_template_without_tools_gets_them_as_text(write, prepare, caplog, form, call):
    (row,) = prepare(write([in_ms_swifts_form()]), agent_template=form).train
    assert json.dumps(TOOL) in text(row)
    assert [piece[: len(call)] for piece in trained(row)] == [call, "A<|im_end|>"]
    assert ("no place for tools" in caplog.text) == (form is None)


@pytest.mark.parametrize(
    ("loss_scale", "pieces"),
    [
        ("default", ["<think>\n\n</think>\n\nA<|im_end|>", "<think>\nHm\n</think>\n\nB<|im_end|>"]),
        ("last_round", ["<think>\nHm\n</think>\n\nB<|im_end|>"]),
        ("ignore_empty_think", ["A<|im_end|>", "<think>\nHm\n</think>\n\nB<|im_end|>"]),
        (
            "all",
            [
                "user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nA<|im_end|>",
                "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n<think>\nHm\n</think>\n\nB<|im_end|>",
            ],
        ),
    ],
)
def test_loss_scale_chooses_the_trained_text(write, prepare, loss_scale, pieces):
    path = write([chat("Q", "A", "R", {"content": "B", "reasoning_content": "Hm"})])
    assert trained(prepare(path, tokenizer=QWEN, loss_scale=loss_scale).train[0], QWEN) == pieces


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.booleans(), min_size=1, max_size=4).filter(any),
    st.sampled_from(["chatml", "qwen3", "llama3"]),
    st.booleans(),
)
def test_exactly_the_answers_that_are_switched_on_are_trained_once(write, prepare, switches, family, everything):
    tokenizer = toy_tokenizer(family)
    turns = [part for n, on in enumerate(switches) for part in (f"Q{n}?", {"content": f"A{n}!", "loss": on})]
    (row,) = prepare(write([chat(*turns)]), tokenizer=tokenizer, loss_scale="all" if everything else "default").train
    learned = "".join(trained(row, tokenizer))
    assert [learned.count(f"A{n}!") for n in range(len(switches))] == switches
    assert [learned.count(f"Q{n}?") for n in range(len(switches))] == [everything] * len(switches)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Hello there\r\n\r\n"),
        ("a.jsonl", [{"text": "Hello there"}]),
        ("b.jsonl", [chat({"role": "assistant", "content": "Hello there"})]),
    ],
)
def test_raw_text_has_no_markup_and_ends_once(write, prepare, name, content):
    (row,) = prepare(write(content, name), use_chat_template=False, loss_scale="all").train
    assert (text(row), trained(row)) == ("<s>Hello there</s>", ["Hello there</s>"])


def test_a_long_text_is_split_into_rows(write, prepare):
    data = prepare(write("x" * 23, "a.txt"), use_chat_template=False, truncation_strategy="split", max_length=10)
    assert [text(row) for row in data.train] == ["<s>" + "x" * 9, "x" * 10, "xxxx</s>"]


def test_the_models_name_and_author_are_filled_in_by_language(write, prepare, caplog):
    path = write([chat("Who?", "{{NAME}} by {{AUTHOR}}"), chat("你是谁", "{{NAME}}")])
    data = prepare(path, model_name=["小黄", "Huang"], model_author="Us")
    assert [trained(row) for row in data.train] == [["Huang by Us<|im_end|>"], ["小黄<|im_end|>"]]
    prepare(write([chat("Q", "A")]), model_name="Huang")
    assert "--model_name has no effect" in caplog.text
