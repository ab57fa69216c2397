"""Checks from config.json whether vLLM can split a model. Only what is certain to fail is refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from swift.config.errors import UsageError

Config = Mapping[str, Any]

_WITHOUT_STAGES = ("idefics3", "smolvlm")
_TOWER_IS_ALWAYS_SHARDED = ("llava", "llava_next", "llava_onevision", "gemma3", "paligemma", *_WITHOUT_STAGES)
_UNQUANTIZED_KEYS = ("modules_to_not_convert", "ignored_layers", "dynamic", "ignore")


@dataclass(frozen=True)
class EngineLayout:
    tensor: int = 1
    pipeline: int = 1
    replicas: int = 1

    @property
    def devices_per_replica(self) -> int:
        return self.tensor * self.pipeline

    @property
    def devices(self) -> int:
        return self.devices_per_replica * self.replicas

    def __str__(self) -> str:
        replicas = f"{self.replicas} replica{'s' * (self.replicas > 1)}"
        return f"{replicas} of tensor parallel {self.tensor} x pipeline parallel {self.pipeline}"


@dataclass(frozen=True)
class SplitProblem:
    text: str
    certain: bool = True
    remedy: str = ""


def check_split(config: Config, layout: EngineLayout, with_tower: bool = True) -> list[str]:
    """Raises if the layout is certain to fail, and otherwise returns a warning for each possible problem."""
    found = list(split_problems(config, layout, with_tower))
    if not (faults := [problem for problem in found if problem.certain]):
        return [f"vLLM may refuse this split: {problem.text}." for problem in found]
    devices = f"{layout.devices} GPU{'s' * (layout.devices > 1)}"
    split = f"tensor parallel {layout.tensor} and pipeline parallel {layout.pipeline}"
    lines = [f"vLLM cannot run this model with {split}:", *(f"  {fault.text}." for fault in faults)]
    if others := working_layouts(config, layout.devices, with_tower):
        lines += [f"These layouts do work on {devices}:", *(f"  {_as_flags(other)}" for other in others)]
    else:
        lines.append(f"No layout works on {devices}. Use --infer_backend transformers.")
    raise UsageError("\n".join([*lines, *dict.fromkeys(fault.remedy for fault in faults if fault.remedy)]))


def working_layouts(config: Config, devices: int, with_tower: bool = True) -> list[EngineLayout]:
    """Lists those with the fewest replicas first, since the model may need all the memory."""
    divisors = [number for number in range(devices, 0, -1) if devices % number == 0]
    layouts = (EngineLayout(tp, size // tp, devices // size) for size in divisors for tp in divisors if size % tp == 0)
    layers = _text(config).get("num_hidden_layers") or devices
    possible = (layout for layout in layouts if layout.pipeline <= layers)
    return [one for one in possible if not any(problem.certain for problem in split_problems(config, one, with_tower))]


def tensor_parallel_sizes(config: Config) -> list[int]:
    """Lists the sizes that are free of any problem, certain or not."""
    sizes = range(1, max(1, _first(_text(config), "num_attention_heads", "n_head")) + 1)
    return [size for size in sizes if not any(split_problems(config, EngineLayout(size)))]


def split_problems(config: Config, layout: EngineLayout, with_tower: bool = True) -> Iterator[SplitProblem]:
    text, parts = _text(config), layout.tensor
    heads, shared = _first(text, "num_attention_heads", "n_head"), _first(text, "num_key_value_heads")
    if heads % parts:
        yield SplitProblem(f"its {heads} attention heads cannot be shared by {parts}")
    if shared and shared % parts and parts % shared and not text.get("kv_lora_rank"):
        yield SplitProblem(f"its {shared} key-value heads and {parts} do not divide each other")
    # vLLM has kernels that pad or regroup experts, so an expert's width gives only a warning.
    dense = not any(_first(text, name) > 1 for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    width = _first(text, "intermediate_size") if dense else _first(text, "moe_intermediate_size", "intermediate_size")
    if width % parts:
        yield SplitProblem(f"its MLP width {width:,} cannot be shared by {parts}", dense)
    attention = heads * _first(text, "head_dim") or _first(text, "hidden_size")
    sizes = {"MLP width": (width, dense), "attention width": (attention, True)}
    quantization = config.get("quantization_config") or text.get("quantization_config") or {}
    yield from _quantized_problems(quantization, sizes, parts)
    if with_tower and tower_does_not_divide(config, parts) and config.get("model_type") in _TOWER_IS_ALWAYS_SHARDED:
        tower = config["vision_config"]
        if (count := _first(tower, "num_attention_heads")) % parts:
            yield SplitProblem(f"its vision tower's {count} heads cannot be shared by {parts}")
    if layout.pipeline > 1 and config.get("model_type") in _WITHOUT_STAGES:
        yield SplitProblem(f"vLLM has no pipeline stages for {config['model_type']} models")


def tower_does_not_divide(config: Config, parts: int) -> bool:
    """If so, each GPU gets a whole copy of the vision tower, where the model allows that."""
    tower = config.get("vision_config") or {}
    return any(_first(tower, name) % parts for name in ("num_heads", "num_attention_heads", "intermediate_size"))


def _quantized_problems(settings: Config, sizes: Mapping[str, tuple[int, bool]], parts: int) -> Iterator[SplitProblem]:
    method = str(settings.get("quant_method")).lower()
    group = _first(settings, "group_size", "q_group_size") if method in ("gptq", "awq") else 0
    if group > 0 and method == "gptq" and settings.get("desc_act"):
        yield SplitProblem(
            "it is quantized by GPTQ with desc_act and groups", remedy="Or quantize it again without desc_act."
        )
    blocks = settings.get("weight_block_size") if method == "fp8" else None
    unit, name = (max(blocks), "FP8 blocks") if blocks else (group, f"{method.upper()} groups")
    if method == "compressed-tensors":
        unit, name = _compressed_unit(settings), "quantization groups"
    if method == "bitsandbytes" and parts > 1:
        yield SplitProblem(
            "it is stored as bitsandbytes packs it, which cannot be split", remedy="Or quantize it by another method."
        )
    spared = [str(layer) for key in _UNQUANTIZED_KEYS for layer in settings.get(key) or ()]
    for what, (size, certain) in sizes.items() if unit > 0 and parts > 1 else ():
        if size % parts == 0 and size // parts % unit:
            padded = -(-size // (unit * parts)) * unit * parts
            smaller = next((one for one in (64, 32) if size // parts % one == 0 and not blocks), None)
            groups = f"with groups of {smaller}, or " if smaller else ""
            yield SplitProblem(
                f"its {what} {size:,} / {parts} = {size // parts:,} is no multiple of its {name} of {unit}",
                certain and not any(map(_spares_a_split_layer, spared)),
                f"Or quantize it again {groups}after padding the {what} to {padded:,}.",
            )


def _spares_a_split_layer(name: str) -> bool:
    """Tells whether leaving this out may spare a layer of the language model whose inputs are split."""
    is_split = "down_proj" in name or "o_proj" in name or name in ("mlp", "self_attn")
    return is_split and not ("visual" in name or "vision" in name)


def _compressed_unit(settings: Config) -> int:
    """Returns the inputs that share a scale, or 0 where each row has one. With several sizes, the smallest."""
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    units = [max(one.get("block_structure") or [_first(one, "group_size")]) for one in schemes]
    return int(min(units, default=0))


def _as_flags(layout: EngineLayout) -> str:
    flags = f"--vllm_tensor_parallel_size {layout.tensor} --vllm_pipeline_parallel_size {layout.pipeline}"
    return f"{flags} --vllm_data_parallel_size {layout.replicas}" if layout.replicas > 1 else flags


def _text(config: Config) -> Config:
    return {**config, **(config.get("text_config") or config.get("llm_config") or {})}


def _first(config: Config, *names: str) -> int:
    """Returns 0, which passes every check, if the config has none of the names."""
    return next((value for name in names if isinstance(value := config.get(name), int)), 0)
