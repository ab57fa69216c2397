import json
from pathlib import Path

import pytest
from commands import Command, swift
from runs import flags_for

from swift.cli import status
from swift.ray.lockstep.judge.slow_ranks import SAMPLES, PaceSample, find_slow_ranks
from swift.ray.lockstep.report.slow_ranks_file import SlowRankWatch
from swift.system.locks import locked

PLUGIN = Path(__file__).parents[2] / "support/training_plugin.py"


def samples(rank, slowdowns, alone=0.0, device="CPU", waited=0.0, flops=1e9):
    slowdowns = slowdowns if isinstance(slowdowns, list) else [slowdowns] * SAMPLES
    rest = 2 * alone, 2, 2 * waited, flops
    return [PaceSample(rank, f"node n{rank}", device, 100, 0.01 * one, *rest) for one in slowdowns]


def named(*by_rank):
    return [(slow.rank, slow.cause) for slow in find_slow_ranks(dict(enumerate(by_rank)))]


def test_a_rank_is_compared_with_the_median_or_of_two_with_the_faster():
    assert named(samples(0, 2), samples(1, 1)) == [(0, "device")]
    assert named(samples(0, 1), samples(1, 2), samples(2, 2.1)) == []
    assert named(*(samples(rank, 1 + rank // 2) for rank in range(4))) == [(2, "device"), (3, "device")]


def test_a_few_fast_samples_do_not_clear_a_slow_rank():
    assert named(samples(0, 1), samples(1, [2] * (SAMPLES - 3) + [1] * 3)) == [(1, "device")]


def test_a_gpu_is_judged_more_strictly_than_a_cpu():
    assert named(samples(0, 1), samples(1, 1.3)) == []
    assert named(samples(0, 1, device="GPU"), samples(1, 1.3, device="GPU")) == [(1, "device")]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (3, 3),
        (1, [1] * (SAMPLES - 1) + [500]),
        (1, [1] * (SAMPLES // 4) + [9] * (SAMPLES - SAMPLES // 4)),
        ([1, 3] * (SAMPLES // 2), [3, 1] * (SAMPLES // 2)),
        (1, [9] * (SAMPLES - 1)),
    ],
    ids=["all are slow", "one pause", "a passing load", "by turns", "too early"],
)
def test_what_is_not_steady_or_not_one_ranks_own_names_nobody(first, second):
    assert named(samples(0, first), samples(1, second)) == []


def test_waiting_for_rows_counts_only_beyond_what_the_others_wait():
    assert named(samples(0, 1, alone=0.6), samples(1, 1, alone=0.7)) == []
    assert named(samples(0, 1, alone=0.1), samples(1, 1, alone=0.7)) == [(1, "host")]


def test_the_rank_that_the_others_wait_for_is_named_unless_its_rows_explain_it():
    def with_rank_1(**own):
        return named(samples(0, 1, waited=0.6), samples(1, 1, **own), samples(2, 1, waited=0.6))

    assert with_rank_1(waited=0.1) == with_rank_1(waited=0.1, flops=1.2e9) == [(1, "passes")]
    assert with_rank_1(waited=0.1, flops=2e9) == []
    assert with_rank_1(waited=0.5) == with_rank_1(waited=0.5, flops=1e8) == []


@pytest.mark.parametrize(("seen", "found"), [(20, [(1, "passes")]), (19, [])])
def test_a_holdup_must_show_in_two_thirds_of_the_samples(seen, found):
    own = samples(1, 1, waited=0.1)[:seen] + samples(1, 1, waited=0.7)[seen:]
    assert named(samples(0, 1, waited=0.7), own) == found


def test_a_rank_without_rows_does_not_make_the_other_look_slow():
    assert named(samples(0, 1), samples(1, 1, waited=0.9, flops=0)) == []


def test_a_slow_rank_is_announced_once_and_shown_while_it_is_slow(tmp_path):
    watch = SlowRankWatch(tmp_path)

    def announced(slowdown):
        rounds = zip(samples(1, slowdown), samples(0, 1), strict=True)
        return [slow.rank for both in rounds for sample in both for slow in watch.add(sample)]

    def shown():
        with locked(tmp_path):  # A running job holds this lock.
            return "Rank 1, on node n1, is steadily slower" in status.render(status.find(str(tmp_path)))

    assert (announced(2), shown()) == ([1], True)
    assert (announced(1), shown()) == ([], False)
    assert (announced(2), shown()) == ([], True)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("callback", "engine"),
    [("dawdles", {"deepspeed": "zero3"}), ("slow_layer", {"deepspeed": "zero3"}), ("slow_layer", {})],
    ids=["callback-zero3", "layer-zero3", "layer-ddp"],
)
def test_a_rank_that_holds_up_the_other_is_named(tiny_model, uneven_chats, tmp_path, callback, engine):
    flags = flags_for(tiny_model, uneven_chats, 100_000, 3, nproc_per_node=2, save_strategy="no", **engine)
    command = Command("sft", *flags, f"--external_plugins={PLUGIN}", f"--callbacks={callback}", cwd=tmp_path)
    command.wait_for(lambda: "Rank 1, on node " in command.err)
    shown = json.loads(swift("status", "run", "--json", cwd=tmp_path).out)
    command.process.terminate()

    assert command.finish() == 143
    assert [slow["rank"] for slow in shown["slow_ranks"]] == [1]
    assert "is steadily slower" in (tmp_path / "run/logs/driver.log").read_text()
    assert not (tmp_path / "run/slow_ranks.json").exists()
