"""`swift export --to_cached_dataset`: training from the folder is training from the source, with nothing prepared."""

import json
import shutil
from pathlib import Path

import pytest
from commands import ROOT
from preferences import write_preferences
from rows import TOKENIZER, arguments, lines, numbered, trained
from tiny import write_rows
from toy_models import chat, toy_tokenizer
from transformers import AutoTokenizer

from swift import ExportArguments, export_main
from swift.config.errors import UsageError
from swift.llm.data.chat.labels import marked_pieces
from swift.llm.data.chat.renderer import Renderer
from swift.llm.data.store import encoder
from swift.llm.data.store.cache import prepare_cached
from swift.llm.data.store.request import DataRequest
from swift.llm.tasks.sft import Sft

FIXTURE = ROOT / "tests/fixtures/cached-dataset-v1"


@pytest.fixture
def export(tiny_model, tmp_path_factory):
    def export(dataset, model=tiny_model, **flags):
        folder = tmp_path_factory.mktemp("export")
        export_main(
            ExportArguments(model=model, dataset=dataset, to_cached_dataset=True, output_dir=folder / "first", **flags)
        )
        return (folder / "first").rename(folder / "moved")

    return export


@pytest.fixture
def load(tiny_model, tmp_path_factory):
    own = AutoTokenizer.from_pretrained(tiny_model)

    def load(*folders, dataset=(), tokenizer=own, max_length=512, **flags):
        settings = arguments(*dataset, cached_dataset=folders, load_from_cache_file=False, **flags)
        return prepare_cached(DataRequest(settings, Sft(), tokenizer, max_length, tmp_path_factory.mktemp("rows")))

    return load


def forbid_preparing(monkeypatch):
    def tokenize(texts, _):
        assert not texts
        return []

    monkeypatch.setattr(encoder, "tokenize", tokenize)
    monkeypatch.setattr(Renderer, "render", lambda *_: pytest.fail("A row was rendered."))


@pytest.mark.full
@pytest.mark.parametrize(
    ("exported", "both", "training"),
    [
        ({}, {"system": "Be brief."}, {"packing": True, "packing_length": 600}),
        ({}, {}, {"max_length": 120}),
        ({}, {}, {"max_length": 60, "truncation_strategy": "left"}),
        (
            {},
            {"use_chat_template": False, "loss_scale": "all", "truncation_strategy": "split", "max_length": 32},
            {},
        ),
        ({"template_mode": "rlhf"}, {}, {"rlhf_type": "dpo"}),
        ({"template_mode": "kto"}, {}, {"rlhf_type": "kto"}),
        ({"template_mode": "rm"}, {}, {"rlhf_type": "rm", "max_length": 60, "truncation_strategy": "right"}),
    ],
    ids=str,
)
def test_training_gives_the_losses_of_the_source(
    one_process, export, uneven_chats, tmp_path, monkeypatch, exported, both, training
):
    rows = [json.loads(line) for line in uneven_chats.read_text().splitlines()]
    rows[1]["messages"][1]["loss_scale"] = 2.5
    source = write_preferences(tmp_path / "rows.jsonl", 24) if exported else write_rows(tmp_path / "rows.jsonl", rows)
    expected = one_process.run(dataset=source, split_dataset_ratio=0.25, max_steps=2, **both, **training)
    folder = export(source, split_dataset_ratio=0.25, **exported, **both)
    source.unlink()
    forbid_preparing(monkeypatch)
    cached = {"dataset": (), "cached_dataset": folder / "train", "cached_val_dataset": folder / "val"}
    run = one_process.run(**cached, max_steps=2, **both, **training)
    assert [run.column(name) for name in ("loss", "eval_loss")] == [
        expected.column("loss"),
        expected.column("eval_loss"),
    ]


@pytest.mark.full
@pytest.mark.parametrize("flags", [{}, {"max_length": 60, "truncation_strategy": "right"}], ids=str)
def test_images_go_with_the_folder(alone, export, vlm, tmp_path, flags):
    from tiny_vision import write_mixed_rows

    (sources := tmp_path / "sources").mkdir()
    rows, model = write_mixed_rows(sources, video=True), vlm("qwen3_vl")["model"]
    expected, folder = alone.run(dataset=rows, max_steps=2, **flags), export(rows, model)
    shutil.rmtree(sources)
    cached = {"dataset": (), "cached_dataset": folder / "train", "max_steps": 2, **flags}
    assert alone.run(**cached).column("loss") == expected.column("loss")
    with pytest.raises(UsageError, match="the media limit max_pixels was unset, and is now 1024"):
        alone.run(**cached, max_pixels=1024)


def test_folders_are_sampled_split_and_joined_as_their_sources_are(export, load, write):
    first, second, third = (write(numbered(size), f"{size}.jsonl") for size in (20, 7, 3))
    exported = [export(path) / "train" for path in (first, second)]
    expected = load(dataset=[third, f"{first}#9", f"{second}#10"], split_dataset_ratio=0.2)
    data = load(f"{exported[0]}#9", f"{exported[1]}#10", dataset=[third], split_dataset_ratio=0.2)
    for ours, theirs in (data.train, expected.train), (data.validation, expected.validation):
        assert (ours.fingerprint, lines(ours)) == (theirs.fingerprint, lines(theirs))
    assert list(data.validation.records()) == list(expected.validation.records())


def test_exported_records_have_their_columns_renamed(export, load, write):
    folder = export(write([{"q": "Q", "a": "A"}]), columns={"q": "query", "a": "response"}) / "train"
    assert load(dataset=[folder / "rows.jsonl"]).train.fingerprint == load(folder).train.fingerprint


def test_the_first_format_opens_whole(load):
    data = load(FIXTURE / "train", cached_val_dataset=FIXTURE / "val", system="Be brief.")
    assert [trained(row) for row in data.train] == [["Hello<|im_end|>"], ["a<|im_end|>", "b<|im_end|>"]]
    assert [weight for _, weight in marked_pieces(data.train[1], TOKENIZER)] == [0, 1, 0, 2.5]
    assert [record.decode() for record in data.validation.records()] == [chat("Why?", "So.")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"system": None}, "--system was 'Be brief.', and is now unset"),
        (
            {"loss_scale": "last_round+hermes"},
            r"job: --loss_scale was 'default', and is now 'last_round\+hermes'\. Give",
        ),
        ({"use_chat_template": False}, r"job: --use_chat_template was true, and is now false\. Give"),
        ({"model_name": "Bot"}, r'--model_name was unset, and is now \["Bot"\]'),
        ({"tokenizer": toy_tokenizer("qwen3")}, "the chat template was another"),
    ],
)
def test_another_preparation_is_named(load, flags, message):
    with pytest.raises(UsageError, match=message):
        load(FIXTURE / "train", **{"system": "Be brief."} | flags)


def test_another_tokenizer_is_named(load, tiny_model):
    (tokenizer := AutoTokenizer.from_pretrained(tiny_model)).add_tokens(["brief"])
    with pytest.raises(UsageError, match="the tokenizer was another; the number of tokens in the vocabulary was"):
        load(FIXTURE / "train", system="Be brief.", tokenizer=tokenizer)


def test_rows_that_the_export_lost_for_their_length_are_reported(export, load, write, caplog):
    folder = export(write([chat("Q", "A"), chat("Q" * 99, "A")]), max_length=50)
    assert len(load(folder / "train", max_length=40).train) == 1
    assert "They stay so" not in caplog.text
    assert len(load(folder / "train").train) == 1
    assert "dropped or cut 1 of the rows" in caplog.text


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ids.bin", lambda path: path.write_bytes(path.read_bytes()[::-1]), "damaged: ids.bin is not as it was"),
        ("rows.jsonl", lambda path: path.write_bytes(b""), "damaged: rows.jsonl is not as it was"),
        ("store.json", Path.unlink, "damaged: store.json is missing"),
        ("cached_dataset.json", Path.unlink, "damaged: cached_dataset.json is missing or unreadable"),
        ("cached_dataset.json", lambda path: path.write_text("[1]"), "missing or unreadable"),
        ("cached_dataset.json", lambda path: path.write_text('{"format_version": 2}'), "by a newer release"),
    ],
)
def test_a_damaged_folder_is_refused(load, tmp_path, name, change, message):
    change(shutil.copytree(FIXTURE / "train", tmp_path / "train") / name)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "train", system="Be brief.")


def test_a_failed_export_leaves_nothing(tiny_model, write, tmp_path):
    flags = {"model": tiny_model, "to_cached_dataset": True, "output_dir": tmp_path / "out", "max_length": 4}
    with pytest.raises(UsageError, match="No usable row"):
        export_main(ExportArguments(dataset=write(numbered(3)), **flags))
    assert [path.name for path in tmp_path.iterdir()] == ["chat.jsonl"]
