"""Reads image and video files: their headers before training, and their pixels just ahead of a step."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from swift.llm.data.bad_rows import BadRowError

Size = tuple[int, int]

# A file is decoded whole, so each limit follows from the bytes that its decoders need for a pixel.
MAX_IMAGE_PIXELS = 150_000_000
MAX_COLOUR_PIXELS = 52_000_000
MAX_COSTLY_PIXELS = 25_000_000
MAX_FRAME_PIXELS = 36_000_000
MAX_SIDE = 100_000
FULL_SIZE_PIXELS = 25_000_000  # An image up to this area reaches the processor with all its pixels.
FULL_SIZE_FRAME_PIXELS = 9_000_000

_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_PLAIN_FORMATS = ("PNG", "GIF", "BMP", "TIFF", "PPM", "JPEG", "MPO")
_BAND_PIXELS = 2**20
_TURNED_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class MediaInfo:
    size: Size  # This is the width and height after rotation.
    frames: int = 1
    fps: float = 1.0


def image_header(path: str) -> MediaInfo:
    """Only a file that lacks its format's end marker is decoded, to tell trailing bytes from a cut."""
    with _opened_image(path) as image:
        size = image.size
        if not _ends_with(path, _END_MARKERS.get(image.format or "")):
            image.draft(None, (1, 1))
            image.load()
        # A PNG may keep its EXIF block last, and Pillow would decode the whole image to look for it.
        sideways = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return MediaInfo((size[1], size[0]) if sideways else size)


def read_image(path: str, size_for: Callable[[Size], Size] = lambda size: size) -> Image.Image:
    """Returns the image upright, in RGB, and resized to what `size_for` gives for its own size."""
    with _opened_image(path) as stored:
        full, factor = stored.size, 1
        if math.prod(full) > FULL_SIZE_PIXELS:
            least = fit(full, None, math.prod(size_for(full)))
            stored.draft(None, least)
            factor = max(1, min(stored.width // least[0], stored.height // least[1]))
        image = _in_rgb(stored, factor)
        image.getexif()[ExifTags.Base.Orientation] = orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
        stored.close()
        ImageOps.exif_transpose(image, in_place=True)
    size = size_for((full[1], full[0]) if orientation in _TURNED_SIDEWAYS else full)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def _in_rgb(stored: Image.Image, factor: int) -> Image.Image:
    """Converts and reduces band by band, so that no full-size copy is made. What is transparent becomes white."""
    stored.load()
    image = Image.new("RGB", (math.ceil(stored.width / factor), math.ceil(stored.height / factor)))
    rows = factor * max(1, _BAND_PIXELS // (stored.width * factor))
    for top in range(0, stored.height, rows):
        band = stored.crop((0, top, stored.width, min(top + rows, stored.height)))
        if band.mode.startswith("I;16"):  # Converting would clip it to white.
            band = band.point(lambda value: value / 257).convert("L")
        if band.has_transparency_data:
            band = Image.alpha_composite(Image.new("RGBA", band.size, "white"), band.convert("RGBA"))
        image.paste(band.convert("RGB").reduce(factor), (0, top // factor))
    return image


def video_header(path: str) -> MediaInfo:
    with _opened_video(path) as (container, stream):
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        container.seek(0)
        first = next(container.decode(stream))
        size: Size = first.width, first.height
        shown = Image.new("1", size).rotate(first.rotation, expand=True).size if first.rotation else size
        return MediaInfo(shown, frames, float(stream.average_rate or stream.guessed_rate or 25))


def read_frames(path: str, indices: Sequence[int], max_pixels: int | None) -> list[Image.Image]:
    """Decodes the wanted frames. A header may count a few too many, and the last frame replaces those."""
    wanted, kept = set(indices), {}
    with _opened_video(path) as (container, stream):
        for index, frame in zip(range(indices[-1] + 1), container.decode(stream), strict=False):
            if index in wanted:
                kept[index] = _frame_as_image(frame, max_pixels)
        last = _frame_as_image(frame, max_pixels)
    return [kept.get(index, last) for index in indices]


def fit(size: Size, min_pixels: int | None, max_pixels: int | None) -> Size:
    """Returns the nearest size with the same aspect ratio whose area is within the limits."""
    area = size[0] * size[1]
    scale = math.sqrt(min(max(area, min_pixels or 0), max_pixels or math.inf) / area)
    rounded = math.floor if scale < 1 else math.ceil
    return max(1, rounded(size[0] * scale)), max(1, rounded(size[1] * scale))


@contextmanager
def _opened_image(path: str) -> Iterator[Image.Image]:
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    with _reading("image", path), Image.open(path) as image:
        _check_size(image.size, _pixel_limit(image))
        yield image


def _pixel_limit(image: Image.Image) -> int:
    if image.format not in _PLAIN_FORMATS:
        return MAX_COSTLY_PIXELS
    if image.format in ("JPEG", "MPO"):  # It can be decoded at a fraction of its size, unless it is progressive.
        return MAX_COLOUR_PIXELS if image.info.get("progressive") else MAX_IMAGE_PIXELS
    return MAX_IMAGE_PIXELS if image.mode in ("1", "L", "P") else MAX_COLOUR_PIXELS


def _check_size(size: Size, limit: int) -> None:
    if size[0] * size[1] > limit or max(size) > MAX_SIDE:
        limits = f"{limit:,} for such a file, and {MAX_SIDE:,} on a side"
        raise ValueError(f"it has {size[0]} x {size[1]} pixels, and the limit is {limits}")


@contextmanager
def _opened_video(path: str) -> Iterator[tuple[Any, Any]]:
    import av

    # Decoders pad a frame's sides. They need their own limit since they run on opening, and the size may change.
    limit = {"max_pixels": str(MAX_FRAME_PIXELS + 2**20)}
    # Given a name, FFmpeg would follow a playlist inside the file to any other file or host.
    with (
        _reading("video", path),
        open(path, "rb") as file,
        av.open(file, "r", options=limit, container_options={"protocol_whitelist": "none"}) as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        stream.codec_context.options = limit
        if not stream.width:  # FFmpeg withholds a size that is over the limit.
            raise ValueError(f"its frames are damaged, or over the limit of {MAX_FRAME_PIXELS:,} pixels")
        _check_size((stream.width, stream.height), MAX_FRAME_PIXELS)
        yield container, stream


@contextmanager
def _reading(kind: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each decoder has errors of its own.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels"
        raise BadRowError(f"the {kind} {path!r} cannot be read: {cause or 'it is empty'}. Replace it.") from None


def _frame_as_image(frame: Any, max_pixels: int | None) -> Image.Image:
    if frame.width * frame.height > FULL_SIZE_FRAME_PIXELS:
        width, height = fit((frame.width, frame.height), None, max_pixels)
        image: Image.Image = frame.to_image(width=width, height=height, interpolation="BICUBIC")
    else:
        image = frame.to_image()
    image = image.rotate(frame.rotation, expand=True) if frame.rotation else image
    size = fit(image.size, None, max_pixels)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def _ends_with(path: str, marker: bytes | None) -> bool:
    if marker is None:
        return False
    with open(path, "rb") as file:
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker
