from functools import cache

import pytest


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """For a family, the flags that name its tiny model and its rows."""
    from tiny_vision import WITH_VIDEO, save_tiny_vlm, write_mixed_rows

    @cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        rows = write_mixed_rows(folder, video=family in WITH_VIDEO)
        return {"model": save_tiny_vlm(folder / "model", family), "dataset": rows}

    return build


@pytest.fixture(scope="session")
def case(vlm, tmp_path_factory):
    """For a family and a tuning, its flags and the lines that transformers' Trainer logs."""
    from jobs import LEARNING_RATE, ROWS_PER_STEP, STEPS
    from oracle import train_vision_model, with_lora

    # Each tuning has our flags, and a function that prepares the model in the same way by hand.
    tunings = {
        "lora": ({}, lambda model: with_lora(model, target_modules=r".*language_model.*_proj")),
        "full": ({"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False}, lambda model: model),
    }

    @cache
    def build(family, tuning):
        flags, prepare = tunings[tuning]
        options = {"rows_per_step": ROWS_PER_STEP, "steps": STEPS, "learning_rate": LEARNING_RATE, "prepare": prepare}
        _, lines = train_vision_model(*vlm(family).values(), tmp_path_factory.mktemp("trainer"), **options)
        return vlm(family) | flags, lines

    return build


@pytest.fixture(scope="session")
def alone(vlm, tmp_path_factory):
    from jobs import Jobs

    return Jobs(*vlm("qwen3_vl").values(), tmp_path_factory)
