import inspect
import subprocess
import sys
from dataclasses import dataclass

import pytest

import swift.ray
from swift.config.errors import UsageError
from swift.ray import PlacementError, RayHelper
from swift.ray.driver import discovery


@RayHelper.worker(group="default")
class Scaler:
    def __init__(self, factor: int):
        self.factor = factor
        self.start = self.scale([1])

    @RayHelper.function("default", dispatch="slice", collect="first")
    def scale(self, items):
        """Multiply."""
        return [item * self.factor for item in items]


def test_without_initialize_everything_is_a_plain_call():
    scaler = Scaler(3)
    assert (scaler.start, scaler.scale([1, 2])) == ([3], [3, 6])
    assert not swift.ray.in_rank()


def test_the_decorators_keep_names_and_signatures():
    assert (Scaler.__name__, Scaler.scale.__name__, Scaler.scale.__doc__) == ("Scaler", "scale", "Multiply.")
    assert list(inspect.signature(Scaler).parameters) == ["factor"]


def test_a_subclass_may_be_a_dataclass():
    @dataclass(frozen=True)
    class Frozen(Scaler):
        factor: int

    assert Frozen(2).scale([4]) == [8]


def test_messages_reach_the_sink_without_initialize():
    received = []
    RayHelper.attach(on_message=lambda *message: received.append(message))
    swift.ray.send("loss")
    swift.ray.progress()
    swift.ray.note("step 1")
    RayHelper.teardown()
    assert received == [(0, "loss")]


def test_local_use_imports_neither_ray_nor_torch():
    code = "import sys, swift.ray\nswift.ray.RayHelper.worker('a')(type('A', (), {}))()\n"
    code += "assert not {'ray', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("option", ["dispatch", "execute", "collect"])
def test_a_misspelt_mode_fails_at_the_decorator(option):
    with pytest.raises(ValueError, match=option):
        RayHelper.function("default", **{option: "every"})


def test_what_one_machine_cannot_hold_is_refused_before_ray_starts(monkeypatch):
    monkeypatch.setattr(discovery, "local_gpus", list)
    with pytest.raises(PlacementError, match="2 GPUs needed, 0 available") as caught:
        RayHelper.initialize({"a": {"device": "GPU", "ranks": 2, "workers": ["default"]}}, private=True)
    assert caught.value.exit_code == 2
    with pytest.raises(PlacementError, match="memory needed"):
        RayHelper.initialize(nproc_per_node=500_000, private=True)


def test_an_address_without_a_port_is_a_usage_error():
    with pytest.raises(UsageError, match="expected HOST:PORT"):
        RayHelper.initialize(address="localhost")
