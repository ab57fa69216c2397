import pytest
import torch
from transformers import get_scheduler

from swift import TrainArguments
from swift.llm.train.planning.steps import plan_schedule
from swift.llm.train.schedule import learning_rates
from swift.llm.train.settings import RateSettings


def flags(**values):
    return TrainArguments(model="m", dataset="d", **values)


@pytest.mark.parametrize(
    ("values", "evaluations", "saves"),
    [
        ({"save_steps": 4}, [4, 8, 10], [4, 8, 10]),
        ({"save_steps": 0.5, "eval_steps": 3}, [3, 6, 9, 10], [5, 10]),
        ({"save_strategy": "epoch"}, [4, 8, 10], [4, 8, 10]),
        ({"save_strategy": "no"}, [10], []),
        ({"eval_strategy": "no"}, [], [10]),
    ],
)
def test_pauses(values, evaluations, saves):
    schedule = plan_schedule(flags(num_train_epochs=2.5, **values), 4, validates=True)
    pauses = list(dict.fromkeys(map(schedule.pause_after, range(schedule.steps))))
    assert [pause.step for pause in pauses if pause.evaluate] == evaluations
    assert [pause.step for pause in pauses if pause.save] == saves
    assert pauses[-1].step == 10


@pytest.mark.parametrize(
    ("kind", "options"), [("cosine", {}), ("linear", {}), ("cosine_with_min_lr", {"min_lr": 1e-5})]
)
def test_rates_equal_a_stepped_transformers_scheduler(kind, options):
    rate = learning_rates(
        flags(lr_scheduler_type=kind, lr_scheduler_kwargs=options, warmup_ratio=0.25).settings(RateSettings), 10
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    scheduler = get_scheduler(kind, optimizer, 3, 10, options)
    for step in range(1, 11):
        assert rate(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
