import json

import pytest

from swift.config.devices import parse_device_groups
from swift.config.errors import UsageError


def spec(ranks, device="GPU", **more):
    return {"nproc_per_node": 4, "train": {"device": device, "ranks": ranks, "workers": ["default"]}, **more}


@pytest.mark.parametrize(
    ("ranks", "indices"),
    [
        (2, (0, 1)),
        ("2", (0, 1)),
        ([2, "3"], (2, 3)),
        ("[2, 3]", (2, 3)),
        ("list(range(2, 4))", (2, 3)),
        ("list( range(2) )", (0, 1)),
    ],
)
def test_every_spelling_of_ranks_is_read(ranks, indices):
    assert parse_device_groups(spec(ranks)).group_of("default").ranks == indices


def test_json_yaml_and_a_mapping_agree():
    yaml = "nproc_per_node: '4'\ntrain:\n  device: gpu\n  ranks: list(range(0, 2))\n  workers: [default]\n"
    assert parse_device_groups(yaml) == parse_device_groups(json.dumps(spec(2))) == parse_device_groups(spec(2))


def test_a_count_takes_the_gpus_after_earlier_groups():
    groups = parse_device_groups(spec(2, judge={"device": "Gpu", "ranks": 1, "workers": ["judge"]}))
    assert groups.group_of("judge").ranks == (2,)


def test_ranks_are_never_evaluated(tmp_path):
    with pytest.raises(UsageError, match="ranks of 'train'"):
        parse_device_groups(spec(f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (spec(0), "whole number"),
        (spec(True), "must be a count"),
        (spec([0, 0]), "distinct"),
        (spec([-1]), "distinct"),
        (spec("list(range(3, 1))"), "must be a count"),
        (spec(f"list(range({10**30}))"), "must be a count"),
        (spec([0, 1], "CPU"), "must be a count"),
        (spec(2, "NPU"), "not supported"),
        (spec(2, other={"device": "GPU", "ranks": [1], "workers": ["b"]}), "GPU 1 is in both"),
        (spec(2, other={"device": "CPU", "ranks": 1, "workers": ["default"]}), "role 'default' is in both"),
        (spec(2, other={"device": "CPU", "ranks": 1}), "lacks 'workers'"),
        (spec(2, other={"device": "CPU", "rank": 1}), "unknown key 'rank'"),
        ({"nproc_per_node": 2}, "no group"),
        ("{unclosed", "neither JSON nor YAML"),
        ("words", "expected a mapping"),
    ],
)
def test_a_mistake_is_named(value, words):
    with pytest.raises(UsageError, match=words):
        parse_device_groups(value)


def test_an_unknown_role_is_told_the_known_ones():
    with pytest.raises(UsageError, match=r"'judge'.*'default'"):
        parse_device_groups(spec(2)).group_of("judge")
