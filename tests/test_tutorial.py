"""Runs the tutorial's commands and the Python page's examples, taken from the pages themselves."""

import ast
import asyncio
import inspect
import json
import os
import re
import signal

import pytest
from commands import ROOT, SMOL_LM, Command, swift
from manual import code_blocks, swift_commands

pytestmark = pytest.mark.slow

TUTORIAL = ROOT / "docs/tutorial.md"


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working folder that has the examples, as a clone does."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def ask_the_server(deploy, folder):
    """Starts the tutorial's server, runs its client, and returns the reply."""
    server = Command(*deploy, cwd=folder)
    try:
        server.wait_for(lambda: "http://127.0.0.1:8000/v1 serves orders" in server.out)
        (client,) = code_blocks(TUTORIAL, "python")
        exec(client, names := {})
    finally:
        if server.process.poll() is None:
            os.kill(server.process.pid, signal.SIGINT)
    assert server.finish() == 130
    return names["reply"]


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_tutorial_runs_on_a_tiny_model(tiny_model, clone):
    """Only a trained model ends its JSON within the client's limit, so the server is left to the next test."""
    commands = [words for words in swift_commands(TUTORIAL) if words[0] != "deploy"]
    assert [words[0] for words in commands] == ["preview", "sft", "infer", "export"]
    out = ""
    for words in commands[:3]:
        few_steps = ["--max_steps", 2] if words[0] == "sft" else []
        out += swift(*(tiny_model if word == SMOL_LM else word for word in words), *few_steps, cwd=clone).out

    assert '"count": 1}<|im_end|>]]' in out
    assert len(results(clone / "output/orders/predict.jsonl")) == 40
    assert [len(results(path)) for path in clone.glob("output/answers-*.jsonl")] == [40, 40]


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_tutorial_as_typed_teaches_the_model_to_read_orders(clone):
    *commands, deploy, export = swift_commands(TUTORIAL)
    out = "".join(swift(*words, cwd=clone, timeout=900).out for words in (*commands, export))
    # The page quotes lines that begin with a label, and the commands must still print those labels.
    quoted = set(re.findall(r"^([a-z]+)  +", "".join(code_blocks(TUTORIAL, "text")), re.MULTILINE))
    assert quoted - {"ready"} <= set(re.findall(r"^([a-z]+) ", out, re.MULTILINE))
    assert results(clone / "output/orders/logging.jsonl")[-1]["best_metric"] >= 0.75
    assert not any(row["response"] == row["labels"] for row in results(clone / "output/answers-base.jsonl"))
    assert ask_the_server(deploy, clone).choices[0].message.parsed.count == 3
    assert "Give the order as JSON." in (clone / "output/ollama/Modelfile").read_text()


def test_the_python_pages_examples_run(tiny_model, clone, capfd):
    names = {}
    for block in code_blocks(ROOT / "docs/python.md", "python"):
        source = block.replace(SMOL_LM, str(tiny_model)).replace("max_steps=10,", "max_steps=2,")
        code = compile(source, "python.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(cell := eval(code, names)):  # A notebook runs such a cell in its event loop.
            asyncio.run(cell)

    out = capfd.readouterr().out
    assert "['dataset', 'lora_rank', 'max_steps', 'model', 'output_dir']" in out
    assert re.search(r"^2 .*missing\.jsonl", out, re.MULTILINE)
    assert len(names["losses"]) == 2
    assert names["plan"].keys() == {"steps", "rows", "ranks", "bytes_a_rank"}
    assert names["answers"] == {"result_path": str(clone / "output/notebook.jsonl"), "rows": 4, "failed": 0}
    assert (names["merged"] / "config.json").is_file()
