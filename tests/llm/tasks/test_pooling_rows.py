"""Rows of classifiers, embedding models and rerankers read as people have them, and bad ones are named."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import write_rows

from swift import TrainArguments
from swift.cli.api import preview_main, sft_main
from swift.config.errors import UsageError
from swift.llm.data.rows import Row, Sequence
from swift.llm.model.loading.pooling_files import saved_spec
from swift.pipelines.pooling import with_pooling_task


@pytest.fixture
def preview(pooling, tmp_path, capfd):
    """Takes a file's text or its rows. Returns the rows that would be trained, and the notices."""

    def run(task_type, content, *flags, family="bert"):
        path = tmp_path / ("rows.csv" if isinstance(content, str) else "rows.jsonl")
        path.write_text(content) if isinstance(content, str) else write_rows(path, content)
        words = ["--model", pooling.model(family), "--dataset", path, "--task_type", task_type, "--json", *flags]
        capfd.readouterr()  # Saving the test model can import DeepSpeed, which prints a warning.
        preview_main(list(map(str, words)))
        out, err = capfd.readouterr()
        return list(map(json.loads, out.splitlines())), " ".join(err.split())

    return run


def test_words_become_classes_whatever_their_case(preview):
    rows, _ = preview("seq_cls", "Tickets, May\n\nSentence;Label\nag;Spam\nbg; spam\ncg;ham\ndg;spam\n")
    assert [(row["label"], row["class"]) for row in rows] == [(1, "spam"), (1, "spam"), (0, "ham"), (1, "spam")]
    assert rows[0]["text"] == "[CLS] ag [SEP]"


def test_a_table_lists_several_classes_in_a_cell(preview):
    content = 'text,labels\nag,"a, b"\nbg,\ncg,"[""c""]"\n'
    rows, _ = preview("seq_cls", content, "--problem_type", "multi_label_classification")
    assert [row["classes"] for row in rows] == [["a", "b"], [], ["c"]]


@pytest.mark.parametrize(
    ("task_type", "last", "flags", "cause"),
    [
        ("seq_cls", {"text": "ag", "label": 2}, ["--num_labels", 2], "the label 2 is out of range"),
        ("seq_cls", {"text": "ag", "label": -1}, [], "the label -1 is out of range"),
        ("seq_cls", {"text": "ag", "label": None}, [], "the label is empty"),
        ("seq_cls", {"text": " ", "label": 1}, [], "the row has no text"),
        ("embedding", {"anchor": "ag", "positive": "", "negative": "bg"}, [], "the row has no positive"),
        ("reranker", {"query": "ag", "positive_messages": [], "negative": "bg"}, [], "the row has no positive"),
        ("reranker", {"sentence1": "ag", "sentence2": "bg", "score": 3.8}, [], "must be a number from 0 to 1"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(preview, task_type, last, flags, cause):
    good = [{"text": "ag", "label": at % 2} for at in range(12)]
    good = good if task_type == "seq_cls" else [{"query": "ag", "positive": "bg"}] * 12
    rows, notices = preview(task_type, [*good, last], *flags)
    assert len(rows) == 12
    assert "rows.jsonl:13: " in notices
    assert cause in notices


@pytest.mark.parametrize(("labels", "unseen"), [(["a", "b"], "c"), ([0, 2], 1)])
def test_a_class_that_only_validation_has_is_named(preview, tmp_path, labels, unseen):
    rows = [{"text": "ag", "label": label} for label in labels * 6]
    validation = write_rows(tmp_path / "held.jsonl", [*rows, {"text": "bg", "label": unseen}])
    _, notices = preview("seq_cls", rows, "--val_dataset", validation)
    assert f"held.jsonl:13: the class '{unseen}' is in" in notices


def test_ms_swifts_rows_and_a_table_give_the_same_pairs(preview):
    def chat(role, text):
        return [{"role": role, "content": text}]

    documents = {"positive_messages": [chat("assistant", "bg")], "negative_messages": [chat("assistant", "cg")] * 2}
    (ours,), _ = preview("reranker", [{"messages": chat("user", "ag"), **documents}])
    (theirs,), _ = preview("reranker", "Anchor,Positive,Negative_1,Negative_2\nag,bg,cg,cg\n")
    assert ours["negative"] == theirs["negative"] == ["[CLS] ag [SEP] cg [SEP]"] * 2


def test_a_long_chat_is_cut_inside_its_template(preview):
    flags = ["--max_length", 60, "--truncation_strategy", "right"]
    (row,), _ = preview("reranker", [{"query": "ab", "positive": "cd " * 200}], *flags, family="decoder")
    assert "<|im_start|>user\nab<|im_end|>\n<|im_start|>assistant\ncd cd" in row["text"]
    assert row["text"].endswith("<|im_end|>\n")


def test_variables_set_what_flags_do_not(pooling, monkeypatch):
    monkeypatch.setenv("INFONCE_TEMPERATURE", "0.02")
    monkeypatch.setenv("INFONCE_HARD_NEGATIVES", "5")
    files = {"model": pooling.model("bert"), "dataset": pooling.rows("triplets"), "task_type": "embedding"}
    _, task = with_pooling_task(TrainArguments(**files, infonce_hard_negatives=2))
    assert (task.infonce_temperature, task.infonce_hard_negatives) == (0.02, 2)
    monkeypatch.setenv("INFONCE_USE_BATCH", "perhaps")
    with pytest.raises(UsageError, match="INFONCE_USE_BATCH takes"):
        with_pooling_task(TrainArguments(**files))


def test_a_reranker_draws_other_negatives_at_other_steps(pooling):
    files = {"model": pooling.model("bert"), "dataset": pooling.rows("lists"), "task_type": "reranker"}
    _, task = with_pooling_task(TrainArguments(**files, max_positive_samples=2, max_negative_samples=3))
    row = Row(tuple(Sequence(np.array([at]), np.array([True])) for at in range(12)), "a:1", (0,) * 3 + (1,) * 9)
    draws = [task._drawn(row, np.random.default_rng(seed)) for seed in range(30)]
    assert {drawn.roles for drawn in draws} == {(0, 1, 1, 1) * 2}
    assert {int(sequence.ids[0]) for drawn in draws for sequence in drawn.sequences} == set(range(12))


@pytest.mark.full
def test_a_renamed_column_wins_over_its_other_names_and_displaces_no_label(preview):
    rows, _ = preview("seq_cls", "prompt,reply,target\nag,bg,x\nag,cg,y\n", "--columns", '{"reply": "text"}')
    assert [(row["text"], row["class"]) for row in rows] == [("[CLS] bg [SEP]", "x"), ("[CLS] cg [SEP]", "y")]


@pytest.mark.full
@pytest.mark.parametrize("column", ["score", "labels"])
def test_a_pair_without_its_score_is_no_match(preview, column):
    rows, notices = preview("reranker", f"sentence1,sentence2,{column}\n" + "ag,bg,0\n" * 12 + "ag,cg,\n")
    assert [row["label"] for row in rows] == [0] * 12
    assert f'rows.csv:14: the row has no label: "{column}" is empty' in notices


@pytest.mark.full
def test_a_reranker_is_refused_rows_that_are_all_positive(pooling, tmp_path):
    pairs = [{"query": "ag", "document": "bg", "relevant": at % 2} for at in range(4)]
    rows = write_rows(tmp_path / "rows.jsonl", pairs)
    flags = {"model": pooling.model("bert"), "dataset": rows, "output_dir": tmp_path, "dry_run": True}
    with pytest.raises(UsageError, match="Every pair is a positive one"):
        sft_main(TrainArguments(**flags, task_type="reranker"))
    assert sft_main(TrainArguments(**flags, task_type="reranker", columns={"relevant": "label"}))["rows"] == 4


@pytest.mark.full
def test_a_job_keeps_its_adapters_classes_however_it_is_named_or_resumed(pooling, tmp_path):
    files = {"model": pooling.model("bert"), "dataset": pooling.rows("single"), "task_type": "seq_cls", "max_steps": 1}
    names, first = ("shipping", "other", "billing"), tmp_path / "first"
    sft_main(TrainArguments(**files, class_names=names, output_dir=first))
    files |= {"resume_from_checkpoint": "latest", "output_dir": tmp_path / "next"}
    again = TrainArguments(**files, adapters=[str(first)])
    assert saved_spec(Path(sft_main(again)["last_model_checkpoint"])).class_names == names
    task = with_pooling_task(again)[1]
    shutil.rmtree(first)
    assert repr(with_pooling_task(again)[1]) == repr(task)


@pytest.mark.full
def test_a_querys_text_is_its_document_and_a_class_wins_over_a_score(preview):
    rows, _ = preview("seq_cls", "query,text,score,category\nag,bg,0.3,x\nag,cg,0.9,y\n")
    assert [(row["text"], row["class"]) for row in rows] == [
        ("[CLS] ag [SEP] bg [SEP]", "x"),
        ("[CLS] ag [SEP] cg [SEP]", "y"),
    ]
