"""Which node is blamed when packages differ."""

from itertools import permutations

import pytest

from swift.config.errors import UsageError
from swift.llm.parallel.replicas import installed
from swift.llm.train.node_check import NodeReport, NodeRequirements, judge_nodes

RELEASE = installed("torch").partition("+")[0]


def complaints(folder, versions):
    (folder / "mark").touch()
    reports = [NodeReport(f"node {name}", {"torch": version}, None, "mark") for name, version in versions]
    with pytest.raises(UsageError) as caught:
        judge_nodes(reports, NodeRequirements(None, folder, (), None))
    return str(caught.value).splitlines()


def test_only_the_node_that_differs_from_the_driver_is_named_in_any_order(tmp_path):
    for versions in permutations([("a", "0.1"), ("b", f"{RELEASE}+x"), ("c", f"{RELEASE}+x")]):
        (line,) = complaints(tmp_path, versions)
        assert line.startswith("Node a has torch 0.1, and the driver has")


def test_nodes_may_not_differ_in_their_builds(tmp_path):
    (line,) = complaints(tmp_path, [("a", f"{RELEASE}+x"), ("b", f"{RELEASE}+y")])
    assert line.startswith(f"Node b has torch {RELEASE}+y, and node a has {RELEASE}+x.")
