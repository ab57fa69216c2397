import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift.config.devices import parse_device_groups
from swift.ray import PlacementError, environment, topology
from swift.ray.dispatch import Policy
from swift.ray.topology import ActorLocation, Block


@given(st.lists(st.integers()), st.integers(1, 9))
def test_slices_are_contiguous_and_even(items, size):
    per_rank = Policy("default", dispatch="slice").split(size, ((items, "whole"), {"pairs": tuple(items)}))
    parts = [args[0] for args, _ in per_rank]
    assert len(parts) == size
    assert [item for part in parts for item in part] == items
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert all(args[1] == "whole" and kwargs["pairs"] == tuple(args[0]) for args, kwargs in per_rank)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 15)), min_size=1, unique=True))
def test_ranks_are_contiguous_by_node_and_local_rank_indexes_the_gpus(places):
    locations = [ActorLocation(node, "", "", 0, str(gpu), 8) for node, gpu in places]
    ordered = [locations[index] for index in topology.rank_order(locations)]
    assert [(location.node, int(location.gpu)) for location in ordered] == sorted(places)
    for rank, (location, position) in enumerate(zip(ordered, topology.positions(ordered), strict=True)):
        variables = environment.for_rank(position, location, {}, private=False)
        assert int(variables["RANK"]) == rank
        assert variables["CUDA_VISIBLE_DEVICES"].split(",")[int(variables["LOCAL_RANK"])] == location.gpu
        assert int(variables["LOCAL_WORLD_SIZE"]) == sum(node == location.node for node, _ in places)


@pytest.mark.parametrize(
    ("count", "gpus", "use_cpu", "expected"),
    [(None, 4, False, ("GPU", 4)), (2, 4, False, ("GPU", 2)), (None, 0, False, ("CPU", 2)), (5, 4, True, ("CPU", 5))],
)
def test_the_default_group(count, gpus, use_cpu, expected):
    group = topology.default_groups(count, gpus, use_cpu).group_of("default")
    assert (group.device, group.size) == expected


@given(st.integers(1, 200), st.lists(st.integers(1, 8), min_size=1, max_size=3))
def test_cpu_ranks_may_outnumber_cores(count, nodes):
    groups = topology.default_groups(count, 0, False)
    assert topology.fits(topology.blocks(groups, groups.groups[0], sum(nodes)), nodes)


def test_a_block_larger_than_any_node_does_not_fit():
    wanted = [Block("GPU", 8, one_node=True)]
    assert not topology.fits(wanted, [4, 4, 4])
    assert "8 must be on one node, and the largest has 4" in topology.shortage(wanted, [4, 4, 4], 12)


def test_a_private_cluster_takes_only_the_named_gpus():
    groups = parse_device_groups({"a": {"device": "GPU", "ranks": [1, 3], "workers": ["default"]}})
    assert topology.fit_machine(groups, ["4", "5", "6", "7"], 2**36) == ["5", "7"]
    with pytest.raises(PlacementError, match="4 GPUs needed, 2 available"):
        topology.fit_machine(groups, ["0", "1"], 2**36)


def test_only_listed_variables_are_forwarded(monkeypatch):
    for name in ("NCCL_DEBUG", "MAX_PIXELS", "MINE_TOO", "UNRELATED", "TORCHELASTIC_USE_AGENT_STORE"):
        monkeypatch.setenv(name, "1")
    forwarded = environment.capture(["MINE_*"]).variables.keys()
    assert forwarded >= {"NCCL_DEBUG", "MAX_PIXELS", "MINE_TOO"}
    assert not forwarded & {"UNRELATED", "TORCHELASTIC_USE_AGENT_STORE"}
