"""Frozen dataclasses whose fields are flags: help text, old names, types and bounds."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from swift.config.choices import TEMPLATE_VARIABLES
from swift.config.errors import UsageError
from swift.config.values import convert

# Families of ms-swift's flags, by how their names begin.
_ABSENT: dict[str | tuple[str, ...], str] = {
    "galore_": "GaLore is absent",
    ("adalora_", "boft_", "fourier_", "lisa_", "llamapro_", "reft_", "vera_"): "the tuners are lora, lora_llm and full",
    ("freeze_parameters", "trainable_parameters"): "see --freeze_llm, --freeze_vit and --modules_to_save",
    ("sglang_", "lmdeploy_"): "the backends are transformers and vllm",
    ("teacher_", "offload_teacher", "lmbda", "seq_kd"): "GKD and other distillation are absent",
    "chord_": "CHORD, which mixes SFT rows into GRPO, is absent",
}

GIVEN_FLAGS = "given_flags"
"""The key under which `args.json` lists the flags that were given. A config file or a Python caller may pass it."""

Settings = TypeVar("Settings")
Effect = Literal["tokens", "validation", "order", "batch", "weights", "length", "rounding", "answers", "nothing"]
"""What a flag changes about a job's results. The cache key, the job's identity and the resume check derive from it.

tokens: the tokenized rows and their labels.
validation: the validation rows, or which rows pass as well-formed.
order: which rows each step takes.
batch: how many rows a step takes, which depends on the number of ranks too.
weights: the first weights, or how a step updates them.
length: where the run ends.
rounding: only dropout's masks and 16-bit rounding.
answers: what inference generates.
nothing: only speed, placement, logs, or where files go.
"""


def flag(
    default: Any,
    help: str,
    *,
    affects: Effect | tuple[Effect, ...] = (),
    aliases: tuple[str, ...] = (),
    spellings: Mapping[str, str] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    secret: bool = False,
) -> Any:
    """Declares a flag. `aliases` are its other names, and `spellings` other words for its values.

    A flag with a single effect uses the constructor below that is named for it.
    """
    bounds = (at_least, above, below)
    metadata: dict[str, Any] = {"help": help, "aliases": aliases, "spellings": spellings or {}, "bounds": bounds}
    metadata |= {"state": "works", "affects": {affects} if isinstance(affects, str) else {*affects}}
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


tokens_flag = partial(flag, affects="tokens")
validation_flag = partial(flag, affects="validation")
order_flag = partial(flag, affects="order")
batch_flag = partial(flag, affects="batch")
weights_flag = partial(flag, affects="weights")
length_flag = partial(flag, affects="length")
rounding_flag = partial(flag, affects="rounding")
answers_flag = partial(flag, affects="answers")
neutral_flag = partial(flag, affects="nothing")


def needless(why: str, *, aliases: tuple[str, ...] = ()) -> Any:
    """A flag that is accepted, with a line that says why nothing comes of it."""
    metadata = flag(None, f"Not needed: {why}.", aliases=aliases).metadata
    return dataclasses.field(default=None, metadata={**metadata, "state": "needless", "why": why})


def unsupported(why: str, *, harmless: Any = None, aliases: tuple[str, ...] = ()) -> Any:
    """A flag that is refused, but for the `harmless` value, which asks for nothing."""
    metadata = flag(None, f"Not supported: {why}.", aliases=aliases).metadata
    return dataclasses.field(default=harmless, metadata={**metadata, "state": "unsupported", "why": why})


def flag_names(cls: Any) -> dict[str, str]:
    """Every accepted name, mapped to its field."""
    return {name: field.name for field in dataclasses.fields(cls) for name in (field.name, *field.metadata["aliases"])}


def unknown_flag(name: str, known: Iterable[str], where: str = "") -> UsageError:
    if family := next((text for start, text in _ABSENT.items() if name.startswith(start)), None):
        return UsageError(f"--{name}{where} is not supported: {family}.")
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.6)
    advice = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
    return UsageError(f"Unknown flag --{name}{where}. {advice}")


def by_field_name(cls: Any, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Renames aliases and hyphenated names, and refuses the names that `cls` does not know."""
    names = flag_names(cls) | {GIVEN_FLAGS: GIVEN_FLAGS}
    renamed: dict[str, Any] = {}
    for given, value in values.items():
        if given == TEMPLATE_VARIABLES:
            continue
        name = names.get(str(given).replace("-", "_"))
        if name is None:
            raise unknown_flag(str(given), names, where)
        if renamed.setdefault(name, value) != value:
            raise UsageError(f"--{name} is given under two names{where}: {renamed[name]!r} and {value!r}. Keep one.")
    return renamed


class _FlagsType(type):
    """Accepts aliases, and records which flags were given."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        if check := namespace.get("__post_init__"):  # A dataclass passes it the InitVar, which no subclass expects.
            cls.__post_init__ = lambda self, *_: check(self)

    def __call__(cls, **values: Any) -> Any:
        original = values.pop("_original", None)
        values = by_field_name(cls, values)
        listed = values.pop(GIVEN_FLAGS, None)
        flags = super().__call__(**values)
        if original is not None:  # `replace` passes on what it leaves alone as the very same objects.
            names = original.given | {name for name in values if values[name] is not getattr(original, name)}
        elif listed is not None:  # A record holds every flag. One that is off its default may have been edited.
            names = frozenset([*listed_names(cls, listed), *flags.changed(*values)])
        else:
            names = frozenset(values)
        object.__setattr__(flags, "_given", frozenset(name for name in names if getattr(flags, name) is not None))
        return flags


def listed_names(cls: Any, listed: Any) -> list[str]:
    known = flag_names(cls)
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) and name in known for name in listed):
        raise UsageError(f"{GIVEN_FLAGS} takes a list of names of flags, not {listed!r}.")
    return [known[name] for name in listed]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(metaclass=_FlagsType):
    """Values are converted and checked here, so the command line, YAML and Python all get the same treatment."""

    if not TYPE_CHECKING:
        # `replace` hands an InitVar on to the copy, while `fields`, `asdict` and `==` leave it out.
        _original: dataclasses.InitVar["Flags"] = property(lambda self: self)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            try:
                word = field.metadata["spellings"].get(given, given) if isinstance(given, str) else given
                value = convert(word, field.type)
                _check_bounds(value, *field.metadata["bounds"])
            except ValueError as expected:
                raise UsageError(f"--{field.name} takes {expected}, not {given!r}.") from None
            if field.metadata["state"] == "unsupported" and value != field.default:
                shown = " ".join(value) if isinstance(value, tuple) else given
                raise UsageError(f"--{field.name} {shown} is not supported: {field.metadata['why']}.")
            object.__setattr__(self, field.name, value)

    @property
    def given(self) -> frozenset[str]:
        """The flags that the user set, even to their defaults. None stands for a flag that is left unset."""
        return frozenset(vars(self)["_given"])

    def filled_in(self, **values: Any) -> Self:
        """A copy with values that the program chose, which do not count as given."""
        copy = dataclasses.replace(self, **values)
        object.__setattr__(copy, "_given", self.given)
        return copy

    def settings(self, kind: type[Settings], **planned: Any) -> Settings:
        """Builds a layer's settings from `planned`, and from the flags that its other fields are named for."""
        names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names if hasattr(self, name)} | planned)

    @classmethod
    def affecting(cls, *effects: Effect) -> list[str]:
        """The names of the flags that declare one of these effects."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata["affects"] & {*effects}]

    @classmethod
    def works(cls, name: str) -> bool:
        """False for a flag that is not needed or is refused."""
        return bool(cls.__dataclass_fields__[name].metadata["state"] == "works")

    def idle_flags(self) -> list[str]:
        """One line for each flag that was given and has no effect."""
        given = [field for field in dataclasses.fields(self) if getattr(self, field.name) is not None]
        return [
            f"--{field.name} is not needed: {field.metadata['why']}."
            for field in given
            if field.metadata["state"] == "needless"
        ]

    def without_effect(self, *cases: tuple[object, str, str]) -> list[str]:
        """Each case is whether it applies, its reason, and the names of its flags."""
        return [
            f"--{name} has no effect {reason}."
            for applies, reason, names in cases
            if applies
            for name in self.changed(*names.split())
            if name in self.given
        ]

    def changed(self, *names: str) -> list[str]:
        """Those of `names` that are not at their default."""
        return [name for name in names if getattr(self, name) != self.__dataclass_fields__[name].default]


def _check_bounds(value: Any, at_least: float | None, above: float | None, below: float | None) -> None:
    if value is None:
        return
    if at_least is not None and value < at_least:
        raise ValueError(f"a value of at least {at_least}")
    if above is not None and value <= above:
        raise ValueError(f"a value above {above}")
    if below is not None and value >= below:
        raise ValueError(f"a value below {below}")
