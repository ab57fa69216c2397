"""A model's processor: what an image or a video costs in tokens, and the tensors that stand for it."""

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
_HUGE_IMAGE_PIXELS = 2**23  # What is kept of a huge image. A processor that cuts tiles uses less.
_HUGE_FRAME_PIXELS = 1920 * 1080
_VIDEO_PIXELS = 128_000_000  # In all the sampled frames.
_MAX_ROW_PIXELS = 300_000_000
_MAX_ASPECT_RATIO = 200
_ONE_TOKENIZER_USER = threading.Lock()  # Each call sets options on the tokenizer that all threads share.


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
        self._limit_processor()

    @cached_property
    def placeholders(self) -> dict[MediaKind, str]:
        """The token that stands for each kind of media that the processor takes."""
        kinds: list[MediaKind] = ["image", "video"] if hasattr(self.processor, "video_processor") else ["image"]
        return {kind: str(token) for kind in kinds if (token := getattr(self.processor, f"{kind}_token", None))}

    @property
    def settings(self) -> dict[str, Any]:
        """What another program's processor must be told, to cut images as this one does."""
        own = self.processor.image_processor
        if self.counts_tokens_by_area:
            return {"min_pixels": own.size["shortest_edge"], "max_pixels": own.size["longest_edge"]}
        if getattr(own, "max_image_size", None):
            return {"size": {"longest_edge": own.size["longest_edge"]}}
        return {"max_patches": own.max_patches} if getattr(own, "max_patches", None) else {}

    def spelling(self, kind: MediaKind) -> str:
        """What to write for a template that knows only text."""
        start, end = (getattr(self.processor, f"vision_{edge}_token", "") for edge in ("start", "end"))
        return f"{start}{self.placeholders[kind]}{end}"

    def extra_tokens(self, media: tuple[Media, ...]) -> int:
        """By how many tokens their placeholders will grow. This checks the files, and reads only their headers."""
        headed = [(item, self._header(item)) for item in media]
        lengths = {len(self._sample(item, header)) for item, header in headed if item.kind == "video"}
        if len(lengths) > 1 and not self._has_time_axis:
            raise BadRowError(f"its videos have {sorted(lengths)} frames, and the processor needs equal numbers.")
        self._check_sizes([self._image_size(header.size) for item, header in headed if item.kind == "image"])
        return sum(self._extra_tokens_of(item, header) for item, header in headed)

    def _check_sizes(self, sizes: list[pixels.Size]) -> None:
        own = getattr(self.processor.image_processor, "size", None)
        if own and own.get("shortest_edge") and not own.get("longest_edge"):  # Nothing would bound the longer side.
            for width, height in sizes:
                if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
                    raise BadRowError(
                        f"a {width} x {height} image has an aspect ratio over {_MAX_ASPECT_RATIO}. Crop it."
                    )
        if not self.counts_tokens_by_area and (total := sum(map(math.prod, sizes))) > _MAX_ROW_PIXELS:
            raise BadRowError(
                f"its images have {total:,} pixels, and the limit is {_MAX_ROW_PIXELS:,}. Set --max_pixels."
            )

    def _extra_tokens_of(self, media: Media, header: pixels.MediaInfo) -> int:
        if media.kind == "image":
            return self._extra_tokens_of_image(self._image_size(header.size))
        indices = self._sample(media, header)
        size = pixels.fit(header.size, None, self._frame_area(header, len(indices)))
        if (key := (size, len(indices))) not in self._extra_tokens:
            clip = _clip([_white_image(size)] * len(indices), header, indices)
            self._extra_tokens[key] = self._count(self.spelling("video"), [], [clip])
        return self._extra_tokens[key]

    def expand(self, sequence: Sequence) -> Sequence:
        """Decodes the sequence's media, and gives it the tokens that the processor does."""
        if (attached := sequence.attachment) is None:
            return sequence
        images: list[Image.Image] = []
        for media in (media for media in attached.media if media.kind == "image"):
            # Cutting takes a second pass, which is worth it once the row's images fill much memory.
            is_crowded = sum(math.prod(image.size) for image in images) > pixels.FULL_SIZE_PIXELS
            images.append(self.image_as_cut(media) if is_crowded else self.image(media))
        clips = [self._video(media) for media in attached.media if media.kind == "video"]
        outputs = self._process(attached.text, images, clips)
        ids = outputs.pop("input_ids")[0].numpy().astype(np.int32)
        ids = np.concatenate([ids, sequence.ids[len(sequence.ids) - attached.tail :]])
        kept = slice(attached.cut[0], len(ids) - attached.cut[1])
        per_token = [name for name, value in outputs.items() if name.endswith("type_ids")]
        return Expanded(
            ids[kept],
            align(sequence, ids)[kept],
            per_token={name: np.pad(outputs.pop(name)[0].numpy(), (0, attached.tail))[kept] for name in per_token},
            per_media=outputs,
        )

    def _process(self, text: str, images: list[Image.Image], clips: list[_Clip]) -> dict[str, Any]:
        import torch

        inputs: dict[str, Any] = {"images": [images]} if images else {}
        if clips:
            options = {"do_sample_frames": False, "video_metadata": [dict(clip.metadata) for clip in clips]}
            inputs |= {"videos": [np.array(clip.frames) for clip in clips], "videos_kwargs": options}
        try:
            with _ONE_TOKENIZER_USER:
                outputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **inputs)
        except Exception as error:  # Such as an image too thin for its patches.
            raise BadRowError(f"the model's processor refuses the row's media: {str(error)[:300]}") from None
        return {name: value for name, value in outputs.items() if torch.is_tensor(value) and name != "attention_mask"}

    def _count(self, text: str, images: list[Image.Image], clips: list[_Clip]) -> int:
        before = len(self.processor.tokenizer.encode(text, add_special_tokens=False))
        return int(self._process(text, images, clips)["input_ids"].shape[1]) - before

    def _extra_tokens_of_image(self, size: tuple[int, int]) -> int:
        """A blank image is processed once for each count that the processor predicts, which omits its markers."""
        key: Hashable = size
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            predicted = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]])
            key = int(predicted["num_image_tokens"][0]), size[0] > size[1], None
        if key not in self._extra_tokens:
            self._extra_tokens[key] = self._count(self.spelling("image"), [_white_image(size)], [])
        return self._extra_tokens[key]

    @cached_property
    def _pixels_per_token(self) -> int | None:
        """Known for the processors that keep an image's shape, and whose `size` is then a range of areas."""
        own = self.processor.image_processor
        patch, merge, size = (getattr(own, name, None) for name in ("patch_size", "merge_size", "size"))
        by_area = size and size.get("shortest_edge") and size.get("longest_edge")
        return (patch * merge) ** 2 if by_area and isinstance(patch, int) and isinstance(merge, int) else None

    @property
    def counts_tokens_by_area(self) -> bool:
        return self._pixels_per_token is not None

    def _limit_processor(self) -> None:
        """Left alone, it would scale a shrunk image up again. Checkpoints hold it, so inference gets the limits too."""
        own = self.processor.image_processor
        least, most = self.limits.min_pixels, self._cap(self.limits.max_pixels, self.limits.image_tokens)
        if self.counts_tokens_by_area and (least or most):
            most = most or max(own.size["longest_edge"], least or 0)
            own.size = type(own.size)(shortest_edge=min(least or own.size["shortest_edge"], most), longest_edge=most)
        elif most and (tile := getattr(own, "max_image_size", None)):
            side = max(1, math.isqrt(most) // tile["longest_edge"]) * tile["longest_edge"]
            own.size = type(own.size)(longest_edge=min(side, own.size["longest_edge"]))
        elif most and getattr(own, "max_patches", None) and own.size.get("height"):
            own.max_patches = min(own.max_patches, max(1, most // (own.size["height"] * own.size["width"])))

    @cached_property
    def _frame_pixels(self) -> int | None:
        return self._cap(self.limits.frame_pixels, self.limits.frame_tokens)

    def _cap(self, area: int | None, tokens: int | None) -> int | None:
        return min(filter(None, [area, (tokens or 0) * (self._pixels_per_token or 0)]), default=None)

    def _image_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size at which the processor gets an image. Its copies of a huge one would take gigabytes."""
        is_huge = math.prod(size) > pixels.FULL_SIZE_PIXELS
        if not self.counts_tokens_by_area:
            most = self.limits.max_pixels or (_HUGE_IMAGE_PIXELS if is_huge else None)
            return pixels.fit(size, self.limits.min_pixels, most)
        seen = self.processor.image_processor.size["longest_edge"]
        return pixels.fit(size, None, max(seen * 5 // 4, min(seen * 16, _HUGE_IMAGE_PIXELS))) if is_huge else size

    def _frame_area(self, header: pixels.MediaInfo, frames: int) -> int:
        """The largest area at which the processor gets a video's frames."""
        is_huge = math.prod(header.size) > pixels.FULL_SIZE_FRAME_PIXELS
        usual = _HUGE_FRAME_PIXELS if is_huge else pixels.FULL_SIZE_FRAME_PIXELS
        return min(self._frame_pixels or usual, _VIDEO_PIXELS // frames)

    def _header(self, media: Media) -> pixels.MediaInfo:
        if not media.sources:
            return pixels.MediaInfo(min(_DUMMY_SIZES, key=self._extra_tokens_of_image), 2, self.limits.fps)
        if media.kind == "video" and not media.in_frames:
            return pixels.video_header(media.sources[0])
        headers = [pixels.image_header(path) for path in media.sources]
        return pixels.MediaInfo(headers[0].size, len(headers), self.limits.fps)

    def image(self, media: Media) -> Image.Image:
        if media.sources:
            return pixels.read_image(media.sources[0], self._image_size)
        return _white_image(self._image_size(self._header(media).size))

    def image_as_cut(self, media: Media) -> Image.Image:
        """Also shrunk as the processor would shrink it, which then has nothing left to do to its pixels."""
        from torchvision.transforms import v2

        image, own = self.image(media), self.processor.image_processor
        if not self.counts_tokens_by_area or image.width * image.height <= own.size["longest_edge"]:
            return image
        size = (own([image], return_tensors="pt")["image_grid_thw"][0, 1:] * own.patch_size).tolist()
        shrunk = v2.functional.resize(v2.functional.pil_to_tensor(image), size, v2.InterpolationMode.BICUBIC)
        return Image.fromarray(shrunk.permute(1, 2, 0).numpy())

    def _video(self, media: Media) -> _Clip:
        header = self._header(media)
        indices = self._sample(media, header)
        size = pixels.fit(header.size, None, area := self._frame_area(header, len(indices)))
        if not media.sources:
            frames = [_white_image(size)] * len(indices)
        elif media.in_frames:
            frames = [pixels.read_image(media.sources[index], lambda _: size) for index in indices]
        else:
            frames = pixels.read_frames(media.sources[0], indices, area)
        return _clip([frame.resize(size) for frame in frames], header, indices)

    @property
    def _has_time_axis(self) -> bool:
        """Without one, each frame costs about as much as an image."""
        return hasattr(self.processor.video_processor, "temporal_patch_size")

    @cached_property
    def _stacks_videos(self) -> bool:
        """Whether the model takes all videos of a batch as one tensor, so that they must be equally long."""
        clip = _clip([_white_image(_DUMMY_SIZES[0])] * 2, pixels.MediaInfo(_DUMMY_SIZES[0], 2), [0, 1])
        return "pixel_values_videos" in self._process(self.spelling("video"), [], [clip])

    def _sample(self, media: Media, header: pixels.MediaInfo) -> list[int]:
        """Evenly spaced frames: all of a list, and FPS a second of a file."""
        own = self.processor.video_processor
        count, is_file = header.frames, bool(media.sources) and not media.in_frames
        if not self._has_time_axis and (is_file or self._stacks_videos):
            count = getattr(own, "num_frames", None) or _FRAMES_WITHOUT_GRID
        elif is_file:
            count = min(count, max(int(count / header.fps * self.limits.fps), getattr(own, "min_frames", None) or 1))
        count = max(min(count, self.limits.max_frames), getattr(own, "temporal_patch_size", 1))
        return [round(place) for place in np.linspace(0, header.frames - 1, count).tolist()]


def _white_image(size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size, "white")  # Not grey: some models take an image that normalises to 0 for padding.


def _clip(frames: list[Image.Image], header: pixels.MediaInfo, indices: list[int]) -> _Clip:
    return _Clip(frames, {"total_num_frames": header.frames, "fps": header.fps, "frames_indices": indices})
