"""Reads image and video files: their headers before training, and their pixels just ahead of a step."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from swift.llm.data.faults import BadRowError

MAX_IMAGE_PIXELS = 150_000_000

_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TURNED_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    """Width and height, as shown."""
    frames: int = 1
    fps: float = 1.0


def image_header(path: str) -> Header:
    """Only a file that lacks its format's end marker is decoded, to tell trailing bytes from a cut."""
    with _opened_image(path) as image:
        if not _ends_with(path, _END_MARKERS.get(image.format or "")):
            image.load()
        # A PNG may keep its EXIF block last, and Pillow would decode the whole image to look for it.
        sideways = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return Header((image.height, image.width) if sideways else image.size)


def read_image(path: str) -> Image.Image:
    """Upright and in RGB. What is transparent becomes white, as in a browser."""
    with _opened_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Converting would clip it to white.
            image = image.point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def video_header(path: str) -> Header:
    with _opened_video(path) as (container, stream):
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        container.seek(0)
        first = _upright(next(container.decode(stream)))
        return Header(first.size, frames, float(stream.average_rate or stream.guessed_rate or 25))


def read_frames(path: str, indices: Sequence[int], max_pixels: int | None) -> list[Image.Image]:
    """Keeps only the wanted frames. A header may count a few too many, so the last one stands in for those."""
    wanted, kept = set(indices), {}
    with _opened_video(path) as (container, stream):
        for index, frame in zip(range(indices[-1] + 1), container.decode(stream), strict=False):
            if index in wanted:
                kept[index] = shrink(_upright(frame), max_pixels)
        last = shrink(_upright(frame), max_pixels)
    return [kept.get(index, last) for index in indices]


def shrink(image: Image.Image, max_pixels: int | None) -> Image.Image:
    size = fit(image.size, None, max_pixels)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def fit(size: tuple[int, int], min_pixels: int | None, max_pixels: int | None) -> tuple[int, int]:
    """The nearest size of the same shape that is within the limits."""
    area = size[0] * size[1]
    scale = math.sqrt(min(max(area, min_pixels or 0), max_pixels or math.inf) / area)
    rounded = math.floor if scale < 1 else math.ceil
    return max(1, rounded(size[0] * scale)), max(1, rounded(size[1] * scale))


@contextmanager
def _opened_image(path: str) -> Iterator[Image.Image]:
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    with _reading("image", path), Image.open(path) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_IMAGE_PIXELS:,}")
        yield image


@contextmanager
def _opened_video(path: str) -> Iterator[tuple[Any, Any]]:
    import av

    # Given a name, FFmpeg would follow a playlist inside the file to any other file or host.
    with (
        _reading("video", path),
        open(path, "rb") as file,
        av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no video stream")
        yield container, container.streams.video[0]


@contextmanager
def _reading(kind: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each decoder has errors of its own.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
        raise BadRowError(f"the {kind} {path!r} cannot be read: {cause or 'it is empty'}. Replace it.") from None


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _ends_with(path: str, marker: bytes | None) -> bool:
    if marker is None:
        return False
    with open(path, "rb") as file:
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker
