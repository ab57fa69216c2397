"""Plans which model answers and on how many devices. It reads only small files, so mistakes are found in a second."""

import logging
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from swift.config.errors import UsageError
from swift.config.infer import ServingFlags
from swift.config.nodes import NodePlan, given_ranks, under_torchrun
from swift.config.pooling.spec import PoolingSpec
from swift.config.rlhf.rollout import RolloutArguments
from swift.llm.infer.engines.backends import find_vllm
from swift.llm.infer.engines.pooling import why_vllm_cannot_pool
from swift.llm.infer.engines.splits import EngineLayout, check_split
from swift.llm.infer.trained import Adapter
from swift.llm.model.loading.source import ModelSource
from swift.pipelines.export.merge import merged_copy
from swift.pipelines.launch import ROLE, planned_ranks
from swift.pipelines.launch_role import LaunchRole
from swift.pipelines.recorded_flags import find_adapters, kind_of, recorded_args, source_for, with_recorded
from swift.pipelines.terminal import Terminal
from swift.ray.driver import discovery
from swift.system.files import read_json

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=ServingFlags)


@dataclass(frozen=True)
class EnginePlan(Generic[F]):
    given: F
    flags: F  # These are the given flags, completed with what training recorded.
    adapters: tuple[Adapter, ...]
    layout: EngineLayout
    on_ray: bool
    name: str
    vllm: str = ""  # This is the path of vLLM's executable.
    pooling: PoolingSpec | None = None  # Only a model that does not generate has one.

    @property
    def checkpoint(self) -> Path | None:
        folder = self.adapters[0].folder if self.adapters else Path(self.flags.model).expanduser()
        return folder if self.adapters or (folder / "args.json").is_file() else None

    def show(self, terminal: Terminal) -> None:
        terminal.line("model", self.flags.model)
        if names := [f"{one.name}={one.folder}" if one.name else str(one.folder) for one in self.adapters]:
            terminal.line("adapters", ", ".join(names))
        replicas = f"{self.layout.replicas} replica{'s' * (self.layout.replicas > 1)}"
        terminal.line("engines", f"{self.flags.infer_backend}: {self.layout if self.flags.on_vllm else replicas}")


def make_plan(given: F, terminal: Terminal) -> EnginePlan[F]:
    if under_torchrun(os.environ):
        raise UsageError("This command starts its own processes. Run it without torchrun, with NPROC_PER_NODE.")
    given, adapters = find_adapters(given)
    flags = with_recorded(given, next(iter(adapters), None))
    for text in replace(given, quant_method=flags.quant_method, quant_bits=flags.quant_bits).idle_flags():
        terminal.notice(text)
    _ = flags.media_limits  # Reading them refuses bad values early.
    layout, on_ray = _layout(flags)
    source = source_for(flags, next(iter(adapters), None), with_weights=False)
    config, spec = read_json(source.folder / "config.json"), source.pooling
    for text in given.idle_output_flags(spec.task_type if spec else "causal_lm"):
        terminal.notice(text)
    _check_task_type(flags, adapters, spec, config)
    flags = as_trained(flags, next(iter(adapters), None), source)
    if flags.on_vllm:
        for warning in check_split(config, layout, flags.admits_images):
            terminal.notice(warning)
    _check_adapters(flags, adapters)
    if flags.on_vllm:
        _check_for_vllm(flags)
    vllm = find_vllm(flags.vllm_executable) if flags.on_vllm and not flags.dry_run else ""
    name = os.path.basename(os.path.abspath(flags.model)).removeprefix("hf::").removeprefix("ms::")
    return EnginePlan(given, flags, tuple(adapters), layout, on_ray, name, vllm, spec)


def after_merging(plan: EnginePlan[F], terminal: Terminal) -> EnginePlan[F]:
    if not plan.flags.merge_lora or not plan.adapters:
        return plan
    # The engine will compute in float32 there, and weights rounded to 16 bits would change its answers.
    on_cpus = plan.flags.use_cpu or not (plan.flags.use_ray or discovery.local_gpus())
    dtype = plan.flags.torch_dtype or ("float32" if on_cpus else None)
    folder = merged_copy(replace(plan.given, torch_dtype=dtype), plan.adapters[0], terminal)
    given = replace(plan.given, model=str(folder), adapters=(), rope_scaling=None, model_revision=None)
    return replace(plan, given=given, flags=with_recorded(given, None), adapters=())


def as_trained(flags: F, adapter: Adapter | None, source: ModelSource) -> F:
    """A model that does not generate treats long texts as its training did. A published encoder cuts them."""
    if (spec := source.pooling) is None:
        return flags
    trained = recorded_args(flags, adapter).get("truncation_strategy")
    usual = "right" if spec.is_encoder or (spec.max_length and not trained) else "delete"
    values = {
        "max_length": spec.max_length,
        "truncation_strategy": trained if trained in ("delete", "left", "right") else usual,
        "stream": None,
    }
    values = {name: value for name, value in values.items() if name not in flags.given - {"stream"}}
    is_raw = source.scores if flags.reranker_use_activation is None else not flags.reranker_use_activation
    values["reranker_use_activation"] = not is_raw if spec.ranks else None
    return flags.filled_in(**{name: value for name, value in values.items() if hasattr(flags, name)})


def readout_of(spec: PoolingSpec) -> Hashable:
    """This is equal for models whose outputs one engine can read."""
    return spec.task_type, len(spec.class_names), spec.pooling, spec.answer_ids


def _layout(flags: ServingFlags) -> tuple[EngineLayout, bool]:
    """Returns the layout, and whether it needs Ray. A count of ranks means the total number of devices."""
    layout = EngineLayout()
    if flags.on_vllm:
        layout = EngineLayout(
            flags.vllm_tensor_parallel_size, flags.vllm_pipeline_parallel_size, flags.vllm_data_parallel_size or 1
        )
    count = given_ranks(flags)
    nodes, gpus = NodePlan.read(flags, os.environ), 0 if flags.use_cpu else len(discovery.local_gpus())
    if flags.device_groups or (not count and (nodes or (flags.use_ray and layout.devices == 1))):
        devices = planned_ranks(flags).count
    else:
        devices = count * (nodes.nodes if nodes else 1) if count else layout.devices
    is_fixed = flags.on_vllm and flags.vllm_data_parallel_size
    if devices % layout.devices_per_replica or (is_fixed and devices != layout.devices):
        raise UsageError(
            f"The job has {devices} devices, and {layout} takes {layout.devices}. NPROC_PER_NODE counts all of a "
            "node's devices, and each replica takes tensor parallel x pipeline parallel of them."
        )
    layout = replace(layout, replicas=devices // layout.devices_per_replica)
    on_ray = flags.use_ray or nodes is not None or layout.replicas > 1
    if not on_ray and 0 < gpus < devices and not flags.dry_run:
        raise UsageError(f"The engine needs {devices} GPUs, and this machine has {gpus}.")
    if not on_ray and not count and gpus > devices:
        how = f"Only {devices} of {gpus} GPUs are used" if flags.on_vllm else f"The layers are spread over {gpus} GPUs"
        logger.warning("%s. NPROC_PER_NODE=%d runs as many replicas as they hold, which is faster.", how, gpus)
    return layout, on_ray


def with_rank_count(plan: EnginePlan[F], part: LaunchRole) -> F:
    """Returns the launch flags that reserve the plan's devices. The lockstep guard sees only the hosts' short calls."""
    flags = replace(plan.flags, stall_timeout=max(plan.flags.stall_timeout, 180), min_ranks=None)
    counted = flags.device_groups or given_ranks(flags) or part.head
    if counted or (flags.use_ray and plan.layout.devices_per_replica == 1 and not flags.vllm_data_parallel_size):
        return flags
    if flags.use_ray and planned_ranks(flags).on_gpu:  # The GPUs may be on several nodes.
        group = {"device": "GPU", "ranks": plan.layout.devices, "workers": ROLE}
        return replace(flags, device_groups={"engines": group})
    return replace(flags, nproc_per_node=plan.layout.devices)


def _check_task_type(
    flags: ServingFlags, adapters: list[Adapter], spec: PoolingSpec | None, config: Mapping[str, Any]
) -> None:
    kind = kind_of(flags, next(iter(adapters), None))
    others = (source_for(flags, adapter, with_weights=False).pooling for adapter in adapters[1:])
    if any((other and readout_of(other)) != (spec and readout_of(spec)) for other in others):
        raise UsageError("The adapters differ in their task type, classes or pooling. Serve each alone.")
    if spec is None:
        if kind.outputs or any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ()):
            remedy = "Leave out --task_type." if kind.outputs else "Train it, or set --task_type embedding."
            raise UsageError(f"{flags.model} is an encoder or a classifier, and generates no text. {remedy}")
        return
    if isinstance(flags, RolloutArguments):
        raise UsageError(f"{flags.model} is of --task_type {spec.task_type}, and `swift rollout` generates text.")
    if spec.has_classifier and not kind.outputs:
        raise UsageError(f"{flags.model} has no trained head for --task_type {spec.task_type}, so it cannot answer.")
    if (spec.task_type == "generative_reranker" and kind.outputs) or (spec.ranks and kind.outputs > 1):
        raise UsageError(f"This model is a classifier, and not of --task_type {spec.task_type}. Leave the flag out.")
    if flags.on_vllm and (why := why_vllm_cannot_pool(spec, config)):
        raise UsageError(f"vLLM cannot run {flags.model}: {why}. Use --infer_backend transformers.")
    if flags.on_vllm and adapters and not flags.merge_lora:
        raise UsageError(
            f"vLLM cannot load an adapter of --task_type {spec.task_type}. "
            "Add --merge_lora true, or use --infer_backend transformers."
        )


def _check_for_vllm(flags: ServingFlags) -> None:
    if (flags.temperature or 0) > 2:
        raise UsageError(f"vLLM takes a --temperature of at most 2, not {flags.temperature}.")
    if flags.bits and not flags.merge_lora:
        if flags.bits == 8:
            raise UsageError("vLLM cannot quantize to 8 bits as it loads. Add --merge_lora true, or use transformers.")
        logger.warning("4-bit weights need vllm-bnb-plugin beside a recent vLLM. --merge_lora true does without them.")


def _check_adapters(flags: ServingFlags, adapters: list[Adapter]) -> None:
    shared = len(adapters) > 1 or any(adapter.name for adapter in adapters)
    if flags.merge_lora and shared:
        raise UsageError("--merge_lora takes one adapter, without a name.")
    for adapter in () if flags.merge_lora else adapters:
        if flags.on_vllm and (why := adapter.why_vllm_cannot_take_it()):
            raise UsageError(
                f"vLLM cannot load the adapter in {adapter.folder}: it {why}. "
                "Add --merge_lora true, or use --infer_backend transformers."
            )
        if shared and (why := adapter.why_it_changes_the_base()):
            raise UsageError(
                f"The adapter in {adapter.folder} {why}, so it cannot share a model. Serve it alone, unnamed."
            )
