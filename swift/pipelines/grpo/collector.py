"""Gives the engines the trainer's weights, and collects a rollout from them."""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.checkpoint.rollouts import Rollouts
from swift.llm.data.store.row_store import RowStore
from swift.llm.infer.messages import Weights
from swift.llm.infer.supervision.faults import EngineError, Fault
from swift.llm.tasks.advantages import Advantages, is_flat
from swift.llm.train.job import Job
from swift.pipelines.grpo.engines import RolloutEngines, SamplingInterruptedError
from swift.pipelines.grpo.rewards import RewardRole
from swift.pipelines.grpo.sampling import Group, Sampler, as_rollouts, completion_text
from swift.pipelines.launch import REWARD_ROLE, ROLLOUT_ROLE
from swift.pipelines.train.worker import TrainWorker
from swift.ray import RayHelper
from swift.ray.lockstep.report.status_file import Activities

logger = logging.getLogger(__name__)

_ROWS_FOR_COLUMNS = 1000
_STAGES = ("sampling", "rewards", "training", "weight_update")


@dataclass
class RolloutWork:
    """One rollout on its way. `trained` steps have gone before it."""

    trainer: TrainWorker
    trained: int
    first_step: int | None  # It is None in validation.
    prompts: RowStore = field(compare=False)
    rows: list[int] = field(compare=False)
    group_size: int
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_STAGES, 0.0), compare=False)
    sampler: Sampler | None = field(default=None, compare=False)
    wrong_engines: set[int] = field(default_factory=set, compare=False)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[stage] += time.monotonic() - began


def scratch_folder(job: Job, stem: str) -> Path:
    """No name is used twice, since engines and network file systems keep caches by name."""
    return job.data.train.path.with_name(f"{stem}-{secrets.token_hex(4)}")


class Collector:
    def __init__(self, args: RLHFArguments, job: Job, folder: Path, rewards: RewardRole) -> None:
        self._args, self._job, self._rewards, self._activities = args, job, rewards, Activities(folder)
        stores = filter(None, [job.data.train, job.data.validation])
        rows = (store[row] for store in stores for row in range(min(len(store), _ROWS_FOR_COLUMNS)))
        self._column_names = frozenset(name for row in rows for name in json.loads(row.columns))
        self._weights: Weights | None = None
        self._weights_of: tuple[TrainWorker, int] | None = None
        self._engines = RolloutEngines(args, job, folder)
        self.description, self.text_of = self._engines.description, partial(completion_text, self._engines.prompter)
        for name in () if self._engines.shares_gpus else args.changed("offload_model", "offload_optimizer"):
            logger.warning("--%s has no effect where no engine shares a GPU with the trainer.", name)

    def collect(self, work: RolloutWork, keep: Callable[[Rollouts], None]) -> Rollouts:
        """`keep` gets the rollout before the trainer is called again, which may have died meanwhile."""
        engines = self._engines
        self._activities.post({ROLLOUT_ROLE: "waiting for its engines"})
        engines.run(engines.pool())
        with work.timing("weight_update"):
            sampler = work.sampler = self._sampler(work, self._publish(work))
        with self._trainer_out_of_the_way(work):
            groups = self._draw(work, sampler, work.rows, 0)
            if self._args.dynamic_sample and work.first_step:
                self._replace_flat_groups(work, sampler, groups)
            keep(rollouts := as_rollouts(groups))
            with work.timing("weight_update"):
                engines.run(engines.rest())
        self._activities.post(dict.fromkeys((ROLLOUT_ROLE, REWARD_ROLE), "waiting for the trainer"))
        return rollouts

    def reject(self, work: RolloutWork, faults: Mapping[int, str]) -> None:
        """Engines with wrong weights are restarted and given them anew. One that is wrong again stops the job."""
        replicas = self._engines.run(self._engines.pool()).replicas
        for engine, what in faults.items():
            if engine in work.wrong_engines or not self._args.max_restarts:
                fault = Fault("wrong_weights", f"Engine {engine} {what}.")
                self._engines.faults.record(fault, "failure.json")
                raise EngineError(fault, "Nothing was trained on them. Check its --model and its precision.")
            work.wrong_engines.add(engine)
            replicas[engine].condemn("wrong_weights", what)
        assert work.sampler is not None
        work.sampler.answers = {seed: one for seed, one in work.sampler.answers.items() if one.engine not in faults}
        self._weights_of = None

    def close(self) -> None:
        self._weights_of = None
        self._engines.close()

    def _publish(self, work: RolloutWork) -> Weights:
        if self._weights is None or self._weights_of != (work.trainer, work.trained):
            if self._weights:
                shutil.rmtree(self._weights.folder, ignore_errors=True)
            (folder := scratch_folder(self._job, f"weights-{work.trained}")).mkdir()
            work.trainer.export_weights(folder, self._engines.on_vllm)
            self._weights, self._weights_of = self._engines.as_weights(folder), (work.trainer, work.trained)
        return self._weights

    def _sampler(self, work: RolloutWork, weights: Weights) -> Sampler:
        steps, per_epoch = self._job.schedule.steps, self._job.schedule.steps_per_epoch
        return Sampler(
            self._engines.prompter,
            self._rewards,
            work.prompts,
            self._column_names,
            work.group_size,
            weights,
            (self._args.seed, work.first_step or 0),
            SimpleNamespace(global_step=work.trained, max_steps=steps, epoch=work.trained / per_epoch),
            work.sampler.answers if work.sampler else {},
        )

    @contextmanager
    def _trainer_out_of_the_way(self, work: RolloutWork) -> Iterator[None]:
        if shares := self._engines.shares_gpus:
            with work.timing("weight_update"):
                work.trainer.leave_the_gpu(self._args.offload_model, self._args.offload_optimizer)
        # A checkpoint is committed only during one of the trainer's steps. Its next step raises any failure.
        RayHelper.submit(work.trainer.finish_saving)
        try:
            yield
        except SamplingInterruptedError:
            if shares:  # The trainer is about to save.
                self._engines.run(self._engines.rest(), to_the_end=True)
                work.trainer.return_to_the_gpu()
            raise
        if shares:
            with work.timing("weight_update"):
                work.trainer.return_to_the_gpu()

    def _draw(self, work: RolloutWork, sampler: Sampler, rows: list[int], number: int) -> list[Group]:
        pool, began = self._engines.run(self._engines.pool()), time.monotonic()
        for replica in pool.replicas:
            replica.update_seconds = 0.0
        groups = self._engines.run(sampler.groups(pool, rows, number), partial(self._post_progress, work, sampler))
        updated = began + max(replica.update_seconds for replica in pool.replicas)
        sampled = max(sampler.last_answer_at, updated)
        work.seconds["weight_update"] += updated - began
        work.seconds["sampling"] += sampled - updated
        work.seconds["rewards"] += time.monotonic() - sampled
        return groups

    def _replace_flat_groups(self, work: RolloutWork, sampler: Sampler, groups: list[Group]) -> None:
        total = self._args.settings(Advantages).total
        for number in range(1, self._args.max_resample_times + 1):
            if not (flat := [slot for slot, group in enumerate(groups) if is_flat(total(group.rewards))]):
                return
            random = np.random.default_rng([self._args.data_seed, *sampler.seed, number])
            more = self._draw(work, sampler, random.choice(len(work.prompts), len(groups), False).tolist(), number)
            for slot, group in zip(flat, (one for one in more if not is_flat(total(one.rewards))), strict=False):
                groups[slot] = group

    def _post_progress(self, work: RolloutWork, sampler: Sampler) -> None:
        what = f"step {work.first_step}" if work.first_step else f"the validation after step {work.trained}"
        done = f"{len(sampler.answers):,} of {sampler.asked:,} completions, {sampler.tokens:,} tokens"
        by_role = {ROLLOUT_ROLE: f"sampling for {what}: {done}", REWARD_ROLE: f"{self._rewards.waiting:,} calls open"}
        self._activities.post(by_role, may_skip=True)
