"""`swift infer` scores a finished file, asks failed rows again, and compares checkpoints."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from answers import greedy, read_lines, responses
from commands import SWIFT
from peft import PeftModel
from tiny import write_rows
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoTokenizer

from swift import InferArguments, infer_main
from swift.config.errors import UsageError
from swift.pipelines.metric_process import MetricError
from swift.system.processes import alive

pytestmark = pytest.mark.slow

PLUGIN = Path(__file__).parents[2] / "support" / "metric_plugin.py"
QUESTIONS = ("Hello", "ab " * 20)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answers_of(folder, adapter=None, system=None):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    return [greedy(model, tokenizer, chat(text, system=system)["messages"]) for text in QUESTIONS]


def test_adapters_and_their_base_share_an_engine_and_each_answers_as_alone(tiny_model, adapter, tmp_path, capfd):
    folders = [tmp_path / run / "checkpoint-1" for run in ("a", "b")]
    for folder in folders:
        shutil.copytree(adapter, folder, ignore=shutil.ignore_patterns("infer_result"))
    recorded = json.loads((adapter / "args.json").read_text())
    (folders[1] / "args.json").write_text(json.dumps(recorded | {"system": None}))
    expected = {
        "base": answers_of(tiny_model, system="Be brief."),
        "a/checkpoint-1": answers_of(tiny_model, adapter, "Be brief."),
        "b/checkpoint-1": answers_of(tiny_model, adapter),
    }
    labels = expected["base"][0], expected["b/checkpoint-1"][1]
    data = write_rows(tmp_path / "rows.jsonl", list(map(chat, QUESTIONS, labels)))
    flags = {"adapters": folders, "val_dataset": data, "max_new_tokens": 8, "use_cpu": True, "metric": "acc"}

    results = infer_main(InferArguments(**flags, compare_base=True))["results"]

    assert {name: responses(one["result_path"]) for name, one in results.items()} == expected
    assert [one["acc"] for one in results.values()] == [0.5, 0, 0.5]
    out = capfd.readouterr().out
    assert out.count("starting") == 1
    assert "better     1 of 2 rows by acc, from base to b/checkpoint-1\n  row 2: 0 to 1" in out
    assert "worse      1 of 2 rows by acc, from base to b/checkpoint-1\n  row 1: 1 to 0" in out
    assert [line.split() for line in out.splitlines()[-4:]] == [
        ["acc", "failed"],
        *([name, f"{one['acc']:.4f}", "0"] for name, one in results.items()),
    ]

    alone = infer_main(InferArguments(**flags | {"adapters": folders[1], "metric": ["rouge", "format"]}))
    assert alone["result_path"] == results["b/checkpoint-1"]["result_path"]
    assert {"rouge-l", "format"} < alone.keys()
    assert "starting" not in capfd.readouterr().out


@pytest.mark.full
def test_a_runs_whole_checkpoints_are_compared_with_their_base(tiny_model, train, tmp_path):
    run = train(tuner_type="full", max_steps=2, save_steps=1).parent
    data = write_rows(tmp_path / "rows.jsonl", list(map(chat, QUESTIONS)))
    words = f"--checkpoints {run} --compare_base --val_dataset {data} --max_new_tokens 8 --use_cpu"
    results = infer_main([*words.split(), "--result_path=out.jsonl"])["results"]
    assert list(results) == ["base", "checkpoint-1", "checkpoint-2"]
    for name in results:
        assert responses(tmp_path / f"out-{name}.jsonl") == answers_of(tiny_model if name == "base" else run / name)


@pytest.mark.full
def test_failed_rows_count_as_wrong_until_they_are_asked_again(tiny_model, tmp_path, capfd):
    short, long = answers_of(tiny_model)
    rows = [chat(QUESTIONS[1], long), chat(QUESTIONS[0], short), {"query": "", "response": "kept"}]
    flags = {"model": tiny_model, "val_dataset": write_rows(tmp_path / "rows.jsonl", rows), "metric": "acc"}
    flags |= {"max_new_tokens": 8, "use_cpu": True}
    first = infer_main(InferArguments(**flags, max_length=30))
    before = Path(first["result_path"]).read_bytes().splitlines()

    second = infer_main(InferArguments(**flags, max_length=200, retry_failed=True))

    assert (first["failed"], first["acc"], second["failed"], second["acc"]) == (2, 1 / 3, 1, 2 / 3)
    assert responses(first["result_path"]) == [long, short, None]
    assert Path(first["result_path"]).read_bytes().splitlines()[1:] == before[1:]


def faulty_job(tiny_model, fake, tmp_path, fault):
    data = write_rows(tmp_path / "rows.jsonl", [chat("Hello", "a"), chat("Hi", "b", fault=fault)])
    return [f"--model={tiny_model}", f"--val_dataset={data}", "--max_new_tokens=4", "--result_path=out", *fake.flags]


@pytest.mark.full
def test_a_metric_that_raises_costs_no_answer(tiny_model, fake, tmp_path, capfd):
    words = faulty_job(tiny_model, fake, tmp_path, "raises")
    with pytest.raises(MetricError, match=r"metric_plugin.py:\d+, on row 2.\nThe answers are in"):
        infer_main([*words, "--metric=faulty", f"--external_plugins={PLUGIN}"])
    assert len(read_lines(tmp_path / "out")) == 2
    capfd.readouterr()
    assert infer_main([*words, "--metric=acc"])["rows"] == 2
    assert "starting" not in capfd.readouterr().out


@pytest.mark.full
def test_a_metric_that_hangs_does_not_outlive_a_killed_command(tiny_model, fake, tmp_path):
    words = [
        *faulty_job(tiny_model, fake, tmp_path, "holds the GIL"),
        "--metric=faulty",
        f"--external_plugins={PLUGIN}",
    ]
    note = tmp_path / "pid"
    with subprocess.Popen([SWIFT, "infer", *words], env=os.environ | {"METRIC_PID": str(note)}) as command:
        while command.poll() is None and not (note.exists() and note.read_text()):
            time.sleep(0.1)
        metric = psutil.Process(int(note.read_text()))
        command.kill()
    psutil.wait_procs([metric], timeout=5)
    assert not alive(metric)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("--model {model} --val_dataset rows --metric rogue", "Did you mean rouge"),
        ("--model {model} --val_dataset rows --compare_base", "needs an adapter"),
        ("--adapters {adapter} --compare_base", "needs rows"),
        ("--adapters base={adapter} --val_dataset rows --compare_base", "are called base"),
        ("--checkpoints . --val_dataset rows", "holds no whole checkpoint"),
    ],
)
def test_mistakes_are_refused_before_any_work(tiny_model, adapter, words, says):
    with pytest.raises(UsageError, match=says):
        infer_main(words.format(model=tiny_model, adapter=adapter).split())


@pytest.mark.full
def test_models_that_cannot_share_an_engine_start_in_turn_on_ray(tiny_model, adapter, tmp_path):
    adapter = shutil.copytree(adapter, tmp_path / "adapter")  # Its merged copy is written beside it.
    data = write_rows(tmp_path / "rows.jsonl", list(map(chat, QUESTIONS)))
    words = f"--adapters {adapter} --val_dataset {data} --max_new_tokens 8 --use_cpu --result_path out"
    results = infer_main([*words.split(), "--compare_base", "--merge_lora", "--nproc_per_node=2"])["results"]
    expected = [answers_of(tiny_model, own, "Be brief.") for own in (None, adapter)]
    assert [responses(one["result_path"]) for one in results.values()] == expected
