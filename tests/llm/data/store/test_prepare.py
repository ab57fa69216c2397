import json
import os
import pickle
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import GOOD, lines, numbered, text
from toy_models import chat, toy_tokenizer

from swift.config.errors import UsageError
from swift.llm.data.readers.sources import draw
from swift.llm.data.store.prepare import BATCH_ROWS
from swift.llm.data.store.request import StreamLimit
from swift.llm.data.store.row_store import RowStore


def test_rows_of_several_files_keep_their_order_and_sources(write, prepare):
    first, second = write(numbered(2), "a:1.jsonl"), write(b"\n" + GOOD, "b#2.jsonl")
    data = prepare(first, second)
    assert [row.source for row in data.train] == [f"{first}:1", f"{first}:2", f"{second}:2"]
    assert data.validation is None
    assert data.dropped == {}


def test_a_store_can_be_moved_and_pickles_as_its_path(write, prepare, tmp_path):
    store = prepare(write([chat("Q", "A", "R", "Hello there"), *numbered(50)]), tokenizer=toy_tokenizer("qwen3")).train
    rows = list(store)
    pickled = pickle.dumps(RowStore(store.path.rename(tmp_path / "moved")))
    moved = pickle.loads(pickled)
    assert len(pickled) < 500
    assert list(moved) == rows
    assert moved[-1] == rows[-1]
    assert moved.tokens.tolist() == [sum(map(len, row.sequences)) for row in rows]
    assert moved.trained.tolist() == [sum(sequence.trained.sum() for sequence in row.sequences) for row in rows]


def test_the_fingerprint_follows_tokens_labels_and_order_but_not_paths(write, prepare):
    def fingerprint(rows, name="chat.jsonl"):
        return prepare(write(rows, name)).train.fingerprint

    a, b, masked = chat("Q", "A", "R", "B"), chat("Q", "C"), chat("Q", {"content": "A", "loss": False}, "R", "B")
    assert fingerprint([a, b]) == fingerprint([a, b], "other.jsonl")
    assert len({fingerprint(rows) for rows in ([a, b], [b, a], [masked, b], [a])}) == 4


def test_a_template_that_prints_the_date_is_shown_the_given_one(write, prepare):
    data = prepare(write(GOOD), tokenizer=toy_tokenizer("llama3"), now=datetime(1999, 1, 1))
    assert text(data.train[0]).startswith("<s>1999")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + GOOD + b"\n\xef\xbb\xbf" + GOOD,
        GOOD + b"\r\n" + GOOD + b"\r\n",
        GOOD + b"\r" + GOOD,
        b"\n \t\n" + GOOD + b"\n\n  " + GOOD + b"  \n\n",
        [chat("Q", "A", id=1, images=[], tools=None), chat("Q", "A", id={"now": "an object"})],
        [chat([{"type": "text", "text": "Q"}], {"role": "Assistant", "content": "A", "tool_calls": None})] * 2,
        [{"messages": json.dumps(chat("Q", "A")["messages"])}] * 2,
    ],
    ids=["bom", "crlf", "cr", "blank lines", "unused columns", "parts", "json in a string"],
)
def test_other_spellings_give_the_same_tokens(write, prepare, content):
    assert prepare(write(content)).train.fingerprint == prepare(write(GOOD + b"\n" + GOOD)).train.fingerprint


def test_unicode_line_separators_do_not_end_a_line(write, prepare):
    (row,) = prepare(write(json.dumps(chat("Q", "a\u2028b\x85c"), ensure_ascii=False).encode())).train
    assert text(row).endswith("a\u2028b\x85c<|im_end|>")


def test_the_quick_check_passes_the_example_without_torch_or_transformers():
    example = Path(__file__).parents[4] / "examples/data/chat.jsonl"
    script = (
        "import sys; from swift.config.train import TrainArguments;"
        "from swift.llm.data.store.inputs import check_files;"
        "from swift.llm.tasks.sft import Sft; from swift.llm.data.settings import DataSettings;"
        "check_files(TrainArguments(model='toy', dataset=(sys.argv[1],)).settings(DataSettings), Sft());"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, example], check=True)


def test_a_rows_own_system_prompt_wins(write, prepare):
    path = write([chat("Q", "A"), chat("Q", "A", system="Own"), {**chat("Q", "A"), "system": "Column"}])
    for system in "Flag", write(b"\xef\xbb\xbfFlag\r\n", "system.txt"):
        prompts = [text(row).split("<|im_end|>")[0] for row in prepare(path, system=system).train]
        assert prompts == [f"<|im_start|>system\n{word}" for word in ("Flag", "Own", "Column")]
    with pytest.raises(UsageError, match="no such file"):
        prepare(path, system="absent.txt")


def test_long_and_untrained_rows_are_dropped_counted_and_named(write, prepare, caplog):
    path = write([chat("Q", "A"), chat("Q" * 99, "A"), chat("Q", {"content": "A", "loss": False})])
    data = prepare(path, max_length=int(prepare(path).train.tokens[0]))
    assert lines(data.train) == [1]
    assert data.dropped == {"longer than max_length": 1, "no answer to train on": 1}
    assert f"{path}:2" in caplog.text


def test_truncation_keeps_one_end_and_drops_a_row_left_with_no_target(write, prepare):
    path = write([chat("Q", "A" * 99), chat("Q" * 99, "A")])
    (whole,) = prepare(path).train[0].sequences
    left, right = (prepare(path, max_length=40, truncation_strategy=side) for side in ("left", "right"))
    assert left.train[0].sequences[0].ids.tolist() == whole.ids[-40:].tolist()
    assert left.train.trained.tolist() == [39, 2]
    assert right.train[0].sequences[0].ids.tolist() == whole.ids[:40].tolist()
    assert right.dropped == {"no trained token left after truncation": 1}


def test_no_usable_row_is_an_error_that_says_why(write, prepare):
    with pytest.raises(UsageError, match=r"(?s)No usable row.*--max_length \(now 5\)"):
        prepare(write(GOOD), max_length=5)


def test_a_sample_is_seeded_and_in_file_order(write, prepare):
    path = write(numbered(30))
    first, again, other = (lines(prepare(f"{path}#10", data_seed=seed).train) for seed in (1, 1, 2))
    assert first == again == sorted(set(first)) != other
    assert len(first) == 10


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 50), st.integers(1, 200), st.sampled_from([0, 0.01, 0.3, 0.99]), st.integers(0, 9))
def test_a_draw_has_the_wanted_size_repeats_evenly_and_never_repeats_a_held_out_row(size, wanted, ratio, seed):
    copies, held_out = draw(size, wanted, ratio, seed)
    assert copies.sum() == wanted
    assert (copies[held_out] == 1).all()
    assert 0 <= copies[~held_out].max() - copies[~held_out].min() <= 1 <= copies[~held_out].max()
    assert held_out.any() == (ratio > 0 and min(size, wanted) > 1)


def test_split_rows_are_not_trained_on_and_can_be_read_again(write, prepare):
    data = prepare(write(numbered(100)), split_dataset_ratio=0.29)
    assert len(data.validation) == 29
    assert sorted(lines(data.train) + lines(data.validation)) == list(range(1, 101))
    assert prepare(str(data.train.path.parent / "val_dataset.jsonl")).train.fingerprint == data.validation.fingerprint


def test_a_validation_file_takes_the_place_of_a_split(write, prepare):
    data = prepare(write(numbered(10)), val_dataset=(write(numbered(3), "val.jsonl"),), split_dataset_ratio=0.5)
    assert (len(data.train), len(data.validation)) == (10, 3)
    assert not (data.train.path.parent / "val_dataset.jsonl").exists()


def test_streams_take_turns_and_are_read_only_as_far_as_needed(write, prepare):
    endless = write(b"\n".join([GOOD] * 4 * BATCH_ROWS) + b"\n\xff is not text")
    data = prepare(endless, write(numbered(2), "short.jsonl"), limit=StreamLimit(6), split_dataset_ratio=0.25)
    assert lines(data.train) == [1, 1, 3, 4, 5, 7]
    assert lines(data.validation) == [2, 2, 6]


@pytest.mark.slow
def test_several_processes_give_the_same_rows(write, prepare):
    path = write(numbered(3 * BATCH_ROWS))
    before = os.times().children_user
    several = prepare(path, dataset_num_proc=2)
    assert os.times().children_user > before
    assert list(several.train) == list(prepare(path, dataset_num_proc=1).train)
