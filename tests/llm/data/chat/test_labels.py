from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_models import STOPS, TEMPLATES, chat, toy_tokenizer
from transformers import ByT5Tokenizer

from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.chat.conversation import parse_conversation
from swift.llm.data.chat.labels import marked_pieces, tokenize
from swift.llm.data.chat.spans import label_conversation
from swift.llm.data.chat.template import ChatTemplate, ensure_chat_template
from swift.llm.data.rows import Row

shared_tokenizer = cache(toy_tokenizer)
texts = st.lists(st.sampled_from(["Hello", " there", "\n", " ", "é", "好", "🙂", "\u2028", "."]), max_size=5).map(
    "".join
)
rounds = st.lists(st.tuples(texts, texts), min_size=1, max_size=3)
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def encode(row, tokenizer):
    labeled_texts = label_conversation(parse_conversation(row), ChatTemplate(tokenizer))
    return Row(tuple(tokenize(labeled_texts, tokenizer)), "chat.jsonl:1")


def trained(row, family):
    tokenizer = shared_tokenizer(family) if isinstance(family, str) else family
    return [text for text, is_trained in marked_pieces(encode(row, tokenizer), tokenizer) if is_trained]


@quick
@given(rounds.filter(lambda turns: not any(answer.startswith("\n") for _, answer in turns)))
def test_labels_equal_those_of_transformers_given_generation_markers(turns):
    tokenizer = shared_tokenizer("chatml")
    marked = TEMPLATES["chatml"].replace(
        "{{ m.content }}<|im_end|>\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}",
    )
    row = chat(*(text for turn in turns for text in turn))
    oracle = tokenizer.apply_chat_template(
        row["messages"], chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )

    (sequence,) = encode(row, tokenizer).sequences

    # The newline after the last stop token is of no use.
    assert sequence.ids.tolist() == oracle["input_ids"][:-1]
    assert sequence.trained.tolist() == [bool(flag) for flag in oracle["assistant_masks"][:-1]]


@pytest.mark.parametrize("family", TEMPLATES)
@quick
@given(turns=rounds)
def test_each_answer_is_trained_once_after_the_prompt_that_inference_gives(family, turns):
    tokenizer = shared_tokenizer(family)
    row = chat(*(text for turn in turns for text in turn))
    found = []
    for sequence in encode(row, tokenizer).sequences:
        assert not sequence.trained[0]
        assert sequence.trained[-1]
        context = ""
        for text, is_trained in marked_pieces(Row((sequence,), ""), tokenizer):
            if is_trained:
                found.append((context, text))
            context += text

    assert len(found) == len(turns)
    for index, (context, answer) in enumerate(found):
        prompt = tokenizer.apply_chat_template(row["messages"][: 2 * index + 1], add_generation_prompt=True)
        assert context.rstrip() == tokenizer.decode(prompt["input_ids"]).rstrip()
        assert answer.endswith(STOPS[family])
        assert answer.removesuffix(STOPS[family]).rpartition("</think>")[2].strip() == turns[index][1].strip()


@pytest.mark.parametrize(
    ("family", "pieces", "sequences"),
    [
        ("chatml", ["A<|im_end|>", "B<|im_end|>"], 1),
        ("qwen3", ["<think>\n\n</think>\n\nA<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"], 2),
        ("llama3", ["A<|eot|>", "B<|eot|>"], 1),
        ("gemma", ["A<|eot|>", "B<|eot|>"], 1),
        ("mistral", [" A</s>", " B</s>"], 1),
        ("phi", ["A<|end|>", "B<|end|>"], 1),
        ("plain", [" A</s>", " B</s>"], 2),
    ],
)
def test_two_rounds_train_both_stop_tokens_and_nothing_after_them(family, pieces, sequences):
    row = chat("Q", "A", "R", "B")
    assert trained(row, family) == pieces
    assert len(encode(row, shared_tokenizer(family)).sequences) == sequences


@pytest.mark.parametrize("with_prefix_space", [False, True])
def test_a_newline_that_would_merge_with_the_prompt_is_a_token_of_the_answer(with_prefix_space):
    tokenizer, row = toy_tokenizer("chatml"), chat("Q", "\nA", "R", "B")
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = with_prefix_space
    assert trained(row, tokenizer) == ["\nA<|im_end|>", "B<|im_end|>"]
    for sequence, asked in zip(encode(row, tokenizer).sequences, (1, 3), strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"][:asked], add_generation_prompt=True, return_dict=False)
        assert sequence.ids[~sequence.trained].tolist() == prompt


def test_an_answer_that_quotes_the_stop_token_is_trained_whole():
    assert trained(chat("Q", "Write <|im_end|> last."), "chatml") == ["Write <|im_end|> last.<|im_end|>"]


def test_bos_comes_once_when_template_and_tokenizer_both_add_it():
    tokenizer = shared_tokenizer("llama3")
    (sequence,) = encode(chat("Q", "A"), tokenizer).sequences
    assert tokenizer.encode("Q")[0] == sequence.ids[0] == tokenizer.bos_token_id
    assert tokenizer.bos_token_id not in sequence.ids[1:]


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"loss_scale": 0}])
def test_an_answer_that_is_switched_off_is_context_only(switch):
    tokenizer = shared_tokenizer("chatml")
    pieces = marked_pieces(encode(chat("Q", {"content": "Wrong", **switch}, "R", "B"), tokenizer), tokenizer)
    assert "Wrong" in pieces[0][0]
    assert pieces[1:] == [("B<|im_end|>", True)]


@pytest.mark.parametrize(
    ("family", "piece"),
    [
        ("qwen3", "<think>\nWhy\n</think>\n\nA<|im_end|>"),
        ("switch", "Why</think>A<|im_end|>"),
        ("chatml", "<think>\nWhy\n</think>\n\nA<|im_end|>"),
    ],
)
def test_reasoning_is_trained_in_every_round(family, piece):
    answer = {"content": "A", "reasoning_content": "Why"}
    assert trained(chat("Q", answer, "R", answer), family) == [piece, piece]


def test_a_think_block_in_the_answer_is_not_doubled():
    assert trained(chat("Q", "<think>\nWhy\n</think>\n\nA"), "qwen3") == ["<think>\nWhy\n</think>\n\nA<|im_end|>"]


def test_a_row_may_set_template_options():
    row = chat("Q", "A", chat_template_kwargs={"enable_thinking": True})
    assert trained(row, "switch") == ["</think>A<|im_end|>"]


def test_tools_and_calls_reach_the_template():
    call = {"tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}], "content": None}
    row = chat("Q", call, {"role": "tool", "content": "2"}, "A", tools='[{"name": "add"}]')
    tokenizer = shared_tokenizer("qwen3")
    assert (
        '[{"type": "function", "function": {"name": "add"}}]' in marked_pieces(encode(row, tokenizer), tokenizer)[0][0]
    )
    assert trained(row, "qwen3")[0].endswith('<call>{"name": "add", "arguments": {"x": 1}}</call><|im_end|>')


def test_a_system_prompt_joins_the_first_question_where_the_role_is_refused():
    tokenizer = shared_tokenizer("gemma")
    assert encode(chat("Q", "A", "R", "B", system="S"), tokenizer) == encode(chat("S\n\nQ", "A", "R", "B"), tokenizer)


def test_a_system_prompt_that_follows_the_last_question_does_so_in_every_round():
    tokenizer = shared_tokenizer("mistral")
    pieces = marked_pieces(encode(chat("Q", "A", "R", "B", system="S"), tokenizer), tokenizer)
    assert [text for text, _ in pieces] == [
        "<s>[INST] S\n\nQ[/INST]",
        " A</s>",
        "<s>[INST] Q[/INST] A</s>[INST] S\n\nR[/INST]",
        " B</s>",
    ]


@pytest.mark.parametrize(
    ("family", "row", "cause"),
    [
        ("chatml", chat("Q", "A", tools=[{"name": "add"}]), 'ignores "tools"'),
        ("chatml", chat("Q", {"tool_calls": [{"name": "add"}]}), "leaves the tool call 'add' out"),
        ("mistral", chat("Q", "A", {"role": "tool", "content": "42"}, "B"), "leaves out the tool message"),
        ("gemma", chat("Q", "A", {"role": "assistant", "content": "B"}), "Roles must alternate"),
        ("chatml", chat("Q", "A", chat_template_kwargs={"chat_template": ""}), "cannot set 'chat_template'"),
        (
            "switch",
            chat("Q", {"content": "A", "thinking": "Why"}, chat_template_kwargs={"enable_thinking": False}),
            "would not match inference",
        ),
    ],
)
def test_what_the_template_cannot_express_is_refused(family, row, cause):
    with pytest.raises(BadRowError, match=cause):
        trained(row, family)


def test_a_base_model_gets_chatml_that_ends_on_its_own_eos(caplog):
    tokenizer = toy_tokenizer(None)
    size = len(tokenizer)
    ensure_chat_template(tokenizer)
    assert "ChatML" in caplog.text
    assert len(tokenizer) == size
    assert trained(chat("Q", "A", "R", "B"), tokenizer) == ["A</s>", "B</s>"]
    assert encode(chat("Q", "A"), tokenizer).sequences[0].ids[0] == tokenizer.bos_token_id


def test_a_model_keeps_its_own_template():
    tokenizer = toy_tokenizer("phi")
    ensure_chat_template(tokenizer)
    assert tokenizer.chat_template == TEMPLATES["phi"]


def test_a_tokenizer_without_offsets_gives_the_same_pieces():
    tokenizer = ByT5Tokenizer()
    ensure_chat_template(tokenizer)
    assert trained(chat("Q", "é", "R", "B"), tokenizer) == ["é</s>", "B</s>"]
