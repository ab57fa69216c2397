"""Callbacks see transformers' events on every rank, and cannot put ranks out of step unnoticed."""

import json
from pathlib import Path

import pytest
from jobs import ENGINES, assert_same_weights, cells

from swift.config.errors import UsageError
from swift.ray import LockstepError

FILE = Path(__file__).parents[2] / "support" / "training_plugin.py"
PLUGIN = {"external_plugins": FILE}
pytestmark = pytest.mark.slow


def events(run, rank=0):
    return [json.loads(line) for line in (run.folder / f"events-{rank}.jsonl").read_text().splitlines()]


def test_events_come_in_transformers_order(one_process, uneven_chats):
    flags = {"max_steps": 2, "logging_steps": 2, "val_dataset": f"{uneven_chats}#2", "dataset": f"{uneven_chats}#12"}
    run = one_process.run(**PLUGIN, **flags, callbacks="journal")
    first, second = run.column("loss")
    assert events(run) == [
        ["train_begin", 0, {}],
        ["epoch_begin", 0, {}],
        ["step_begin", 0, {}],
        ["step_end", 1, {}],
        ["log", 1, {"loss": first}],
        ["step_begin", 1, {}],
        ["step_end", 2, {}],
        ["epoch_end", 2, {}],
        ["log", 2, {"loss": second}],
        ["log", 2, {"loss": None}],
        ["evaluate", 2, {"loss": run.column("eval_loss")[0]}],
        ["save", 2, {"is_there": True}],
        ["train_end", 2, {}],
    ]


def test_a_callback_may_generate_and_changes_no_weights(one_process, reference_runs):
    assert_same_weights(one_process.run(**PLUGIN, callbacks="generates"), reference_runs["lora"], tolerance=0)


@pytest.mark.full
def test_transformers_own_early_stopping_works(one_process, uneven_chats):
    run = one_process.run(**PLUGIN, callbacks="patience", val_dataset=f"{uneven_chats}#2", save_steps=1)
    assert run.result["global_step"] == 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [("jurnal", "Did you mean journal"), ("substeps", r"on_substep_end \(.*training_plugin.py:\d+\) would never")],
)
def test_a_callback_that_would_not_run_is_refused(one_process, name, cause):
    with pytest.raises(UsageError, match=cause):
        one_process.run(**PLUGIN, callbacks=name)


class TestTwoRanks:
    @pytest.mark.parametrize("engine", cells(["ddp", "zero3"], quick=[("ddp",)]))
    def test_what_one_rank_asks_for_all_do(self, two_ranks, uneven_chats, engine):
        flags = {"val_dataset": f"{uneven_chats}#2", "logging_steps": 9}
        run = two_ranks().run(**PLUGIN, **ENGINES[engine], **flags, callbacks=["asks", "journal"])
        assert sorted(path.name for path in run.folder.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
        assert [(line["step"], "eval_loss" in line) for line in run.result["log_history"]] == [
            (1, False),
            (2, False),
            (2, True),
        ]
        assert events(run, 0) == events(run, 1)

    @pytest.mark.full
    @pytest.mark.ends_ranks
    def test_a_collective_on_one_rank_is_named_by_its_line(self, two_ranks):
        (line,) = (number for number, text in enumerate(FILE.read_text().splitlines(), 1) if text.endswith("# alone"))
        with pytest.raises(LockstepError, match=rf"training_plugin.py:{line}\b") as caught:
            two_ranks().run(**PLUGIN, callbacks="alone")
        print(caught.value)
