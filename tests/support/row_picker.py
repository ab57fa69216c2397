"""A role that chooses each step's rows while training runs, and a task that trains on its choice."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from swift.llm.tasks.sft import Sft
from swift.pipelines.train.roles import Role
from swift.ray import RayHelper


def choice_file(store, step):
    return store.path.parent / f"choice-{step}.json"


@RayHelper.worker(group="picker")
class Picker:
    @RayHelper.function(group="picker", collect="first")
    def pick(self, path: Path, rows: list[int], dies: bool):
        if dies:
            os._exit(9)
        path.write_text(json.dumps(rows))


class PickerRole(Role):
    """It picks the rows that the job's own order would, and its process dies once, before step 3."""

    name = "picker"

    def __init__(self):
        self.starts = 0

    def start(self, record, terminal):
        self.job, self.worker, self.starts = record.job, Picker(), self.starts + 1

    def supply(self, step, trainer):
        rows = self.job.order.rows_of(step).tolist()
        self.worker.pick(choice_file(self.job.data.train, step), rows, dies=step == 3 and self.starts == 1)
        return step

    def stop(self):
        self.worker = None


@dataclass(frozen=True)
class PickedOrder:
    store: object

    def rows_of(self, step):
        return np.array(json.loads(choice_file(self.store, step).read_text()))


@dataclass(frozen=True)
class OnPickedRows(Sft):
    def step_source(self, loader):
        return replace(loader, order=PickedOrder(loader.store))
