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
        server.wait_for(lambda: "http://127.0.0.1:8000/v1 serves router" in server.out)
        (client,) = code_blocks(TUTORIAL, "python")
        exec(client, names := {})
    finally:
        if server.process.poll() is None:
            os.kill(server.process.pid, signal.SIGINT)
    assert server.finish() == 130
    return names["reply"]


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def accuracy(path):
    rows = results(path)
    return sum(row["response"].strip() == row["labels"] for row in rows) / len(rows)


def test_the_tutorial_runs_on_a_tiny_model(tiny_model, clone):
    *commands, deploy = swift_commands(TUTORIAL)
    assert [words[0] for words in commands] == ["preview", "sft", "infer", "infer", "export"]
    out = ""
    for words in commands:
        few_steps = ["--max_steps", 2] if words[0] == "sft" else []
        out += swift(*(tiny_model if word == SMOL_LM else word for word in words), *few_steps, cwd=clone).out
    reply = ask_the_server(deploy, clone)

    assert "[[billing<|im_end|>]]" in out
    # The page quotes lines that begin with a label, and the commands must still print those labels.
    quoted = set(re.findall(r"^([a-z]+) ", "".join(code_blocks(TUTORIAL, "text")), re.MULTILINE))
    assert quoted - {"ready"} <= set(re.findall(r"^([a-z]+) ", out, re.MULTILINE))
    for name in ("before", "after"):
        assert [row["response"] is not None for row in results(clone / f"output/{name}.jsonl")] == [True] * 24
    assert reply.model == "router"
    assert reply.usage.completion_tokens > 0


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_tutorial_as_typed_teaches_the_model_to_route_tickets(clone):
    *commands, deploy = swift_commands(TUTORIAL)
    for words in commands:
        swift(*words, cwd=clone, timeout=900)
    assert accuracy(clone / "output/before.jsonl") == 0
    assert accuracy(clone / "output/after.jsonl") >= 0.75
    assert ask_the_server(deploy, clone).choices[0].message.content == "shipping"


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
