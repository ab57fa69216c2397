"""Images and videos as rows name them, and as files hold them."""

import base64
import http.server
import io
import os
import threading
import time

import av
import numpy as np
import pytest
from PIL import Image
from tiny import write_rows
from tiny_vision import FAMILIES, noise
from toy_models import chat, toy_tokenizer

from swift import TrainArguments
from swift.config.errors import UsageError
from swift.config.media import MediaLimits
from swift.llm.data.media import files, pixels
from swift.llm.data.media.processor import MediaProcessor
from swift.llm.data.settings import DataSettings
from swift.llm.data.store.prepare import prepare_data
from swift.llm.data.store.request import DataRequest
from swift.llm.tasks.sft import Sft


@pytest.fixture
def prepare(tmp_path, tmp_path_factory):
    """Rows in, and each as the model sees it out."""
    noise(64, 32).save(tmp_path / "a.png")

    def run(*rows, family="qwen3_vl", variables=None, max_length=10_000, **flags):
        processor = FAMILIES[family]()[1]
        processor.tokenizer.chat_template = processor.chat_template
        args = TrainArguments(model="m", dataset=write_rows(tmp_path / "rows.jsonl", rows), **flags)
        vision = MediaProcessor(processor, MediaLimits.read(variables or {}, args.max_pixels))
        store = prepare_data(
            DataRequest(
                args.settings(DataSettings),
                Sft(),
                processor.tokenizer,
                max_length,
                tmp_path_factory.mktemp("s"),
                vision=vision,
            )
        ).train
        expanded = [vision.expand(row.sequences[0]) for row in store]
        assert store.tokens.tolist() == [len(sequence.ids) for sequence in expanded]
        return expanded

    return run


@pytest.fixture
def server(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if "gone" in self.path else 200)
            self.end_headers()
            time.sleep(0.6 * ("slow" in self.path))
            self.wfile.write((tmp_path / "a.png").read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def asking(*parts):
    return chat({"content": [*parts, {"type": "text", "text": "q"}]}, "a")


def test_every_way_to_name_an_image_gives_the_same_input(prepare, server, tmp_path, monkeypatch):
    path, text = tmp_path / "a.png", base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    for folder in ("root", "cwd"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"in {folder}.png").write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path / "root"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = [str(path), "a.png", "in root.png", "in cwd.png", path.as_uri(), text, f"data:image/png;base64,{text}"]
    first, *others = prepare(
        *(chat("<image>q", "a", images=[name]) for name in (*names, f"{server}/a b.png", {"path": "a.png"})),
        chat("q", "a", images=["a.png"]),
        chat("<image>q", "a", image="a.png"),
        asking({"type": "image_url", "image_url": {"url": "a.png"}}),
        asking({"type": "image", "image": "a.png"}),
        asking({"type": "image"}) | {"images": ["a.png"]},
    )
    assert len(others) == 13
    for other in others:
        assert other == first
        assert other.per_media["pixel_values"].equal(first.per_media["pixel_values"])


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (8, 8), 100), "grey.png", (100, 100, 100)),
        (Image.new("I;16", (8, 8), 25700), "deep.png", (100, 100, 100)),
        (Image.new("RGB", (8, 8), "red").convert("P"), "palette.gif", (255, 0, 0)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "print.jpg", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "veil.png", (127, 127, 127)),
    ],
)
def test_images_of_any_mode_are_read_as_they_are_shown(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert pixels.read_image(str(tmp_path / name)).getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.webp"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.new("RGB", (64, 32), "black")
    stored.paste("white", (0, 0, 32, 32))
    stored.save(tmp_path / name, exif=exif)
    shown = pixels.read_image(str(tmp_path / name))
    assert shown.size == pixels.image_header(str(tmp_path / name)).size == (32, 64)
    assert shown.getpixel((16, 8))[0] > 200 > shown.getpixel((16, 56))[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<image>", "a", images=["gone.png"]), "there is no image 'gone.png'"),
        (chat("<image>", "a", images=["text.png"]), "its format is unknown"),
        (chat("<image>", "a", images=["cut.jpg"]), "truncated"),
        (chat("<image>", "a", images=["cut.png"]), "truncated"),
        (chat("<image>", "a", images=["pipe.png"]), "a pipe"),
        (chat("<image>", "a", images=["thin.png"]), "aspect ratio"),
        (chat("<image>", "a", images=[7]), "Give a path"),
        (chat("<image>", "a", images=["SERVER/gone.png"]), "404"),
        (chat("<image>", "a", images=["SERVER/slow.png"]), "timed out"),
        (chat("<image>", "a", images=["SERVER/large.png"]), "larger than"),
        (chat("<image><image>", "a", images=["a.png"]), 'have 2 <image> tags, and "images" has 1'),
        (chat("<image>", "a", images=["a.png", "a.png"]), 'have 1 <image> tag, and "images" has 2'),
        (chat("<image>", "a"), 'the row has no "images"'),
        (chat("<|image_pad|>", "a"), "Remove that token"),
        (chat("<video>", "a", videos=["text.png"]), "the video"),
        (chat("q", "a", audios=["a.wav"]), "audio is not supported"),
    ],
)
def test_a_bad_row_is_named_before_training(prepare, server, tmp_path, monkeypatch, row, cause):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(files.MAX_DOWNLOAD_BYTES, "image", 100)
    (tmp_path / "text.png").write_text("not an image")
    os.mkfifo(tmp_path / "pipe.png")
    noise(900, 2).save(tmp_path / "thin.png")
    for suffix, kind in {"jpg": "JPEG", "png": "PNG"}.items():
        noise(64, 64).save(whole := io.BytesIO(), kind)
        (tmp_path / f"cut.{suffix}").write_bytes(whole.getvalue()[:-500])
    if "SERVER" in str(row):
        row = row | {"images": [row["images"][0].replace("SERVER", server)]}
    with pytest.raises(UsageError, match=r"rows\.jsonl:2: ") as caught:
        prepare(chat("q", "a"), row, variables={"SWIFT_TIMEOUT": "0.3"})
    assert cause in str(caught.value)


def test_a_text_model_refuses_images_and_keeps_tags_as_text(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<image>", "a"), chat("<image>", "a", images=["a.png"])])
    with pytest.raises(UsageError, match=r"rows\.jsonl:2: the row has an image, and --model takes none"):
        prepare_data(
            DataRequest(
                TrainArguments(model="m", dataset=rows).settings(DataSettings),
                Sft(),
                toy_tokenizer("chatml"),
                99,
                tmp_path,
            )
        )


@pytest.mark.parametrize(
    ("variables", "flags", "tokens"),
    [
        ({}, {}, 8),
        ({"MAX_PIXELS": "512"}, {}, 2),
        ({"MAX_PIXELS": "9999"}, {"max_pixels": 512}, 2),
        ({"IMAGE_MAX_TOKEN_NUM": "2"}, {}, 2),
        ({"MIN_PIXELS": "8192"}, {}, 32),
    ],
)
def test_limits_set_an_images_tokens(prepare, variables, flags, tokens):
    (sequence,) = prepare(chat("<image>", "a", images=["a.png"]), variables=variables, **flags)
    assert sequence.per_token["mm_token_type_ids"].sum() == tokens


def test_max_pixels_limits_the_tiles_of_a_processor_that_cuts_them(prepare):
    row = chat("<image>", "a", images=["a.png"])
    whole, limited = (prepare(row, family="internvl", max_pixels=limit)[0] for limit in (None, 32 * 32))
    assert [len(sequence.per_media["pixel_values"]) for sequence in (whole, limited)] == [3, 1]


def test_videos_that_a_processor_cannot_take_together_are_named(prepare):
    with pytest.raises(UsageError, match=r"rows.jsonl:1: its videos have \[2, 3\] frames"):
        prepare(chat("<video><video>", "a", videos=[["a.png"] * 2, ["a.png"] * 3]), family="internvl")


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_never_cuts_an_image(prepare, side, caplog):
    row = chat("x" * 5 + "<image>", "y" * 9, images=["a.png"])
    (whole,) = prepare(row)
    outcomes = set()
    for limit in range(len(whole) - 1, 8, -2):
        caplog.clear()
        *kept, _ = prepare(row, chat("q", "a"), max_length=limit, truncation_strategy=side)
        for cut in kept:
            assert cut.ids.tolist() == whole.ids.tolist()[slice(limit) if side == "right" else slice(-limit, None)]
            assert cut.per_token["mm_token_type_ids"].sum() == 8
            outcomes.add("cut")
        if "would cut an image or a video): " in caplog.text:
            assert "rows.jsonl:1" in caplog.text
            outcomes.add("named")
        if len(outcomes) == 2:
            break
    assert outcomes == {"cut", "named"}


@pytest.mark.parametrize(("variables", "frames"), [({}, 8), ({"FPS_MAX_FRAMES": "4"}, 4), ({"FPS": "3"}, 12)])
def test_a_video_file_is_sampled_evenly(prepare, tmp_path, variables, frames):
    with av.open(str(tmp_path / "clip.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=10, width=32, height=32, pix_fmt="bgr0")
        for shade in range(40):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 6 * shade, np.uint8), "rgb24")))
        file.mux(stream.encode())
    (sequence,) = prepare(chat("<video>", "a", videos=["clip.mkv"]), variables=variables)
    assert sequence.per_media["video_grid_thw"].tolist() == [[frames // 2, 4, 4]]
    shades = sequence.per_media["pixel_values_videos"].unique() * 127.5 + 127.5
    assert shades.tolist() == pytest.approx((6 * np.linspace(0, 39, frames).round()).tolist(), abs=1)
