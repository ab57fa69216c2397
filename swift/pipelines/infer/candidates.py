"""Finds the models that `swift infer` compares, and which of them can share an engine."""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from swift.config.errors import UsageError
from swift.config.infer import InferArguments
from swift.llm.checkpoint import latest
from swift.llm.infer.trained import Adapter
from swift.pipelines.infer.engine_plan import EnginePlan, make_plan, readout_of
from swift.pipelines.recorded_flags import BASE_MODEL_FLAGS, recorded_args
from swift.pipelines.terminal import Terminal

BASE = "base"
_QUANTIZATION = ("quant_method", "quant_bits")
_FOUR_BITS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(frozen=True)
class Candidate:
    name: str  # It is empty where nothing is compared.
    plan: EnginePlan[InferArguments]  # A command for this model alone would have this plan.

    @property
    def engine(self) -> Hashable:
        """This is equal for candidates that one engine can answer for, each as it would alone."""
        flags, adapters = self.plan.flags, self.plan.adapters
        if flags.merge_lora or flags.new_special_tokens or any(one.why_it_changes_the_base() for one in adapters):
            return self.name
        names = (*BASE_MODEL_FLAGS, "torch_dtype", "bits", "media_limits", *_FOUR_BITS * (flags.bits == 4))
        # The base of a pooling model's adapters may be read in another way, and so has an engine of its own.
        readout = self.plan.pooling and (readout_of(self.plan.pooling), bool(adapters))
        return readout, *(repr(getattr(flags, name) or None) for name in names)


def find_candidates(args: InferArguments, terminal: Terminal) -> list[Candidate]:
    if not args.compares:
        return [Candidate("", _plan_of_one(args, terminal))]
    if not args.val_dataset and not args.load_data_args:
        raise UsageError("A comparison needs rows. Give --val_dataset, or --load_data_args true.")
    plans = {_place(plan): plan for plan in (_plan_of_one(own, terminal) for own in _each_alone(args))}
    parent = os.path.commonpath([os.path.dirname(place) for place in plans if os.path.isabs(place)] or ["/"])
    candidates = [
        Candidate((plan.adapters and plan.adapters[0].name) or place.removeprefix(parent).lstrip("/"), plan)
        for place, plan in plans.items()
    ]
    if args.compare_base:
        candidates.insert(0, Candidate(BASE, make_plan(_base_of(candidates[0].plan, args), terminal)))
    kinds = {one.plan.pooling and one.plan.pooling.task_type == "seq_cls": one.name for one in candidates}
    if len(kinds) > 1:
        raise UsageError(f"{' and '.join(kinds.values())} are of different task types, and cannot be compared.")
    names = [candidate.name for candidate in candidates]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"Two of the models are called {twice}. Name adapters as in --adapters a=DIR b=DIR.")
    return candidates


def shared_plan(candidates: Sequence[Candidate]) -> EnginePlan[InferArguments]:
    """The engine knows each adapter by its candidate's name."""
    adapted = [one for one in candidates if one.plan.adapters]
    if len(candidates) == 1 or not adapted:
        return candidates[0].plan
    return replace(adapted[0].plan, adapters=tuple(Adapter(one.name, one.plan.adapters[0].folder) for one in adapted))


def _plan_of_one(args: InferArguments, terminal: Terminal) -> EnginePlan[InferArguments]:
    if len((plan := make_plan(args, terminal)).adapters) > 1:
        raise UsageError("To compare adapters, give them all after --adapters.")
    return plan


def _each_alone(args: InferArguments) -> Iterator[InferArguments]:
    """--model is the base of any adapters, or that of --compare_base. Otherwise it is compared too."""
    specs = [*args.adapters, *(str(one) for given in args.checkpoints for one in _checkpoints_in(given))]
    adapters = {*args.adapters, *(spec for spec in specs if Path(spec, "adapter_config.json").is_file())}
    if not specs or (not adapters and (args.ckpt_dir or (args.model and not args.compare_base))):
        yield args
    for spec in specs:
        if spec in adapters:
            yield replace(args, adapters=(spec,))
        else:
            yield replace(args, model=spec, adapters=(), ckpt_dir=None, model_revision=None, merge_lora=False)


def _checkpoints_in(given: str) -> list[Path | str]:
    """A run's checkpoints come oldest first. What is no folder may be a hub's model."""
    if not (folder := Path(given).expanduser()).is_dir():
        return [given]
    if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
        return [folder]
    if not (whole := [one for one in reversed(latest.candidates(folder)) if latest.newest_whole([one])]):
        raise UsageError(f"--checkpoints {given} is no model or adapter, and holds no whole checkpoint.")
    return [*whole]


def _place(plan: EnginePlan[InferArguments]) -> str:
    folder = plan.adapters[0].folder if plan.adapters else Path(plan.flags.model).expanduser()
    return os.path.realpath(folder) if folder.is_dir() else plan.flags.model


def _base_of(tuned: EnginePlan[InferArguments], args: InferArguments) -> InferArguments:
    """The base gets the checkpoint's precision and system prompt, so that only the training differs."""
    flags, names = tuned.flags, ["torch_dtype", "system"]
    if tuned.adapters:
        names += [*BASE_MODEL_FLAGS, *_QUANTIZATION, *_FOUR_BITS * (flags.bits == 4 and not flags.on_vllm)]
    values = {name: getattr(flags, name) for name in names}
    if tuned.pooling:
        values |= {name: getattr(flags, name) for name in ("max_length", "truncation_strategy")}
        values["task_type"] = tuned.pooling.task_type
    if not tuned.adapters:
        recorded = {"model": args.model} if args.checkpoints and args.model else recorded_args(flags, None)
        values |= {name: recorded[name] for name in ("model", "model_revision", "use_hf") if recorded.get(name)}
    if not values.get("model"):
        raise UsageError(
            f"--compare_base needs an adapter, or a checkpoint whose args.json names its base, and {flags.model} is "
            "neither. List both models after --checkpoints."
        )
    return replace(args, adapters=(), ckpt_dir=None, merge_lora=False, **values)
