"""A small file with a huge area is shrunk as it is read, or refused from its header."""

import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageOps
from tiny_vision import FAMILIES, noise

from swift.config.media import MediaLimits
from swift.llm.data.bad_rows import BadRowError
from swift.llm.data.media import pixels, processor
from swift.llm.data.media_references import Media
from swift.llm.data.rows import Attachment, Sequence


def vision_of(family):
    return processor.MediaProcessor(FAMILIES[family]()[1], MediaLimits())


def expand(own, *media):
    """Also checks that the tokens which were counted from the headers are those that the processor gives."""
    text = "".join(own.spelling(item.kind) for item in media)
    ids = np.array(own.processor.tokenizer.encode(text, add_special_tokens=False))
    places = np.flatnonzero(ids == own.processor.tokenizer.convert_tokens_to_ids(own.placeholders[media[0].kind]))
    sequence = Sequence(ids, np.zeros(len(ids), bool), Attachment(text, media, (*places,), own.extra_tokens(media)))
    expanded = own.expand(sequence)
    assert len(expanded) == len(sequence)
    return expanded.per_media


def write_video(path, side):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", rate=2, width=side, height=side, pix_fmt="bgr0")
        for _ in range(4):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (side, side), "red"))))
        file.mux(stream.encode())
    return str(path)


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_the_processor_gets_a_huge_image_near_the_size_that_it_keeps(tmp_path, family):
    Image.new("1", (6000, 6000), 1).save(tmp_path / "a.png")
    own, media = vision_of(family), Media("image", (str(tmp_path / "a.png"),))
    assert max(own.image(media).size) < 3000
    huge = expand(own, media)["pixel_values"]
    Image.new("1", (600, 600), 1).save(tmp_path / "a.png")
    assert huge.equal(expand(own, media)["pixel_values"])


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tiff", "a.webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_bands_change_no_pixel_and_a_huge_image_keeps_its_look(tmp_path, monkeypatch, name, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    noise(3, 2).resize((403, 301)).save(path := str(tmp_path / name), exif=exif)
    with Image.open(path) as stored:
        shown = ImageOps.exif_transpose(stored).convert("RGB")
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 5000)
    assert np.array_equal(pixels.read_image(path), shown)
    assert pixels.image_header(path).size == shown.size
    monkeypatch.setattr(pixels, "FULL_SIZE_PIXELS", 5000)
    small = pixels.read_image(path, lambda size: pixels.fit(size, None, 5000))
    assert small.size == pixels.fit(shown.size, None, 5000)
    assert np.abs(np.array(small, int) - shown.resize(small.size)).mean() < 2


@pytest.mark.parametrize(
    ("mode", "size", "limit"),
    [
        ("RGBA", (8000, 8000), "52,000,000"),
        ("1", (13_000, 13_000), "150,000,000"),
        ("1", (50_000, 50_000), "150,000,000"),
        ("1", (1, 200_000), "100,000 on a side"),
    ],
)
def test_an_image_over_its_limit_is_refused_from_its_header(tmp_path, mode, size, limit):
    Image.new(mode, (1, 1)).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(BadRowError, match=limit):
        pixels.image_header(str(path))


def test_a_thin_image_that_a_processor_would_enlarge_is_refused(tmp_path):
    Image.new("1", (1, 90_000)).save(tmp_path / "a.png")
    with pytest.raises(BadRowError, match="aspect ratio over 200"):
        vision_of("llava").extra_tokens((Media("image", (str(tmp_path / "a.png"),)),))


def test_many_images_in_a_row_are_cut_early_or_refused(tmp_path, monkeypatch):
    noise(500, 410).save(tmp_path / "a.png")
    own, media = vision_of("qwen3_vl"), [Media("image", (str(tmp_path / "a.png"),))] * 3
    whole = expand(own, *media)["pixel_values"]
    monkeypatch.setattr(pixels, "FULL_SIZE_PIXELS", 300_000)
    monkeypatch.setattr(processor, "_MAX_ROW_PIXELS", 300_000)
    assert expand(own, *media)["pixel_values"].equal(whole)
    with pytest.raises(BadRowError, match="its images have 615,000 pixels"):
        expand(vision_of("llava"), *media)


def test_huge_frames_are_shrunk_or_refused(tmp_path, monkeypatch):
    own, media = vision_of("qwen3_vl"), Media("video", (write_video(tmp_path / "a.mkv", 256),))
    monkeypatch.setattr(pixels, "FULL_SIZE_FRAME_PIXELS", 200**2)
    monkeypatch.setattr(processor, "_HUGE_FRAME_PIXELS", 64**2)
    assert expand(own, media)["video_grid_thw"].tolist() == [[2, 8, 8]]
    monkeypatch.setattr(processor, "_VIDEO_PIXELS", 4 * 48**2)
    assert expand(own, media)["video_grid_thw"].tolist() == [[2, 6, 6]]
    monkeypatch.setattr(pixels, "MAX_FRAME_PIXELS", 200**2)
    with pytest.raises(BadRowError, match="256 x 256 pixels, and the limit is 40,000"):
        own.extra_tokens((media,))
