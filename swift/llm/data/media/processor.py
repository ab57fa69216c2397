"""Wraps a model's processor, to count the tokens of images and videos and to make their tensors."""

import math
import threading
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from swift.config.media import MediaLimits
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.media import pixels
from swift.llm.data.media.labels import align
from swift.llm.data.media_references import Media, MediaKind
from swift.llm.data.rows import Expanded, Sequence

_DUMMY_SIZES = ((64, 64), (128, 32))  # Some processors tile a square less, and others a strip.
_FRAMES_WITHOUT_GRID = 8
_HUGE_IMAGE_PIXELS = 2**23  # A huge image is reduced to this area. A processor that tiles uses less.
_HUGE_FRAME_PIXELS = 1920 * 1080
_VIDEO_PIXELS = 128_000_000  # This limits the total area of a video's sampled frames.
_MAX_ROW_PIXELS = 300_000_000
_MAX_ASPECT_RATIO = 200
_TOKENIZER_LOCK = threading.Lock()  # Each call sets options on the tokenizer that all threads share.


@dataclass(frozen=True)
class _Clip:
    frames: list[Image.Image]
    metadata: Mapping[str, Any]


@dataclass
class MediaProcessor:
    processor: Any
    limits: MediaLimits
    _extra_tokens: dict[Hashable, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Stops the processor from enlarging a shrunk image again. Checkpoints save it, so inference agrees."""
        own = self.processor.image_processor
        smallest, largest = self.limits.min_pixels, self._cap(self.limits.max_pixels, self.limits.image_tokens)
        if self.counts_tokens_by_area and (smallest or largest):
            largest = largest or max(own.size["longest_edge"], smallest or 0)
            smallest = min(smallest or own.size["shortest_edge"], largest)
            own.size = type(own.size)(shortest_edge=smallest, longest_edge=largest)
        elif largest and (tile := getattr(own, "max_image_size", None)):
            side = max(1, math.isqrt(largest) // tile["longest_edge"]) * tile["longest_edge"]
            own.size = type(own.size)(longest_edge=min(side, own.size["longest_edge"]))
        elif largest and getattr(own, "max_patches", None) and own.size.get("height"):
            own.max_patches = min(own.max_patches, max(1, largest // (own.size["height"] * own.size["width"])))

    @cached_property
    def placeholders(self) -> dict[MediaKind, str]:
        """Maps each kind of media that the processor takes to its placeholder token."""
        kinds: list[MediaKind] = ["image", "video"] if hasattr(self.processor, "video_processor") else ["image"]
        return {kind: str(token) for kind in kinds if (token := getattr(self.processor, f"{kind}_token", None))}

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the options with which another program's processor resizes images as this one does."""
        own = self.processor.image_processor
        if self.counts_tokens_by_area:
            return {"min_pixels": own.size["shortest_edge"], "max_pixels": own.size["longest_edge"]}
        if getattr(own, "max_image_size", None):
            return {"size": {"longest_edge": own.size["longest_edge"]}}
        return {"max_patches": own.max_patches} if getattr(own, "max_patches", None) else {}

    def spelling(self, kind: MediaKind) -> str:
        """Returns the placeholder with its markers, for a chat template that takes only text."""
        start, end = (getattr(self.processor, f"vision_{edge}_token", "") for edge in ("start", "end"))
        return f"{start}{self.placeholders[kind]}{end}"

    def extra_tokens(self, media: tuple[Media, ...]) -> int:
        """Counts the tokens that expanding the placeholders will add. It reads only the files' headers."""
        infos = [(item, self._info(item)) for item in media]
        lengths = {len(self._sample(item, info)) for item, info in infos if item.kind == "video"}
        if len(lengths) > 1 and not self._has_time_axis:
            raise BadRowError(f"its videos have {sorted(lengths)} frames, and the processor needs equal numbers.")
        self._check_sizes([self._image_size(info.size) for item, info in infos if item.kind == "image"])
        return sum(self._extra_tokens_of(item, info) for item, info in infos)

    def _check_sizes(self, sizes: list[pixels.Size]) -> None:
        own = getattr(self.processor.image_processor, "size", None)
        has_no_longest_edge = own and own.get("shortest_edge") and not own.get("longest_edge")
        for width, height in sizes:
            if has_no_longest_edge and max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
                raise BadRowError(f"a {width} x {height} image has an aspect ratio over {_MAX_ASPECT_RATIO}. Crop it.")
        if not self.counts_tokens_by_area and (total := sum(map(math.prod, sizes))) > _MAX_ROW_PIXELS:
            raise BadRowError(f"its images have {total:,} pixels; the limit is {_MAX_ROW_PIXELS:,}. Set --max_pixels.")

    def _extra_tokens_of(self, media: Media, info: pixels.MediaInfo) -> int:
        if media.kind == "image":
            return self._extra_tokens_of_image(self._image_size(info.size))
        indices = self._sample(media, info)
        size = pixels.fit(info.size, None, self._frame_area(info, len(indices)))
        if (key := (size, len(indices))) not in self._extra_tokens:
            clip = _clip([_white_image(size)] * len(indices), info, indices)
            self._extra_tokens[key] = self._count(self.spelling("video"), [], [clip])
        return self._extra_tokens[key]

    def expand(self, sequence: Sequence, decoded: dict[tuple[Media, ...], Any] | None = None) -> Sequence:
        """Decodes the sequence's media, and expands its placeholders as the processor does.

        Calls that are given the same `decoded` decode the same media only once.
        """
        if (attached := sequence.attachment) is None:
            return sequence
        decoded = {} if decoded is None else decoded
        if attached.media not in decoded:
            decoded[attached.media] = self._decode(attached.media)
        outputs = self._process(attached.text, *decoded[attached.media])
        ids = outputs.pop("input_ids")[0].numpy().astype(np.int32)
        of_text = slice(len(ids) - attached.replaced)
        ids = np.concatenate([ids[of_text], sequence.ids[len(sequence.ids) - attached.tail :]])
        kept = slice(attached.cut[0], len(ids) - attached.cut[1])
        names = [name for name in outputs if name.endswith("type_ids")]
        per_token = {name: np.pad(outputs.pop(name)[0, of_text].numpy(), (0, attached.tail))[kept] for name in names}
        return Expanded.weighted(
            ids[kept], align(sequence, ids)[kept], per_token=per_token, per_media=outputs, original=sequence
        )

    def _decode(self, items: tuple[Media, ...]) -> tuple[list[Image.Image], list[_Clip]]:
        images: list[Image.Image] = []
        for media in (media for media in items if media.kind == "image"):
            # Shrinking early takes a second pass, which pays once the row's images fill much memory.
            is_crowded = sum(math.prod(image.size) for image in images) > pixels.FULL_SIZE_PIXELS
            images.append(self.image_as_cut(media) if is_crowded else self.image(media))
        return images, [self._video(media) for media in items if media.kind == "video"]

    def _process(self, text: str, images: list[Image.Image], clips: list[_Clip]) -> dict[str, Any]:
        import torch

        inputs: dict[str, Any] = {"images": [images]} if images else {}
        if clips:
            options = {"do_sample_frames": False, "video_metadata": [dict(clip.metadata) for clip in clips]}
            inputs |= {"videos": [np.array(clip.frames) for clip in clips], "videos_kwargs": options}
        try:
            with _TOKENIZER_LOCK:
                outputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **inputs)
        except Exception as error:  # An image may be too thin for its patches, for example.
            raise BadRowError(f"the model's processor refuses the row's media: {str(error)[:300]}") from None
        return {name: value for name, value in outputs.items() if torch.is_tensor(value) and name != "attention_mask"}

    def _count(self, text: str, images: list[Image.Image], clips: list[_Clip]) -> int:
        before = len(self.processor.tokenizer.encode(text, add_special_tokens=False))
        return int(self._process(text, images, clips)["input_ids"].shape[1]) - before

    def _extra_tokens_of_image(self, size: pixels.Size) -> int:
        """The processor's prediction omits markers, so a dummy image is processed for each predicted count."""
        key: Hashable = size
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            predicted = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]])
            key = int(predicted["num_image_tokens"][0]), size[0] > size[1], None
        if key not in self._extra_tokens:
            self._extra_tokens[key] = self._count(self.spelling("image"), [_white_image(size)], [])
        return self._extra_tokens[key]

    @cached_property
    def _pixels_per_token(self) -> int | None:
        """This is known for processors that keep the aspect ratio, whose `size` is a range of areas."""
        own = self.processor.image_processor
        patch, merge, size = (getattr(own, name, None) for name in ("patch_size", "merge_size", "size"))
        by_area = size and size.get("shortest_edge") and size.get("longest_edge")
        return (patch * merge) ** 2 if by_area and isinstance(patch, int) and isinstance(merge, int) else None

    @property
    def counts_tokens_by_area(self) -> bool:
        return self._pixels_per_token is not None

    def _cap(self, area: int | None, tokens: int | None) -> int | None:
        return min(filter(None, [area, (tokens or 0) * (self._pixels_per_token or 0)]), default=None)

    def _image_size(self, size: pixels.Size) -> pixels.Size:
        """Returns the size at which the processor gets an image. Its copies of a huge one would take gigabytes."""
        is_huge = math.prod(size) > pixels.FULL_SIZE_PIXELS
        if not self.counts_tokens_by_area:
            largest = self.limits.max_pixels or (_HUGE_IMAGE_PIXELS if is_huge else None)
            return pixels.fit(size, self.limits.min_pixels, largest)
        seen = self.processor.image_processor.size["longest_edge"]
        return pixels.fit(size, None, max(seen * 5 // 4, min(seen * 16, _HUGE_IMAGE_PIXELS))) if is_huge else size

    def _frame_area(self, info: pixels.MediaInfo, frames: int) -> int:
        """Returns the largest area at which the processor gets a video's frames."""
        is_huge = math.prod(info.size) > pixels.FULL_SIZE_FRAME_PIXELS
        usual = _HUGE_FRAME_PIXELS if is_huge else pixels.FULL_SIZE_FRAME_PIXELS
        return min(self._cap(self.limits.frame_pixels, self.limits.frame_tokens) or usual, _VIDEO_PIXELS // frames)

    def _info(self, media: Media) -> pixels.MediaInfo:
        if not media.sources:
            return pixels.MediaInfo(min(_DUMMY_SIZES, key=self._extra_tokens_of_image), 2, self.limits.fps)
        if media.kind == "video" and not media.in_frames:
            return pixels.video_header(media.sources[0])
        headers = [pixels.image_header(path) for path in media.sources]
        return pixels.MediaInfo(headers[0].size, len(headers), self.limits.fps)

    def image(self, media: Media) -> Image.Image:
        if media.sources:
            return pixels.read_image(media.sources[0], self._image_size)
        return _white_image(self._image_size(self._info(media).size))

    def image_as_cut(self, media: Media) -> Image.Image:
        """Shrinks the image as the processor would, which then leaves its pixels unchanged."""
        from torchvision.transforms import v2

        image, own = self.image(media), self.processor.image_processor
        if not self.counts_tokens_by_area or image.width * image.height <= own.size["longest_edge"]:
            return image
        size = (own([image], return_tensors="pt")["image_grid_thw"][0, 1:] * own.patch_size).tolist()
        shrunk = v2.functional.resize(v2.functional.pil_to_tensor(image), size, v2.InterpolationMode.BICUBIC)
        return Image.fromarray(shrunk.permute(1, 2, 0).numpy())

    def _video(self, media: Media) -> _Clip:
        info = self._info(media)
        indices = self._sample(media, info)
        size = pixels.fit(info.size, None, area := self._frame_area(info, len(indices)))
        if not media.sources:
            frames = [_white_image(size)] * len(indices)
        elif media.in_frames:
            frames = [pixels.read_image(media.sources[index], lambda _: size) for index in indices]
        else:
            frames = pixels.read_frames(media.sources[0], indices, area)
        return _clip([frame.resize(size) for frame in frames], info, indices)

    @property
    def _has_time_axis(self) -> bool:
        """Without a time axis, each frame costs about as many tokens as an image."""
        return hasattr(self.processor.video_processor, "temporal_patch_size")

    @cached_property
    def _stacks_videos(self) -> bool:
        """Tells whether a batch's videos form one tensor, and so need equal numbers of frames."""
        clip = _clip([_white_image(_DUMMY_SIZES[0])] * 2, pixels.MediaInfo(_DUMMY_SIZES[0], 2), [0, 1])
        return "pixel_values_videos" in self._process(self.spelling("video"), [], [clip])

    def _sample(self, media: Media, info: pixels.MediaInfo) -> list[int]:
        """Picks evenly spaced frames: all of a list of frames, or FPS per second of a file."""
        own = self.processor.video_processor
        count, is_file = info.frames, bool(media.sources) and not media.in_frames
        if not self._has_time_axis and (is_file or self._stacks_videos):
            count = getattr(own, "num_frames", None) or _FRAMES_WITHOUT_GRID
        elif is_file:
            count = min(count, max(int(count / info.fps * self.limits.fps), getattr(own, "min_frames", None) or 1))
        count = max(min(count, self.limits.max_frames), getattr(own, "temporal_patch_size", 1))
        return [round(place) for place in np.linspace(0, info.frames - 1, count).tolist()]


def _white_image(size: pixels.Size) -> Image.Image:
    return Image.new("RGB", size, "white")  # Grey normalises to 0, which some models take for padding.


def _clip(frames: list[Image.Image], info: pixels.MediaInfo, indices: list[int]) -> _Clip:
    return _Clip(frames, {"total_num_frames": info.frames, "fps": info.fps, "frames_indices": indices})
