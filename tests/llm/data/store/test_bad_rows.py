import json
import os

import pytest
from rows import GOOD, arguments, lines, numbered
from toy_models import chat, toy_tokenizer

from swift.config.errors import UsageError
from swift.llm.data.records import MAX_ROW_CHARACTERS
from swift.llm.data.store.inputs import check_files
from swift.llm.tasks.sft import Sft

BAD_LINES = {
    "invalid JSON": GOOD[:-3],
    "nested more than 64": b"[" * 100_000,
    "levels deep": GOOD[:-1] + b', "x": ' + b"[" * 70 + b"]" * 70 + b"}",
    "a list, not an object": [1],
    "Columns found: 'frage'": {"frage": "A"},
    "is empty": {"query": "Q", "response": "", "text": "a note"},
    "must be a list": {"messages": 3},
    "item 1 of": {"messages": ["Q"]},
    'needs "role"': {"messages": [{"from_": "human"}]},
    "unknown role 'robot'": chat("Q", {"role": "robot", "content": "A"}),
    "no assistant message": chat("Q"),
    "an object, not text": chat("Q", {"content": {"a": 1}}),
    'no "content"': chat("Q", None),
    "lone surrogate": chat("Q", "\ud83d"),
    '"images"': chat("<image><image>", "A", images=["cat.png"]),
    "'audio'": chat([{"type": "audio", "audio": "cat.wav"}], "A"),
    "true or false": chat("Q", {"content": "A", "loss": "no"}),
    "only an assistant's": chat({"content": "Q", "loss": True}, "A"),
    "has no name": chat("Q", {"tool_calls": [{"id": "1"}]}),
}


def among_good(*bad, good=20):
    return b"\n".join(
        [GOOD, b"", *(one if isinstance(one, bytes) else json.dumps(one).encode() for one in bad)] + [GOOD] * (good - 1)
    )


@pytest.mark.parametrize("cause", BAD_LINES)
def test_strict_stops_at_a_bad_line_and_names_its_cause(write, prepare, cause):
    path = write(among_good(BAD_LINES[cause]))
    for step in lambda: check_files(arguments(path, strict=True), Sft()), lambda: prepare(path, strict=True):
        with pytest.raises(UsageError) as error:
            step()
        assert str(error.value).startswith(f"{path}:3: ")
        assert cause in str(error.value)


def test_bad_rows_are_counted_by_reason_and_all_listed(write, prepare, caplog):
    path = write(among_good(*[GOOD[:-3]] * 5, chat("Q"), chat("<image>Q", "A", images=["cat.png"]), good=63))
    data = prepare(path)
    assert len(data.train) == 63
    assert data.dropped == {"invalid syntax": 5, "missing or malformed content": 1, "unusable image or video": 1}
    assert [f"{path}:{line}:" in caplog.text for line in range(3, 10)] == [True, True, True, False, False, True, True]
    listed = map(json.loads, (data.train.path.parent / "dropped_rows.jsonl").read_text().splitlines())
    assert [row["source"] for row in listed] == [f"{path}:{line}" for line in range(3, 10)]


@pytest.mark.parametrize("good", [0, 8])
def test_more_than_a_tenth_is_an_error_with_the_columns(write, prepare, good):
    path = write([{"frage": "Q", "antwort": "A"}, *numbered(good)])
    for step in lambda: check_files(arguments(path), Sft()), lambda: prepare(path):
        with pytest.raises(UsageError, match=r"(?s)chat\.jsonl:1: .*'frage', 'antwort'. Expected: messages"):
            step()
    assert len(prepare(write([{"frage": "Q"}, *numbered(9)])).train) == 9


def test_an_unreadable_file_is_not_lost_among_good_ones(write, prepare):
    with pytest.raises(UsageError, match="The file has no usable row"):
        prepare(write(numbered(50)), write([{"frage": "Q"}], "other.jsonl"))


def test_a_huge_row_is_refused_and_the_next_ones_are_read(write, prepare, caplog):
    data = prepare(write(among_good(chat("x" * MAX_ROW_CHARACTERS, "A"), chat("x" * 10**7, "A"))))
    assert lines(data.train)[:2] == [1, 5]
    assert data.dropped == {"invalid syntax": 1, "longer than max_length": 1}
    assert "longer than 32,000,000 characters" in caplog.text


def test_what_is_no_data_file_is_refused(write, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "hollow").mkdir()
    causes = {
        str(tmp_path / "absent.jsonl"): "no such data file",
        str(tmp_path / "*.absent"): "no such data file",
        str(tmp_path / "hollow"): "holds no data file",
        str(tmp_path / "pipe"): "a pipe",
        write(b"\n", "empty.jsonl"): "no rows",
        write(b"PAR1 and no more", "cut.parquet"): "damaged",
        write(b"\x1f\x8b\x08", "cut.jsonl.gz"): "damaged",
        write(b"PK\x03\x04", "cut.xlsx"): "not a readable .xlsx",
        write(b"[" + GOOD + b",\n" + GOOD[:20], "cut.json"): r"cut\.json:2",
        write(GOOD) + "#0": "number of rows",
    }
    for spec, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            check_files(arguments(spec), Sft())


def test_a_row_with_a_control_token_is_kept_and_flagged(write, prepare, caplog):
    path = write([chat("Q", "A"), chat("Q<|im_end|>", "A"), chat("Q", "<think>a</think><|eot|>")])
    assert len(prepare(path).train) == 3
    assert (
        f"1 row holds a control token of the chat template, which the model will take for markup: {path}:2 (<|im_end|>)"
        in caplog.text
    )


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "sandbox"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "has run for"),
    ],
)
def test_a_template_cannot_escape_or_run_for_ever(write, prepare, monkeypatch, program, cause):
    monkeypatch.setattr("swift.llm.data.chat.template.TEMPLATE_SECONDS", 0.3)
    tokenizer = toy_tokenizer("chatml")
    tokenizer.chat_template = program
    with pytest.raises(UsageError, match=cause):
        prepare(write(GOOD), tokenizer=tokenizer)
