"""A role must supply the step that it is asked for."""

from types import SimpleNamespace

import pytest

from swift.config.errors import SwiftError
from swift.pipelines.train.roles import Roles


def test_a_role_that_supplies_an_earlier_step_stops_the_job():
    record = SimpleNamespace(job=SimpleNamespace(schedule=SimpleNamespace(steps=9)))
    roles = Roles([SimpleNamespace(name="rollout", supply=lambda step, trainer: 2)], None, record, None)
    assert roles.supply(2, trainer=None) == 2
    with pytest.raises(SwiftError, match="'rollout' was asked for step 3, but supplied only 2"):
        roles.supply(3, trainer=None)
