"""Runs the commands of the plug-ins page, taken from the page itself."""

import pytest
from commands import ROOT, SMOL_LM, swift
from manual import swift_commands

COMMANDS = swift_commands(ROOT / "docs/plugins.md")


def plugin_of(words):
    return words[words.index("--external_plugins") + 1]


def test_every_example_has_a_command():
    assert {ROOT / plugin_of(words) for words in COMMANDS} == set(ROOT.glob("examples/plugins/*.py"))


@pytest.mark.full
@pytest.mark.parametrize("words", COMMANDS, ids=plugin_of)
def test_the_command_runs(words, tiny_model, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    out = swift(*(tiny_model if word == SMOL_LM else word for word in words), cwd=tmp_path).out
    assert {"sft": "checkpoint-2", "preview": "usable rows", "infer": "same_words"}[words[0]] in out
