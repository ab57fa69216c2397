"""Finds the images and videos that a row names, and their places in its text. No file is opened."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from swift.llm.data.bad_rows import BadRowError, quote
from swift.llm.data.values import decode_nested, is_missing

MediaKind = Literal["image", "video"]
KINDS: tuple[MediaKind, ...] = ("image", "video")
# Unicode reserves these two for use inside programs, so unlike a tag they never stand for themselves.
MARKS: dict[MediaKind, str] = {"image": "\ufdd0", "video": "\ufdd1"}
KIND_OF_MARK = {mark: kind for kind, mark in MARKS.items()}
TAG = re.compile("<(image|video)>")

_PLACE = re.compile(f"{TAG.pattern}|[{''.join(KIND_OF_MARK)}]")
_PART_TYPES: dict[str, MediaKind] = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}


@dataclass(frozen=True)
class Media:
    kind: MediaKind
    sources: tuple[str, ...] = ()  # Each is a path, a URL or base64. A video given in frames has one per frame.
    in_frames: bool = False


_TextWithMedia = tuple[str, tuple[Media, ...]]


def from_part(part: Mapping[str, Any], where: str) -> Media | None:
    """Returns None for a text part. A part without a source stands for the column's next item."""
    kind = _PART_TYPES.get(str(part.get("type")))
    if kind is None:
        return None
    value = next(filter(None, map(part.get, (kind, f"{kind}_url", "url", "path", "base64"))), None)
    return _item(kind, value, f"a part of {where}") if value else Media(kind)


def from_columns(row: Mapping[str, Any]) -> dict[MediaKind, list[Media]]:
    found: dict[MediaKind, list[Media]] = {kind: [] for kind in KINDS}
    for key, cell in row.items():
        name: Any = key.strip().lower().removesuffix("s")
        if name not in (*KINDS, "audio"):
            continue
        value = _cell_value(cell, f'"{key}"')
        if value and name == "audio":
            raise BadRowError(f'the row has "{key}", and audio is not supported. Remove it.')
        if value:
            found[name] += [_item(name, item, f'"{key}"') for item in (value if isinstance(value, list) else [value])]
    return found


def _cell_value(cell: object, what: str) -> object:
    """A table holds a list as text, and pandas writes a missing one as NaN."""
    if isinstance(cell, str) and (cell := cell.strip())[:1] + cell[-1:] in ("[]", "{}"):
        return decode_nested(cell, what)
    return None if is_missing(cell) else cell


def place(texts: Sequence[_TextWithMedia], columns: Mapping[MediaKind, list[Media]]) -> list[_TextWithMedia]:
    """Replaces the tags in each text with marks, and returns it with the media that its marks stand for."""
    for kind, items in columns.items():
        places = sum(text.count(f"<{kind}>") + own.count(Media(kind)) for text, own in texts)
        if places != len(items):
            raise BadRowError(
                f'the messages have {places} <{kind}> {"tag" if places == 1 else "tags"}, and "{kind}s" has '
                f"{len(items)}. Give each {kind} one tag, in a message that is not an answer."
            )
    waiting = {kind: iter(items) for kind, items in columns.items()}
    return [_place_in(text, iter(own), waiting) for text, own in texts]


def _place_in(text: str, own: Iterator[Media], waiting: Mapping[MediaKind, Iterator[Media]]) -> _TextWithMedia:
    placed = []
    for match in _PLACE.finditer(text):
        kind: Any = match[1]
        item = Media(kind) if kind else next(own, None)
        if item is None:
            raise BadRowError(f"the text holds the noncharacter U+{ord(match[0]):04X}. Remove it.")
        placed.append(item if item.sources else next(waiting[item.kind]))
    return TAG.sub(lambda match: MARKS[match[1]], text), tuple(placed)  # type: ignore[index]


def _item(kind: MediaKind, value: object, where: str) -> Media:
    if kind == "video" and isinstance(value, list) and value:
        return Media(kind, tuple(_source(frame, where) for frame in value), in_frames=True)
    return Media(kind, (_source(value, where),))


def _source(value: object, where: str) -> str:
    source = next(filter(None, map(value.get, ("bytes", "url", "path"))), None) if isinstance(value, dict) else value
    if not isinstance(source, str) or not source.strip():
        raise BadRowError(f"{where} holds {quote(value)}. Give a path, a URL or base64.")
    return source.strip()
