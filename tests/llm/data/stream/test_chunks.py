"""Which rows the steps of a stream take."""

import json
from collections import Counter
from functools import partial
from itertools import chain, islice
from pathlib import Path

import datasets
import pytest
from rows import GOOD, numbered
from streams import IN_ORDER, Stream, steps_of
from toy_models import chat

from swift.config.errors import UsageError
from swift.config.train import TrainArguments
from swift.llm.data.stream import screening
from swift.llm.data.stream.head import prepare_head
from swift.llm.data.stream.position import StreamPosition

FIXTURE = Path(__file__).parents[3] / "fixtures" / "stream-v1"


@pytest.fixture
def stream(tmp_path):
    return partial(Stream, tmp_path)


def uneven(size):
    return [chat("q " * (1 + number * 7 % 23), f"A{number}") for number in range(size)]


def places(name, numbers):
    return [f"{name}:{number}" for number in numbers]


def test_each_row_comes_once_in_an_epoch_near_its_place_and_steps_are_whole(write, stream):
    shuffled = stream(write(numbered(203)), shuffle_buffer_size=20)
    chunks = list(shuffled.epoch())
    steps = steps_of(chunks)
    lines = [int(source.partition(":")[2]) for step in steps for source in step]
    assert sorted(lines) == list(range(1, 204)) != lines
    assert max(abs(line - at) for at, line in enumerate(lines, start=1)) < 40
    assert list(map(len, steps)) == [4] * 50 + [3]
    second = steps_of(shuffled.epoch(chunks[-1].following))
    assert second != steps
    assert sorted(chain(*second)) == sorted(chain(*steps))


MIXED = {"interleave_prob": (3, 1), "stopping_strategy": "all_exhausted"}
SPLIT = {"use_chat_template": False, "truncation_strategy": "split", "max_length": 8}


@pytest.mark.parametrize("flags", [{}, MIXED, {"packing_length": 128, "split_dataset_ratio": 0.1}, SPLIT, {"batch": 2}])
def test_a_chunk_follows_from_its_position_alone(write, stream, flags):
    files = write(uneven(90), "a.jsonl"), write(GOOD.replace(b"role", b"x") + b"\n" + (GOOD + b"\n") * 40, "b.jsonl")
    chunks = list((whole := stream(*files, shuffle_buffer_size=7, **flags)).epoch())
    assert len(chunks) > 2
    found = []
    for chunk in chunks:
        again = next((other := stream(*files, shuffle_buffer_size=7, **flags)).epoch(chunk.position))
        assert (again.position, again.following) == (chunk.position, chunk.following)
        assert steps_of([again]) == steps_of([chunk])
        found += other.findings
    assert [Path(row.source).name for row in found] == ["b.jsonl:1"]
    assert found == whole.findings


def test_a_split_text_loses_no_piece_between_chunks(write, stream, prepare):
    path = write([{"text": "abc def " * (3 + number % 9)} for number in range(40)])
    chunks = list(stream(path, shuffle_buffer_size=5, **SPLIT, **IN_ORDER).epoch())
    assert any(chunk.position.piece for chunk in chunks)
    assert [row.sequences for chunk in chunks for row in chunk.store] == [
        row.sequences for row in prepare(path, **SPLIT).train
    ]


def test_packs_are_full_and_hold_every_row_once(write, stream):
    chunks = list(stream(write(uneven(600)), packing_length=256, shuffle_buffer_size=100).epoch())
    assert sorted(chain(*steps_of(chunks))) == sorted(places("chat.jsonl", range(1, 601)))
    sizes = [
        [int(chunk.store.tokens[chunk.order.packs.rows_of([pack])].sum()) for pack in range(chunk.order.rows)]
        for chunk in chunks
    ]
    assert max(map(max, sizes)) <= 256
    assert all(len(own) % 4 == 0 and sum(own) > 0.95 * 256 * len(own) for own in sizes[:-1])


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
def test_data_sets_take_turns_as_in_the_datasets_library(write, stream, strategy):
    sizes = {"a.jsonl": 7, "b.jsonl": 3, "c.jsonl": 5}
    theirs = [datasets.Dataset.from_dict({"at": places(name, range(1, size + 1))}) for name, size in sizes.items()]
    theirs = list(datasets.interleave_datasets(theirs, stopping_strategy=strategy)["at"])
    files = (write(numbered(size), name) for name, size in sizes.items())
    # The library finishes the round in which the epoch ends.
    assert stream(*files, stopping_strategy=strategy, **IN_ORDER).sources() == theirs[: {9: 8, 21: 19}[len(theirs)]]


def test_without_a_strategy_every_row_comes_once(write, stream):
    taken = stream(write(numbered(4), "a.jsonl"), write(numbered(1), "b.jsonl"), **IN_ORDER).sources()
    assert taken == ["a.jsonl:1", "b.jsonl:1", *places("a.jsonl", (2, 3, 4))]


@pytest.mark.parametrize(("strategy", "last"), [(None, "a.jsonl:400"), ("all_exhausted", "b.jsonl:400")])
def test_rows_are_drawn_by_their_probabilities(write, stream, strategy, last):
    files = write(numbered(400), "a.jsonl"), write(numbered(400), "b.jsonl")
    taken = stream(*files, interleave_prob=(0.8, 0.2), stopping_strategy=strategy, **IN_ORDER).sources()
    assert taken[-1] == last
    assert Counter(source[0] for source in taken)["a"] / len(taken) == pytest.approx(0.8, abs=0.05)
    of_a = [source for source in taken if source[0] == "a"]
    assert of_a == places("a.jsonl", (1 + number % 400 for number in range(len(of_a))))


def test_held_out_rows_are_never_trained_on(write, stream):
    own = stream(write(numbered(100)), split_dataset_ratio=0.1, shuffle_buffer_size=8)
    data, head, _ = prepare_head(own.reader, own.start)
    held_out = [Path(row.source).name for row in data.validation]
    assert (len(held_out), len(head.store)) == (10, 8)
    assert sorted(held_out + own.sources()) == sorted(places("chat.jsonl", range(1, 101)))
    assert len((own.folder / "val_dataset.jsonl").read_text().splitlines()) == 10


def test_the_last_rows_are_dropped_unless_they_fill_a_batch(write, stream):
    assert stream(write(numbered(23)), batch=2, shuffle_buffer_size=4, **IN_ORDER).sources()[-1] == "chat.jsonl:22"
    with pytest.raises(UsageError, match="leaves nothing"):
        stream(write(numbered(1)), batch=2).sources()


@pytest.mark.parametrize(
    ("later", "flags", "words"),
    [
        (b"{broken\n" + GOOD, {"strict": True}, r"b\.jsonl:1: invalid JSON"),
        (b'{"other": 1}\n', {}, r"(?s)b\.jsonl:1: .*The file has no usable row"),
        (GOOD + b"\n{broken" * 30, {}, r"(?s)b\.jsonl:2: .*30 of 131 rows are unreadable"),
        ((json.dumps(chat("q " * 999, "A")) + "\n") * 50, {}, r"40 rows in a row were dropped, up to .*b\.jsonl:40"),
    ],
    ids=["strict", "a whole file", "a tenth", "nothing but long rows"],
)
def test_bad_rows_far_into_a_stream_are_named(write, stream, tmp_path, monkeypatch, later, flags, words):
    monkeypatch.setattr(screening, "MOST_DROPPED_IN_A_ROW", 40)
    write(numbered(100), "a.jsonl"), write(later, "b.jsonl")
    chunks = stream(f"{tmp_path}/*.jsonl", shuffle_buffer_size=8, **flags).epoch()
    assert len(next(chunks).store) == 8
    with pytest.raises(UsageError, match=words):
        list(chunks)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"interleave_prob": [0.5, 0.5], "streaming": False}, "needs --streaming true and --max_steps"),
        ({"stopping_strategy": "all_exhausted", "max_steps": -1}, "needs --streaming true and --max_steps"),
        ({"interleave_prob": [1]}, "for each of the 2 data sets, not 1"),
        ({"interleave_prob": [1, 0]}, "above 0"),
    ],
)
def test_flags_that_cannot_mix_a_stream_are_refused(flags, words):
    with pytest.raises(UsageError, match=words):
        TrainArguments(**{"model": "m", "dataset": ["a", "b"], "streaming": True, "max_steps": 9} | flags)


def test_a_position_of_format_1_still_gives_its_rows(stream):
    saved = json.loads((FIXTURE / "position.json").read_text())
    own = stream(*(str(FIXTURE / name) for name in saved["dataset"]), **saved["flags"])
    assert steps_of(islice(own.epoch(StreamPosition.from_json(saved["stream"])), 1)) == saved["steps"]
    with pytest.raises(UsageError, match=r"has format 2\. Upgrade"):
        StreamPosition.from_json(saved["stream"] | {"format_version": 2})
