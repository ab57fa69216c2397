"""Preference rows read alike in every layout and file format, and bad ones are named by file and line."""

import csv
import io
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from tiny import write_rows

from swift.cli.main import main
from swift.llm.data.chat.conversation import parse_conversation
from swift.llm.tasks.preference_rows import read_pair


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def shared(*texts):
    return [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]


ANSWERS = {side: [{"role": "assistant", "content": text}] for side, text in {"chosen": "yes", "rejected": "no"}.items()}
WHOLE = {"chosen": turns("Hi", "Ho", "Q", "yes"), "rejected": turns("Hi", "Ho", "Q", "no")}
HISTORY = {"history": [["Hi", "Ho"]]}
PAIRS = {
    "rejected_response": {"messages": WHOLE["chosen"], "rejected_response": "no"},
    "rejected_response as messages": {"messages": WHOLE["chosen"], "rejected_response": ANSWERS["rejected"]},
    "rejected_messages": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "query": {"query": "Q", "response": "yes", "rejected_response": "no", **HISTORY},
    "TRL": {"prompt": turns("Hi", "Ho", "Q"), **ANSWERS},
    "TRL with text answers": {"prompt": turns("Hi", "Ho", "Q"), "chosen": "yes", "rejected": "no"},
    "TRL without a prompt": WHOLE,
    "UltraFeedback": {"prompt": "Hi", "messages": WHOLE["chosen"], **WHOLE},
    "a whole chat in rejected": {"messages": WHOLE["chosen"], "rejected": WHOLE["rejected"]},
    "one side whole": {"prompt": turns("Hi", "Ho", "Q"), "chosen": "yes", "rejected": WHOLE["rejected"]},
    "chosen and rejected_messages": {"prompt": "Q", "chosen": "yes", "rejected_messages": WHOLE["rejected"], **HISTORY},
    "sides of two rounds": {"prompt": turns("Hi"), **{side: chat[1:] for side, chat in WHOLE.items()}},
    "sides that ask": {"prompt": turns("Hi", "Ho"), **{side: chat[2:] for side, chat in WHOLE.items()}},
    "alpaca": {"Instruction": "Q", "input": "", "Chosen": "yes", " Rejected": "no", **HISTORY},
    "listed answers": {"instruction": "Q", "output": ["yes", "no"], **HISTORY},
    "sharegpt": {
        "conversations": shared("Hi", "Ho", "Q"),
        "chosen": shared("", "yes")[1],
        "rejected": shared("", "no")[1],
    },
}
PROMPT = "".join(
    f"<|im_start|>{role}\n{text}<|im_end|>\n"
    for role, text in [("system", "Be kind."), ("user", "Hi"), ("assistant", "Ho"), ("user", "Q")]
)
GOOD = PAIRS["TRL"]


@pytest.fixture
def preview(tiny_model, capfd):
    def preview(path, *flags, kind="dpo", code=0):
        words = ["preview", "--rlhf_type", kind, "--model", tiny_model, "--dataset", path, "--json", *flags]
        assert main(list(map(str, words))) == code
        out, err = capfd.readouterr()
        return list(map(json.loads, out.splitlines())), " ".join(err.split())

    return preview


def as_file(row, folder, suffix):
    path = folder / f"rows.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif suffix == "csv":
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(text := io.StringIO(), delimiter=";").writerows([["My pairs"], [], list(row), cells])
        path.write_text(text.getvalue())
    else:
        write_rows(path, [row])
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_gives_the_same_pair(preview, tmp_path, layout, suffix):
    (row,), _ = preview(as_file(PAIRS[layout], tmp_path, suffix))
    for side, answer in (row, "yes<|im_end|>"), (row["rejected"], "no<|im_end|>"):
        assert (side["text"], side["trained"]) == (f"{PROMPT}<|im_start|>assistant\n{answer}", [answer])


def test_two_whole_texts_train_what_follows_their_common_start(preview, tmp_path):
    (row,), _ = preview(as_file({"chosen": "The sky is blue.", "rejected": "The sky is black."}, tmp_path, "csv"))
    assert [side["trained"][0].split("<")[0] for side in (row, row["rejected"])] == [" blue.", " black."]


@pytest.mark.parametrize("question", ["Q", "It's {'a'} {\"b\"}\n {c} " * 4 + "Q"])
def test_cells_as_the_datasets_library_writes_them(preview, tmp_path, question):
    sides = {"chosen": turns(question, "yes"), "rejected": turns(question, "no")}
    printed = {name: str(np.array(side, dtype=object)) for name, side in sides.items()}
    (row,), _ = preview(as_file(printed, tmp_path, "csv"))
    assert f"user\n{question}<|im_end|>" in row["text"]
    assert (row["trained"], row["rejected"]["trained"]) == (["yes<|im_end|>"], ["no<|im_end|>"])


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        ({"prompt": "Translate", "input": "bonjour", "chosen": "a", "rejected": "b"}, "input"),
        ({"ask": "Which city?", "chosen": "It is Paris.", "rejected": "It is Rome."}, "ask"),
    ],
)
def test_a_column_that_may_belong_to_the_prompt_is_named(preview, tmp_path, row, unread):
    _, err = preview(write_rows(tmp_path / "rows.jsonl", [row]))
    assert unread in err
    assert "not read" in err


@pytest.mark.parametrize(
    ("media", "seen"),
    [
        ({"image": "a.png", "rejected_images": ["b.png"]}, "b.png"),
        ({"images": ["a.png"], "Rejected_Image": "b.png"}, "b.png"),
        ({"images": '["a.png"]', "rejected_images": "[]"}, "a.png"),
    ],
)
def test_the_rejected_side_has_its_own_image_or_the_chosen_one(media, seen):
    sides = read_pair({"prompt": "Q", "chosen": "yes", "rejected": "no", **media}, parse_conversation)
    assert [[item.sources for item in side.messages[0].media] for side in sides] == [[("a.png",)], [(seen,)]]


def test_an_answer_that_is_json_stays_text(preview, tmp_path):
    (row,), _ = preview(as_file({"prompt": "Q", "chosen": '{"a": 1}', "rejected": "[1]"}, tmp_path, "csv"))
    assert (row["trained"], row["rejected"]["trained"]) == (['{"a": 1}<|im_end|>'], ["[1]<|im_end|>"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "chosen": "same", "rejected": "same"}, "are equal"),
        ({"messages": WHOLE["chosen"], "rejected_response": "yes"}, "are equal"),
        ({"messages": WHOLE["chosen"]}, "no rejected side"),
        ({"prompt": "Q", "rejected": "no"}, "no chosen side"),
        ({"prompt": "Q", "chosen": "yes", "rejected": ""}, 'side in "rejected" is empty'),
        ({"prompt": "Q", "chosen": " ", "rejected": "no"}, "chosen side has no answer"),
        ({"messages": WHOLE["chosen"], "rejected_messages": turns("Hi", "Ho", "Q")}, "does not end in an answer"),
        (ANSWERS, "no prompt"),
        ({"prompt": "", "chosen": "It is Paris.", "rejected": "It is Rome."}, 'question in "prompt" is empty'),
        ({"ask": "Is it?", "chosen": "Yes", "rejected": "You know"}, "Columns found: 'ask'"),
        ({"messages": WHOLE["chosen"], "rejected_messages": ANSWERS["rejected"]}, "rejected side has no prompt"),
        ({"messages": WHOLE["chosen"], "rejected_messages": "[]"}, 'side in "rejected_messages" is empty'),
        ({"prompt": "Q", "chosen": json.dumps(ANSWERS["chosen"]), "rejected": "[]"}, 'side in "rejected" is empty'),
        ({"prompt": "Q", "chosen": "yes", "rejected": json.dumps(ANSWERS["rejected"])[:-4]}, "not valid JSON"),
        ({"prompt": turns("Q", "The sky is"), **ANSWERS}, "ends in an assistant's message"),
    ],
)
def test_a_bad_pair_is_named_and_dropped(preview, tmp_path, row, cause):
    rows, err = preview(write_rows(tmp_path / "rows.jsonl", [GOOD] * 10 + [row]))
    assert len(rows) == 10
    assert "rows.jsonl:11: " in err
    assert cause in err


@pytest.mark.parametrize(
    ("side", "texts"), [("right", ["a" * 99 + "x", "a" * 99 + "y"]), ("left", ["x" + "a" * 99, "y" + "a" * 99])]
)
@pytest.mark.parametrize("kind", ["dpo", "rm"])
def test_a_pair_that_loses_its_difference_to_truncation_is_named(preview, tmp_path, side, texts, kind):
    pairs = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in (["y", "n"], texts)]
    rows, err = preview(
        write_rows(tmp_path / "rows.jsonl", pairs), "--max_length=80", f"--truncation_strategy={side}", kind=kind
    )
    assert len(rows) == 1
    assert "rows.jsonl:2. If truncation cut off their difference" in err


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"messages": turns("Q", "A"), "label": False}, 0),
        ({"prompt": "Q", "completion": "A", "Label": "TRUE"}, 1),
        ({"prompt": turns("Q"), "completion": turns("", "A")[1:], "label": 0}, 0),
        ({"instruction": "Q", "output": "A", "kto_tag": True}, 1),
        ({"prompt": "Q", "completion": turns("", "A")[1], "label": 1}, 1),
        ({"messages": turns("Hi", "Ho", "Q"), "completion": "A", "label": 1}, 1),
    ],
)
def test_every_layout_of_a_labelled_answer(preview, tmp_path, row, label, suffix):
    (shown,), _ = preview(as_file(row, tmp_path, suffix), kind="kto")
    assert (shown["label"], shown["trained"]) == (label, ["A<|im_end|>"])
    assert "user\nQ<|im_end|>" in shown["text"]


@pytest.mark.parametrize(
    ("row", "kind", "cause"),
    [
        (GOOD, "kto", "It is a pair"),
        ({"messages": turns("Q", "A"), "label": "maybe"}, "kto", "Use true or false"),
        ({"messages": turns("Q", "A"), "label": True}, "dpo", "are for --rlhf_type kto"),
        ({"prompt": turns("Hi", "Ho", "Q"), "completion": "", "label": 0}, "kto", "does not end in an answer"),
        (GOOD | {"margin": "wide"}, "rm", "must be a number"),
    ],
)
def test_rows_of_another_kind_are_refused(preview, tmp_path, row, kind, cause):
    _, err = preview(write_rows(tmp_path / "rows.jsonl", [row]), kind=kind, code=2)
    assert "rows.jsonl:1: " in err
    assert cause in err
