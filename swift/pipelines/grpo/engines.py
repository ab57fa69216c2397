"""The engines that sample for a training job, under the watch of `swift infer`."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from swift.config.devices import parse_device_groups
from swift.config.errors import UsageError
from swift.config.rlhf.arguments import RLHFArguments
from swift.llm.infer.engines import backends
from swift.llm.infer.engines.splits import EngineLayout, check_split
from swift.llm.infer.messages import Weights
from swift.llm.infer.prompts import Prompter, PromptSettings
from swift.llm.infer.supervision.faults import EngineError
from swift.llm.infer.supervision.pool import EnginePool, running
from swift.llm.infer.supervision.replica import Hosts, SupervisionSettings
from swift.llm.infer.trained import Adapter, vllm_rank_limit
from swift.llm.model.config import context_length
from swift.llm.model.loading.preprocessor import NO_LENGTH_LIMIT
from swift.llm.train.job import Job
from swift.pipelines.grpo.server import RolloutServers
from swift.pipelines.infer.engine_host import EngineHosts
from swift.pipelines.infer.engines import FaultLog, vllm_backend
from swift.pipelines.launch import ROLE, ROLLOUT_ROLE
from swift.ray import RayHelper, interrupted
from swift.system.files import read_json

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TICK = 0.2
_LOCAL_CAPACITY = 256
_SHARE_OF_A_SHARED_GPU = 0.45  # The trainer's weights and optimizer stay on it, unless they are offloaded.
_SHARD_BYTES = 2**31


class SamplingInterruptedError(Exception):
    """The job has been asked to stop."""


class RolloutEngines:
    """Their event loop runs only inside `run`, so no engine is polled or restarted while the trainer has its GPUs."""

    def __init__(self, args: RLHFArguments, job: Job, folder: Path) -> None:
        self._args, self._job, self.faults = args, job, FaultLog(folder, ROLLOUT_ROLE)
        self.prompter = _prompter(args, job)
        groups = parse_device_groups(args.device_groups) if args.device_groups else None
        is_apart = args.server_urls or (groups and ROLLOUT_ROLE not in groups.group_of(ROLE).workers)
        self.shares_gpus = job.placement.on_gpu and not is_apart
        self._sleeps = not is_apart and (self.shares_gpus if args.sleep_level is None else args.sleep_level > 0)
        if is_apart and args.sleep_level is not None and not args.server_urls:
            logger.warning("--sleep_level has no effect on engines that have devices of their own.")
        self._servers = self._hosts = None
        if args.server_urls:
            self._servers = RolloutServers(args.server_urls, os.environ.get("API_KEY", ""), args.vllm_server_timeout)
            parts: tuple[backends.Backend, Hosts, int] = self._servers, self._servers, len(args.server_urls)
            self.description = f"swift rollout at {', '.join(args.server_urls)}"
        else:
            on_gpu, layout = RayHelper.device(ROLLOUT_ROLE) == "GPU", self._layout()
            backend = self._backend(layout, on_gpu)
            self._hosts = EngineHosts(backend, layout, True, on_gpu, folder / "logs", None, ROLLOUT_ROLE)
            parts = backend, self._hosts, layout.replicas
            where = "on devices of their own" if is_apart else "on the trainer's devices"
            self.description = f"{layout.replicas} x {'vLLM' if args.use_vllm else 'transformers'}, {where}"
        self._loop, self._thread, self._is_closing = asyncio.new_event_loop(), ThreadPoolExecutor(1, "rollouts"), False
        self._pool: asyncio.Future[EnginePool] = self._loop.create_future()
        self._owner = self._loop.create_task(self._own(*parts))
        # The engines load while the trainer does, unless it must first see the memory that they leave.
        self.run(self.rest() if self.shares_gpus else asyncio.sleep(0.01))

    @property
    def on_vllm(self) -> bool:
        return bool(self._servers.about["on_vllm"]) if self._servers else self._args.use_vllm

    async def pool(self) -> EnginePool:
        pool = await asyncio.shield(self._pool)
        if self._servers:
            pool.replica_capacity = self._servers.about["capacity"]
        return pool

    async def rest(self) -> None:
        """Waits for engines that are being restarted, since they would take memory while the trainer works."""
        replicas = (await self.pool()).replicas
        while self._sleeps and not all(replica.is_asleep and replica.ready for replica in replicas):
            await asyncio.gather(*(replica.sleep() for replica in replicas))
            await asyncio.sleep(0 if all(replica.ready for replica in replicas) else _TICK)

    def run(
        self, work: Coroutine[Any, Any, T], on_tick: Callable[[], None] = lambda: None, to_the_end: bool = False
    ) -> T:
        """It has a thread of its own, so that a signal never lands inside a task."""
        try:
            return self._thread.submit(
                self._loop.run_until_complete, self._watching(work, on_tick, to_the_end)
            ).result()
        except EngineError as error:
            self.faults.record(error.fault, "failure.json")
            raise

    def as_weights(self, folder: Path) -> Weights:
        """Takes what the trainer has written. An adapter that vLLM cannot load is merged into the model first."""
        if self._job.tuning.tuner_type == "full" or not self.on_vllm:
            return Weights(folder, self._job.tuning.tuner_type != "full")
        adapter, limit = Adapter(None, folder), self._servers.about["adapter_rank"] if self._servers else self._rank()
        if (
            self._args.vllm_enable_lora is not False
            and not adapter.why_vllm_cannot_take_it()
            and (adapter.rank_limit or 0) <= (limit or 0)
        ):
            return Weights(folder, True)
        import torch

        from swift.llm.model.adapters.merge import Merger  # This is slow to import.

        (merged := folder.with_name(f"{folder.name}-merged")).mkdir()
        Merger(self._job.source, folder, getattr(torch, str(self._job.loading.torch_dtype))).write(merged, _SHARD_BYTES)
        (merged / "model.safetensors.index.json").unlink(missing_ok=True)
        shutil.rmtree(folder)
        return Weights(merged, False)

    def close(self) -> None:
        self._is_closing = True
        self._thread.submit(self._shut_down).result()
        self._thread.shutdown()
        if self._hosts:
            self._hosts.close()

    async def _own(self, backend: backends.Backend, hosts: Hosts, count: int) -> None:
        settings = self._args.settings(SupervisionSettings, serves_clients=False)
        warmups = [] if self._servers else [self.prompter.warmup()]
        async with running(backend, hosts, count, settings, warmups, self.faults.restarting) as pool:
            self._pool.set_result(pool)
            await asyncio.Future()

    async def _watching(self, work: Coroutine[Any, Any, T], on_tick: Callable[[], None], to_the_end: bool) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task, self._owner], timeout=_TICK, return_when=asyncio.FIRST_COMPLETED)
                if self._owner.done():
                    self._owner.result()
                if not task.done() and (self._is_closing or (interrupted() and not to_the_end)):
                    raise SamplingInterruptedError
                on_tick()
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _shut_down(self) -> None:
        self._owner.cancel()
        self._loop.run_until_complete(asyncio.gather(self._owner, return_exceptions=True))
        self._loop.close()

    def _layout(self) -> EngineLayout:
        args, devices = self._args, RayHelper.world_size(ROLLOUT_ROLE)
        layout = (
            EngineLayout(args.vllm_tensor_parallel_size, args.vllm_pipeline_parallel_size)
            if args.use_vllm
            else EngineLayout()
        )
        replicas, left = divmod(devices, layout.devices_per_replica)
        if left or (args.use_vllm and args.vllm_data_parallel_size not in (None, replicas)):
            wanted = replace(layout, replicas=args.vllm_data_parallel_size or max(1, replicas))
            raise UsageError(f"The rollouts have {devices} devices, and {wanted} takes {wanted.devices}.")
        if args.use_vllm:
            check_split(read_json(self._job.source.folder / "config.json"), layout, bool(self._job.data.dummies))
        return replace(layout, replicas=replicas)

    def _rank(self) -> int | None:
        tuning, start = self._job.tuning, self._job.start.weights
        if tuning.tuner_type == "full" or self._args.vllm_enable_lora is False:
            return None
        return Adapter(None, start).rank_limit if start else vllm_rank_limit(tuning.lora_rank)

    def _backend(self, layout: EngineLayout, on_gpu: bool) -> backends.Backend:
        job, args = self._job, self._args
        model = backends.EngineModel(job.loading, job.source, (), job.media_limits, on_gpu, is_trained=True)
        if not args.use_vllm:
            return backends.Transformers(model, _LOCAL_CAPACITY)
        backend = vllm_backend(args, model, layout, backends.find_vllm(args.vllm_executable), self.prompter)
        if self.shares_gpus and not args.vllm_gpu_memory_utilization:
            backend = replace(backend, vllm_gpu_memory_utilization=_SHARE_OF_A_SHARED_GPU)
        return replace(backend, takes_weights=True, adapter_rank=self._rank(), sleeps=self._sleeps)


def _prompter(args: RLHFArguments, job: Job) -> Prompter:
    """An engine's context need hold only the longest prompt and its completion."""
    given = args.use_vllm and args.vllm_max_model_len
    limit = given or args.max_model_len or context_length(job.source.config())
    needed = job.longest_possible_row + args.max_completion_length
    if not limit and job.longest_possible_row == NO_LENGTH_LIMIT:
        raise UsageError("GRPO with --streaming needs --max_length, since the model states no limit.")
    settings = args.settings(
        PromptSettings,
        separates_reasoning=False,
        context_length=given or min(limit or needed, needed),
        max_length=None,
        max_new_tokens=args.max_completion_length,
        admits_images="image" in job.data.dummies,
        on_vllm=args.use_vllm and not args.server_urls,
        serves_clients=False,
    )
    return Prompter(settings, job.source, None, {})
