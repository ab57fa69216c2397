"""Token weights: from `--loss_scale`, from messages, and from a plug-in."""

import json

import numpy as np
import pytest
from commands import ROOT
from rows import TOKENIZER, lines
from toy_models import chat, toy_tokenizer

from swift.config.errors import UsageError
from swift.llm.data.chat.labels import marked_pieces

END = "<|im_end|>"
CALL = {"name": "add", "arguments": {"a": 1}}
AS_HERMES = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
SCALE = """
    from swift.loss_scale import LossScale, loss_scale_map
    class Mine(LossScale):
        def {}:
            {}
    loss_scale_map["Mine"] = Mine
"""


def weighed(row, tokenizer=TOKENIZER):
    return [(text, weight) for text, weight in marked_pieces(row, tokenizer) if weight]


@pytest.mark.parametrize(
    ("flags", "answer", "pieces"),
    [
        ({"loss_scale": "hermes"}, {"content": "So", "tool_calls": [CALL]}, [("So\n", 1), (AS_HERMES, 2), (END, 1)]),
        (
            {"loss_scale": "react", "agent_template": "react_en"},
            {"content": "Thought: so", "tool_calls": [CALL]},
            [("Thought: so\n", 1), ('Action: add\nAction Input: {"a": 1}', 2), (END, 1)],
        ),
        (
            {"loss_scale": "react"},
            "Action: a Observation: b Final Answer: c",
            [("Action: a Observation:", 2), (f"Final Answer: c{END}", 1)],
        ),
        ({"loss_scale": "react+alpha_umi"}, "a Action: b", [("a ", 1), ("Action:", 4), (" b", 2), (END, 1)]),
        (
            {"loss_scale": "last_round+hermes+ignore_empty_think"},
            f"<think></think>{AS_HERMES}<tool_call>",
            [(AS_HERMES, 2), (f"<tool_call>{END}", 1)],
        ),
        ({}, {"content": "A", "loss_scale": 0.25}, [(f"A{END}", 0.25)]),
        ({}, {"content": "A", "weight": "3"}, [(f"A{END}", 3)]),
        ({"loss_scale": "hermes"}, {"content": AS_HERMES, "loss_scale": 1}, [(AS_HERMES + END, 1)]),
        ({"loss_scale": "hermes"}, {"content": AS_HERMES, "weight": 1}, [(AS_HERMES, 2), (END, 1)]),
        ({}, {"content": "So", "tool_calls": [CALL | {"loss_scale": 5}]}, [("So", 1), (f"\n{AS_HERMES}{END}", 5)]),
        ({"is_binary_loss_scale": True}, {"content": "A", "loss_scale": 2}, [(f"A{END}", 1)]),
        ({"use_chat_template": False}, {"content": "A", "loss_scale": 2}, [("A</s>", 2)]),
    ],
)
def test_weights_fall_on_their_text_and_change_no_token(write, prepare, flags, answer, pieces):
    path = write([chat("Q", answer)])
    (row,), (plain,) = prepare(path, **flags).train, prepare(path, **flags | {"loss_scale": "default"}).train
    assert weighed(row) == pieces
    assert np.array_equal(row.sequences[0].ids, plain.sequences[0].ids)


def test_only_rows_with_weights_get_another_fingerprint(write, prepare, caplog):
    def fingerprint(answer, **flags):
        return prepare(write([chat("Q", "A"), chat("Q", answer), chat("Q", "C")]), **flags).train.fingerprint

    assert fingerprint("B").startswith("fe23ea3e77f11096")  # Earlier checkpoints have recorded this.
    assert fingerprint("B") == fingerprint({"content": "B", "loss_scale": 1.0}) == fingerprint("B", loss_scale="hermes")
    assert "--loss_scale hermes has no effect" in caplog.text
    assert len({fingerprint({"content": "B", "loss_scale": weight}) for weight in (1, 2, 3)}) == 3


@pytest.mark.parametrize(
    ("strategy", "rows"),
    [("left", [[("c", 1), ("12", 3), ("d</s>", 1)]]), ("right", [[("a", 1), ("7", 3), ("bbb", 1)]]), ("split", None)],
)
def test_weights_survive_truncation(write, prepare, strategy, rows):
    flags = {"loss_scale": "all+numbers", "external_plugins": ROOT / "examples/plugins/loss_scale.py"}
    path = write([{"text": "a7bbbcc12d"}])
    store = prepare(path, max_length=6, truncation_strategy=strategy, use_chat_template=False, **flags).train
    assert list(map(weighed, store)) == (
        rows or [[("a", 1), ("7", 3), ("bbb", 1)], [("c", 1), ("12", 3), ("d</s>", 1)]]
    )


def test_weights_follow_their_answers_where_the_template_rewrites_history(write, prepare):
    tokenizer, answers = toy_tokenizer("qwen3"), [{"content": f"\nA{n}", "loss_scale": n + 2} for n in range(12)]
    (row,) = prepare(write([chat(*(one for answer in answers for one in ("Q", answer)))]), tokenizer=tokenizer).train
    assert [(text.split()[-1], weight) for text, weight in weighed(row, tokenizer)] == [
        (f"A{n}{END}", n + 2) for n in range(12)
    ]


@pytest.mark.parametrize("bad", [-1, "heavy", 1e39, [1, 2], {"a": 1}])
def test_a_bad_weight_is_named_by_file_and_line(write, prepare, bad):
    path = write([chat("Q", "A"), chat("Q", {"content": "A", "loss_scale": bad})])
    with pytest.raises(UsageError, match=r'chat.jsonl:2: "loss_scale" of message 2 is .* Use a number from 0 to'):
        prepare(path, strict=True)


def test_a_plugin_gets_the_query_and_may_read_its_rules_from_a_file(write, prepare, plugin):
    rules = write(json.dumps({"b+": [4]}), "rules.json")
    path = plugin(f"""
        from swift.loss_scale import ConfigLossScale, loss_scale_map
        class Mine(ConfigLossScale):
            loss_scale_config = {rules!r}
            def get_loss_scale(self, context, *, query=None, **kwargs):
                return ([context], [0]) if query == "skip" else super().get_loss_scale(context)
        loss_scale_map["Mine"] = Mine
    """)
    (row,) = prepare(write([chat("skip", "ab", "Q", "abba")]), loss_scale="Mine", external_plugins=path).train
    assert weighed(row) == [(END, 1), ("a", 1), ("bb", 4), (f"a{END}", 1)]


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("get_loss_scale(self, context, **_)", "1 / 0", r"chat.jsonl:1: Mine raised ZeroDivisionError.*\.py:4\)"),
        ("get_loss_scale(self, context, **_)", "return [context[1:]], [1]", r"jsonl:1: .*\.py:3\) .* do not add up"),
        ("get_loss_scale(self, context, **_)", "return [context], [float('nan')]", r"\.py:3\) returned the weight nan"),
        ("get_loss_scale(self, context, **_)", "return [context], [1, 2]", "1 pieces and 2 weights"),
        ("get_loss_scale(self, context, **_)", "return 2", "returned 2, and not a list"),
        ("get_loss_scale(self, context, context_type, is_last_round, **_)", "pass", r"other arguments \(.*\.py:3\)"),
        ("__call__(self, context_list, context_types, messages)", "pass", r"weighs whole chats \(.*\.py:3\)"),
        ("__init__(self, _)", "super().__init__('all')", r"Write --loss_scale all\+Mine"),
    ],
)
def test_a_faulty_plugin_is_named_by_its_line(write, prepare, plugin, method, body, message):
    with pytest.raises(UsageError, match=message):
        prepare(write([chat("Q", "A")]), loss_scale="Mine", external_plugins=plugin(SCALE.format(method, body)))


def test_an_unknown_scale_is_refused(write, prepare):
    with pytest.raises(UsageError, match=r"--loss_scale hermess is unknown\. Did you mean hermes\?"):
        prepare(write([chat("Q", "A")]), loss_scale="default+hermess")


@pytest.mark.full
def test_workers_run_the_plugin(write, prepare):
    flags = {"loss_scale": "numbers", "external_plugins": ROOT / "examples/plugins/loss_scale.py"}
    path = write([chat("Q", f"A{number}") for number in range(600)])
    store = prepare(path, dataset_num_proc=2, **flags).train
    assert lines(store) == [*range(1, 601)]
    assert weighed(store[599]) == [("A", 1), ("599", 3), (END, 1)]
