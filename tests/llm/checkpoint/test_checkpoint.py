import json

import pytest
import torch
from safetensors.torch import save_file

from swift.config.errors import UsageError
from swift.llm.checkpoint.format import (
    TrainerState,
    commit,
    hand_in,
    prune,
    read_checkpoint,
    read_foreign,
    stage,
    write_records,
)
from swift.llm.checkpoint.run_folder import run_folder


def saved(folder, step):
    staging = stage(target := folder / f"checkpoint-{step}")
    (own := staging / ".own").mkdir()
    (own / "weights").write_bytes(b"12345678")
    write_records(own, TrainerState(global_step=step), {})
    commit(staging, target, hand_in(own, staging))
    return target


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("weights", "1234", "weights has 4 bytes in place of 8"),
        ("manifest.json", "{", "cannot be read"),
        ("manifest.json", json.dumps({"format_version": 99}), "Upgrade"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, file, content, cause):
    (saved(tmp_path, 1) / file).write_text(content)
    with pytest.raises(UsageError, match=cause):
        read_checkpoint(tmp_path / "checkpoint-1")


@pytest.mark.parametrize(
    ("limit", "best", "kept"),
    [(None, None, [1, 2, 3, 4]), (2, None, [3, 4]), (2, 1, [1, 4]), (1, 2, [2, 4]), (1, 4, [4])],
)
def test_pruning_spares_the_best_and_the_newest(tmp_path, limit, best, kept):
    prune([saved(tmp_path, step) for step in (1, 2, 3, 4)], limit, tmp_path / f"checkpoint-{best}")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"checkpoint-{step}" for step in kept]


def test_two_jobs_never_share_a_folder(tmp_path):
    with run_folder(tmp_path, add_version=True) as first, run_folder(tmp_path, add_version=True) as second:
        assert first != second
        with pytest.raises(UsageError, match="Another job"), run_folder(first, add_version=False):
            pass


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_another_programs_weights_are_refused_when_cut_short(tmp_path, kept):
    save_file({"weight": torch.ones(64, dtype=torch.bfloat16)}, path := tmp_path / "model.safetensors")
    (tmp_path / "trainer_state.json").write_text('{"global_step": 3}')
    assert read_foreign(tmp_path).state.global_step == 3
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match="is cut short"):
        read_foreign(tmp_path)
