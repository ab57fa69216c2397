"""Finds an adapter's modules in a model, when it was trained on another class or an older layout of that model."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

PREFIX = "base_model.model."
_PEFT_SUFFIX = re.compile(r"\.(lora_\w+|base_layer|token_adapter|modules_to_save|original_module)(\.|$)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# One class of a model holds another under these attributes.
_WRAPPERS = frozenset({"model", "language_model", "text_model"})


def split_key(key: str) -> tuple[str, str]:
    """Splits a key into the path of a module or a whole weight, and the suffix that PEFT has added."""
    name = key.removeprefix(PREFIX)
    cut = found.start() if (found := _PEFT_SUFFIX.search(name)) else len(name)
    return name[:cut], name[cut:]


class ModelPaths:
    """Indexes the paths of a model's modules and weights, before PEFT has wrapped any."""

    def __init__(self, model: Any) -> None:
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._paths = {*self.modules, *model.state_dict()}
        self._rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        self._wrappers = _WRAPPERS | {model.base_model_prefix}
        self._by_bare_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in self._paths:
            self._by_bare_path[self._bare(path)].append(path)

    def renamed(self, path: str) -> str | None:
        """Returns the path itself, or its current name by transformers' own renaming rules."""
        if path in self._paths:
            return path
        # Some rules match only a weight's name, and not that of its module.
        names = (rename_source_key(path + end, self._rules, [])[0].removesuffix(end) for end in ("", ".weight"))
        return next((name for name in names if name in self._paths), None)

    def find(self, path: str) -> str | None:
        """Works like `renamed`, and also finds the one path that differs only in the classes that wrap it."""
        same = self._by_bare_path.get(self._bare(path), [])
        return self.renamed(path) or (same[0] if len(same) == 1 else None)

    def _bare(self, path: str) -> tuple[str, ...]:
        parts = [part for part in path.split(".") if part not in self._wrappers]
        # The first part tells a tower from the language model. Inside a tower, vision_model is one more wrapper.
        return (*parts[:1], *(part for part in parts[1:] if part != "vision_model"))


def moved_config(config: Any, keys: Iterable[str], moves: dict[str, str], paths: ModelPaths) -> Any:
    """Returns a config that selects here what `config` selected in its own model. `moves` maps old paths to new."""
    adapted = {path: moves[path] for path, rest in map(split_key, keys) if ".lora_" in rest}
    adapted = _in_every_layer(adapted, paths.modules)
    parameters = {
        f"{old}.{own}": f"{new}.{own}"
        for old, new in adapted.items()
        for own, _ in paths.modules[new].named_parameters(recurse=False)
        if ends_in(f"{old}.{own}", *(config.target_parameters or ()))
    }
    holders = {name.rpartition(".")[0] for name in parameters}
    others = {old: new for old, new in adapted.items() if old not in holders}
    modules = {old: new for old, new in others.items() if old in moves or check_target_module_exists(config, old)}
    moved = copy.deepcopy(config)
    moved.target_modules, moved.target_parameters = set(modules.values()), sorted(parameters.values()) or None
    moved.exclude_modules = moved.layers_to_transform = moved.layers_pattern = moved.auto_mapping = None
    for field in ("rank_pattern", "alpha_pattern"):
        values = getattr(config, field) or {}
        patterns = {new: get_pattern_key(list(values), old) for old, new in (modules | parameters).items()}
        setattr(moved, field, {new: values[pattern] for new, pattern in patterns.items() if pattern in values})
    whole = [new for name in config.modules_to_save or () for new in _moved_names(name, moves, paths)]
    moved.modules_to_save = whole or None
    if isinstance(tokens := config.trainable_token_indices, dict):
        moved.trainable_token_indices = {new: tokens[old] for old in tokens for new in _moved_names(old, moves, paths)}
    return moved


def _in_every_layer(moves: dict[str, str], modules: Collection[str]) -> dict[str, str]:
    """Adds the same modules of the other layers, so that a target for which the adapter has no weights is noticed."""
    old_forms = {_NUMBER.sub("{}", new): _NUMBER.sub("{}", old) for old, new in moves.items()}
    others = {
        form.format(*numbers): name
        for name in modules
        if (form := old_forms.get(_NUMBER.sub("{}", name)))
        and form.count("{}") == len(numbers := _NUMBER.findall(name))
    }
    return others | moves


def _moved_names(ending: str, moves: dict[str, str], paths: ModelPaths) -> list[str]:
    """Names the modules that an ending selected in the adapter's own model, by that ending if it still fits."""
    parents = {".".join(parts[:n]) for parts in (old.split(".") for old in moves) for n in range(1, len(parts) + 1)}
    found = {new for old in parents if ends_in(old, ending) and (new := paths.find(old))}
    return [ending] if found and found == {name for name in paths.modules if ends_in(name, ending)} else sorted(found)


def ends_in(name: str, *endings: str) -> bool:
    """Matches whole components of a dotted path, as PEFT does for `target_modules`."""
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))
