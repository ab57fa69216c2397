"""Starts the engines of a plan, for both `swift infer` and `swift deploy`."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from swift.config.errors import UsageError
from swift.config.infer import VllmFlags
from swift.config.nodes import given_ranks
from swift.config.pooling.spec import PoolingSpec
from swift.config.rlhf.rollout import RolloutArguments
from swift.llm.checkpoint.run_folder import run_folder
from swift.llm.infer.engines import backends
from swift.llm.infer.engines.pooling import PoolingTransformers, PoolingVllm, pooling_options
from swift.llm.infer.engines.splits import EngineLayout, tower_does_not_divide
from swift.llm.infer.pooling.prompts import PooledPrompter, PooledSettings
from swift.llm.infer.prompts import Prompter, PromptSettings
from swift.llm.infer.supervision.faults import EngineError, Fault
from swift.llm.infer.supervision.pool import EnginePool, running
from swift.llm.infer.supervision.replica import SupervisionSettings
from swift.llm.infer.trained import Adapter, vllm_rank_limit
from swift.llm.model.config import default_dtype, is_classifier, kv_cache_bytes_per_token
from swift.llm.model.loading.source import ModelSource
from swift.llm.model.settings import LoadSettings
from swift.pipelines.infer.engine_host import EngineHosts
from swift.pipelines.infer.engine_plan import EnginePlan, F, as_trained, readout_of, with_rank_count
from swift.pipelines.launch import cluster, report_idle
from swift.pipelines.launch_role import LaunchRole, taking_part
from swift.pipelines.recorded_flags import BASE_MODEL_FLAGS, recorded_args, source_for, with_recorded
from swift.pipelines.run import DEFAULT_PARENT
from swift.pipelines.terminal import Terminal
from swift.ray import RayHelper, deferring_signals
from swift.ray.driver import discovery
from swift.system.files import read_json, reporting_full_disk, write_json

logger = logging.getLogger(__name__)

T = TypeVar("T")
AnyPrompter = Prompter | PooledPrompter
Prompters = Mapping[str | None, AnyPrompter]  # The key is an adapter's name, or None for the model itself.

_NEED_RAY = ("ray_exp_name", "forward_env", "placement_timeout", "master_addr", "master_port")


@dataclass
class FaultLog:
    folder: Path
    role: str | None = None
    faults: int = 0

    def record(self, fault: Fault, name: str) -> None:
        self.faults += 1
        with suppress(OSError):
            write_json(self.folder / name, asdict(fault) | ({"role": self.role} if self.role else {}))

    def restarting(self, fault: Fault) -> None:
        earlier = len(list(self.folder.glob("incidents/failure-*.json")))  # Other roles record theirs there too.
        self.record(fault, f"incidents/failure-{earlier + 1}.json")
        logger.warning("%s\nStarting it again (fault %d).", fault, self.faults)


def joining(plan: EnginePlan[Any]) -> AbstractContextManager[LaunchRole]:
    """With NNODES, only node 0 drives."""
    return taking_part(plan.flags, Path(plan.flags.output_dir or DEFAULT_PARENT).expanduser().resolve())


def with_engines(
    plan: EnginePlan[Any], part: LaunchRole, terminal: Terminal, work: Callable[[EnginePool, Prompters], Awaitable[T]]
) -> T:
    """Runs `work` once every engine has answered. No engine outlives this call."""
    with ExitStack() as stack:
        logs = stack.enter_context(_logs(plan.flags.output_dir))
        on_gpu = bool(discovery.local_gpus()) and not plan.flags.use_cpu
        if plan.on_ray:  # Ray starts in the background while the tokenizer is read.
            ranks = stack.enter_context(cluster(with_rank_count(plan, part), part))
            RayHelper.attach(logs.folder)
            on_gpu, size = ranks.on_gpu, plan.layout.devices_per_replica
            if ranks.count % size:
                raise UsageError(f"The nodes have {ranks.count} devices in all, and each replica takes {size}.")
            plan = replace(plan, layout=replace(plan.layout, replicas=ranks.count // size))
        else:
            report_idle(plan.flags, _NEED_RAY, "with one replica on this machine")
        plan.show(terminal)
        counted = plan.layout.devices if given_ranks(plan.flags) else None
        with terminal.divert(logs.folder / "logs" / "driver.log"):
            prompters = _prompters(plan)
            backend = _backend(plan, next(iter(prompters.values())), on_gpu)
            warmups = [prompter.warmup() for prompter in prompters.values()]
        hosts = EngineHosts(backend, plan.layout, plan.on_ray, on_gpu, logs.folder / "logs", counted)
        stack.callback(hosts.close)
        terminal.line("starting", f"logs are in {logs.folder / 'logs'}")

        settings = plan.flags.settings(SupervisionSettings)

        async def main() -> T:
            async with running(backend, hosts, plan.layout.replicas, settings, warmups, logs.restarting) as pool:
                return await work(pool, prompters)

        return _until_a_signal(main)


def _prompters(plan: EnginePlan[Any]) -> Prompters:
    """Each adapter is prompted as it was trained."""
    base = {name: getattr(plan.flags, name) for name in BASE_MODEL_FLAGS}
    adapters: dict[str | None, Adapter | None] = {None: None, **{adapter.name: adapter for adapter in plan.adapters}}
    prompters: dict[str | None, AnyPrompter] = {}
    for name, adapter in adapters.items():
        flags = with_recorded(replace(plan.given, **base), adapter)
        if adapter and flags.new_special_tokens != plan.flags.new_special_tokens:
            raise UsageError(f"The adapter in {adapter.folder} has other added tokens than the first. Serve it alone.")
        source, recorded = source_for(flags, adapter), recorded_args(flags, adapter)
        if plan.pooling is None:
            prompters[name] = Prompter(flags.settings(PromptSettings), replace(source, pooling=None), adapter, recorded)
        elif adapter or not plan.adapters or _answers_too(source, plan.pooling):
            prompters[name] = PooledPrompter(
                as_trained(flags, adapter, source).settings(PooledSettings), source, adapter
            )
    limits = [one.preprocessor.vision.settings for one in prompters.values() if one.preprocessor.vision]
    if any(own != limits[0] for own in limits):
        logger.warning(
            "The model and its adapters differ in their image limits, and an engine has one set. "
            "For the answers of its training, serve an adapter alone and unnamed."
        )
    return prompters


def _answers_too(base: ModelSource, adapters: PoolingSpec) -> bool:
    """The base of a classifier's adapters may have no head."""
    own = base.pooling
    has_head = is_classifier(read_json(base.folder / "config.json").get("architectures"))
    return own is not None and readout_of(own) == readout_of(adapters) and has_head >= own.has_classifier


def _backend(plan: EnginePlan[F], prompter: AnyPrompter, on_gpu: bool) -> backends.Backend:
    preprocessor = prompter.preprocessor
    flags = replace(plan.flags, torch_dtype=plan.flags.torch_dtype or default_dtype(preprocessor.config, on_gpu))
    source = source_for(flags, next(iter(plan.adapters), None))
    weights = backends.EngineModel(flags.settings(LoadSettings), source, plan.adapters, preprocessor.limits, on_gpu)
    if not flags.on_vllm:
        return (PoolingTransformers if source.pooling else backends.Transformers)(
            replace(weights, is_trained=isinstance(flags, RolloutArguments)), flags.max_batch_size
        )
    if plan.adapters:
        from swift.llm.model.adapters.tuning import check_adapter  # This is slow to import.

        for adapter in plan.adapters:  # vLLM would silently ignore the modules that it does not find.
            check_adapter(source, adapter.folder, for_vllm=True)
    backend = vllm_backend(flags, weights, plan.layout, plan.vllm, prompter)
    if isinstance(flags, RolloutArguments):
        rank = vllm_rank_limit(flags.vllm_max_lora_rank) if flags.vllm_enable_lora else None
        return replace(backend, takes_weights=True, adapter_rank=rank)
    return backend


def vllm_backend(
    flags: VllmFlags, weights: backends.EngineModel, layout: EngineLayout, executable: str, prompter: AnyPrompter
) -> backends.Vllm:
    preprocessor, source = prompter.preprocessor, weights.source
    image_settings = preprocessor.vision.settings if preprocessor.vision else None
    options = backends.vllm_options(source, bool(source.overrides.rope), image_settings)
    if tower_does_not_divide(read_json(source.folder / "config.json"), layout.tensor):
        options["mm_encoder_tp_mode"] = "data"
    if source.pooling:
        own = pooling_options(source.pooling, preprocessor.config, preprocessor.tokenizer)
        options |= own | {"hf_overrides": own["hf_overrides"] | options.get("hf_overrides", {})}
    return flags.settings(
        PoolingVllm if source.pooling else backends.Vllm,
        weights=weights,
        layout=layout,
        executable=executable,
        capacity=flags.vllm_max_num_seqs,
        context=prompter.context,
        options=options,
        kv_bytes_per_token=kv_cache_bytes_per_token(preprocessor.config, 4),
    )


@contextmanager
def _logs(given: str | None) -> Iterator[FaultLog]:
    path = Path(given or tempfile.mkdtemp(prefix="swift-logs-")).expanduser().resolve()
    with run_folder(path, add_version=False) as folder:
        logs = FaultLog(folder)
        try:
            with reporting_full_disk("the results or the logs"):
                yield logs
        except EngineError as error:
            logs.record(error.fault, "failure.json")
            raise
        finally:
            if not given and not logs.faults:
                shutil.rmtree(folder, ignore_errors=True)


def _until_a_signal(main: Callable[[], Awaitable[T]]) -> T:
    """Runs `main`. A signal cancels it, and is raised once it has unwound."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = asyncio.ensure_future(main(), loop=loop)

        def cancel(number: int) -> None:
            loop.call_soon_threadsafe(task.cancel)

        with deferring_signals(cancel):
            loop.run_until_complete(asyncio.wait([task]))
        return task.result()
