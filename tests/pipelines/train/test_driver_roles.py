"""A role beside the trainer feeds its steps, and is restarted by itself."""

import json

import pytest
from jobs import Run, assert_same_weights
from row_picker import OnPickedRows, PickerRole

from swift import TrainArguments
from swift.pipelines.train.driver import run_training


@pytest.mark.slow
@pytest.mark.full
def test_a_role_that_dies_is_restarted_while_the_trainer_lives_on(one_process, reference_runs, tmp_path, capfd):
    args, role = TrainArguments(**one_process.defaults, output_dir=tmp_path), PickerRole()
    run = Run(tmp_path, run_training(args, OnPickedRows(), [role]))

    assert run.column("loss") == reference_runs["lora"].column("loss")
    assert_same_weights(run, reference_runs["lora"], tolerance=0)
    incident = json.loads((tmp_path / "incidents/failure-1.json").read_text())
    assert (role.starts, incident["kind"], incident["role"], incident["training_step"]) == (2, "rank_died", "picker", 3)
    assert "from the first step" not in capfd.readouterr().out
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-5"]
