"""Builds a command's parser from its flags' dataclass."""

import argparse
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from swift.cli.config_file import CONFIG_SUFFIXES, read_config
from swift.config.errors import UsageError
from swift.config.flags import GIVEN_FLAGS, Flags, flag_names, listed_names, unknown_flag
from swift.config.values import without_none

F = TypeVar("F", bound=Flags)
_USAGE = "%(prog)s [FILE.yaml] [flags]"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class _Formatter(argparse.HelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return f"{', '.join(action.option_strings)} {action.metavar or ''}"


def parse(cls: type[F], argv: Sequence[str], *, command: str, about: str, usage: str = _USAGE) -> F:
    return cls(**read_flags(cls, argv, command=command, about=about, usage=usage))


def read_flags(
    cls: type[Flags], argv: Sequence[str], *, command: str, about: str, usage: str = _USAGE
) -> dict[str, Any]:
    """Flags on the command line win over those in a YAML file."""
    words = [_with_underscores(word) for word in argv]
    if words and not words[0].startswith("-") and words[0].lower().endswith(CONFIG_SUFFIXES):
        words.insert(0, "--config")
    parsed, left = build_parser(cls, command, about, usage).parse_known_args(words)
    for word in left:
        if word.startswith("-"):
            raise unknown_flag(word.lstrip("-").partition("=")[0], [*flag_names(cls), "config"])
    if left:
        raise UsageError(f"{left[0]!r} belongs to no flag. Put quotes around a value that holds spaces.")
    given = vars(parsed)
    sources = [*(read_config(cls, path) for path in given.pop("config", [])), given]
    # A run's args.json holds every flag, and lists those that were given.
    names = [name for source in sources for name in listed_names(cls, source.get(GIVEN_FLAGS, [*source]))]
    return {name: value for source in sources for name, value in source.items()} | {GIVEN_FLAGS: names}


def build_parser(cls: type[Flags], command: str, about: str, usage: str = _USAGE) -> argparse.ArgumentParser:
    parser = Parser(
        prog=f"swift {command}",
        usage=usage,
        description=about,
        epilog="Flags take underscores or hyphens; `--flag` alone means true; lists are separated by spaces.",
        formatter_class=_Formatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", action="append", metavar="FILE", help="YAML or JSON file of flags.")
    for title, fields in sections(cls).items():
        group = parser.add_argument_group(title)
        for field in fields:
            spellings = [f"--{name}" for name in (field.name, *field.metadata["aliases"])]
            group.add_argument(*spellings, help=describe(field).replace("%", "%%"), **_shape(field))
    return parser


def sections(cls: type[Flags]) -> dict[str, list["dataclasses.Field[Any]"]]:
    """Groups the flags by the title of the class that first declares each."""
    left, found = {field.name: field for field in dataclasses.fields(cls)}, {}
    for section in reversed(cls.__mro__):
        if fields := [left.pop(name) for name in inspect.get_annotations(section) if name in left]:
            found[str(section.__doc__)] = fields
    return found


def describe(field: "dataclasses.Field[Any]") -> str:
    """Returns a flag's help, with its choices and its default."""
    text = str(field.metadata["help"])
    kind = without_none(field.type)
    item = get_args(kind)[0] if get_origin(kind) is tuple else kind
    if get_origin(item) is Literal:
        text += f" One of: {', '.join(get_args(item))}."
    default = field.default
    if default not in (None, "", ()) and field.metadata["state"] == "works":
        shown = " ".join(default) if isinstance(default, tuple) else str(default).lower().removesuffix(".0")
        text += f" Default: {shown}."
    return text


def _shape(field: "dataclasses.Field[Any]") -> dict[str, Any]:
    kind = without_none(field.type)
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "[BOOL]"}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "action": "extend", "metavar": "VALUE ..."}
    return {"metavar": {int: "N", float: "X"}.get(kind, "VALUE")}


def _with_underscores(word: str) -> str:
    if not word.startswith("--") or " " in word.partition("=")[0]:
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"
