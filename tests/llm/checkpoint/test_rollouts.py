"""The journal of rollouts."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from swift.llm.checkpoint.rollouts import Journal, entry

FIXTURE = Path(__file__).parents[2] / "fixtures" / "rollouts-v1"


@pytest.fixture
def journal(tmp_path):
    return Journal(shutil.copytree(FIXTURE, tmp_path / "run"), None, origin="origin", data="data")


def test_format_1_is_read(journal):
    rollouts = journal.read(3)
    assert [ids.tolist() for ids in rollouts.split(rollouts.ids)] == [[5], [6, 7]]
    assert (rollouts.rewards.tolist(), rollouts.old.tolist(), len(rollouts.reference)) == ([[0], [1]], [-1, -2, -3], 0)


def test_another_runs_entry_is_replayed_only_from_inside_a_checkpoint(journal, tmp_path):
    other = replace(journal, origin="other")
    assert other.read(3) is None
    assert replace(other, run=tmp_path, resumed=journal.run).read(3) is not None
    assert replace(journal, run=tmp_path, resumed=journal.run, data="other").read(3) is None


def test_a_damaged_entry_is_named_and_not_replayed(journal, caplog):
    (path := entry(journal.run, 3)).write_bytes(path.read_bytes()[:500])
    assert journal.read(3) is None
    assert f"{path} is damaged" in caplog.text


@pytest.mark.parametrize(("oldest", "is_kept"), [(3, True), (4, False)])
def test_entries_go_once_every_checkpoint_is_past_them(journal, oldest, is_kept):
    (journal.run / f"checkpoint-{oldest}").mkdir()
    (journal.run / f"checkpoint-{oldest}/manifest.json").touch()
    journal.prune(steps_of_an_entry=2)
    assert entry(journal.run, 3).exists() == is_kept
