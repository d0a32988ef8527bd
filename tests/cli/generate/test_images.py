"""Image files and URLs, through the command, on a tiny model."""

import base64
import http.server
import io
import os
import struct
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import Image
from prelayer.engine.inputs import decoding, sources
from support.chats import asking, own_answer
from transformers import AutoModelForImageTextToText, AutoProcessor

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data):
    decoding.start_request()
    return np.asarray(decoding.image(io.BytesIO(data)))


@pytest.fixture(scope="module")
def expect(tiny_llava):
    model, processor = (kind.from_pretrained(tiny_llava) for kind in (AutoModelForImageTextToText, AutoProcessor))
    return lambda *images, **options: own_answer(
        model, processor, asking(*({"type": "image", "image": image} for image in images)), **options
    )


def test_every_way_to_name_an_image(serve, tmp_path, expect):
    (path := tmp_path / "a b.png").write_bytes(encoded(NOISE))
    NOISE.rotate(180).save(tmp_path / "other.png")
    data = "data:image/png;base64," + base64.b64encode(encoded(NOISE)).decode()
    parts = [
        *({"type": "image", key: "a b.png"} for key in ("image", "url", "path")),
        *(
            {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
            for url in (path.as_uri(), data, str(path))
        ),
        {"type": "image_url", "image_url": "file:a%20b.png"},
    ]
    lines = [
        *map(asking, parts),
        asking("other.png", "a b.png"),
        asking(path, mm_processor_kwargs={"do_normalize": False}),
    ]
    status, answers, _ = serve(lines)
    expected = [expect(NOISE), expect(NOISE.rotate(180), NOISE), expect(NOISE, do_normalize=False)]
    assert len(set(map(tuple, expected))) == 3
    assert (status, [answer["token_ids"] for answer in answers]) == (0, expected[:1] * len(parts) + expected[1:])
    assert answers[0]["prompt_tokens"] == 1 + 16 + 2 + 1


@pytest.mark.parametrize("orientation, turns", [(1, 0), (3, 2), (6, 3), (8, 1)])
def test_a_phone_photo_is_turned_upright(orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = decoded(encoded(NOISE, "JPEG"))
    assert np.array_equal(decoded(encoded(NOISE, "JPEG", exif=exif)), np.rot90(stored, turns))


def test_grey_palette_and_transparent_images():
    def pixel(image, kind="PNG", **options):
        return decoded(encoded(image, kind, **options))[0, 0].tolist()

    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    assert pixel(Image.new("L", (2, 2), 77)) == [77] * 3
    assert pixel(Image.new("1", (2, 2), 1)) == [255] * 3
    assert pixel(Image.new("I;16", (2, 2), 77 * 257)) == [77] * 3
    assert pixel(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF") == [0, 255, 255]
    assert pixel(palette) == pixel(palette, "GIF") == [10, 20, 30]
    assert pixel(palette, transparency=1) == pixel(Image.new("LA", (2, 2), (0, 0))) == [255] * 3  # as on a page
    assert pixel(Image.new("RGBA", (2, 2), (0, 100, 255, 51))) == [204, 224, 255]


def png_claiming(width, height):
    data = bytearray(encoded(NOISE))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_fails_alone_by_name(serve, tmp_path, expect, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_REQUEST_PIXELS", 2 * 40 * 56)
    files = {
        "cut.png": (encoded(NOISE)[:3000], "truncated"),
        "cut.jpg": (encoded(NOISE, "JPEG")[:1500], "truncated"),
        "empty.png": (b"", "none of JPEG, PNG"),
        "page.png": (b"<html>", "none of JPEG, PNG"),
        "wide.png": (png_claiming(8193, 8192), "8193 x 8192 pixels, over the limit of 67108864"),
        "vast.png": (png_claiming(10**5, 10**5), "more than the limit of 67108864 pixels"),
        "heavy.png": (b"", "larger than the limit of 256 MiB"),
        "good.png": (encoded(NOISE), None),
    }
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    os.truncate(tmp_path / "heavy.png", 2**28 + 1)
    os.mkfifo(tmp_path / "pipe.png")
    reasons = {name: reason for name, (_, reason) in files.items() if reason}
    reasons |= {"missing.png": "No such file", "pipe.png": "not a file", "s3://a/b.png": "its scheme is s3"}
    others = {
        "over the limit of 4480": asking(*["good.png"] * 3),
        "mm_processor_kwargs has 'do_splitting'; this model's are": asking(
            "good.png", mm_processor_kwargs={"do_splitting": 1}
        ),
        "has video parts, but LlavaProcessor reads none": asking({"type": "video", "path": "good.png"}),
    }
    status, (*failed, good), _ = serve([*map(asking, reasons), *others.values(), asking("good.png")])
    for (name, reason), answer in zip(reasons.items(), failed, strict=False):
        assert f"image {name!r} cannot be read: " in answer["error"]
        assert reason in answer["error"]
    for reason, answer in zip(others, failed[len(reasons) :], strict=True):
        assert reason in answer["error"]
    assert (status, good["token_ids"]) == (1, expect(NOISE))


@pytest.fixture
def server(monkeypatch):
    """On loopback. Gives its address and the paths that it was asked for."""
    asked, data = [], encoded(NOISE)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/gone": 404, "/moved": 302}.get(self.path, 200))
            self.send_header("Location", "/good")
            if length := {"/good": len(data), "/cut": len(data) + 1, "/declared": 2**28 + 1}.get(self.path):
                self.send_header("Content-Length", length)
            self.end_headers()
            for _ in range(40 if self.path == "/slow" else 0):
                self.wfile.write(b"x")
                time.sleep(0.1)
            self.wfile.write(data * 4 if self.path == "/long" else data)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.handle_error = lambda *_: None
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_remote_images_need_the_flag_and_keep_to_limits(serve, server, expect, monkeypatch):
    address, asked = server
    assert "needs --allow-remote-media" in serve([asking(f"{address}/good")])[1][0]["error"]
    assert not asked
    monkeypatch.setattr(sources, "MAX_FETCH_SECONDS", 2.0)
    monkeypatch.setattr(sources, "MAX_FETCH_BYTES", 2 * len(encoded(NOISE)))
    reasons = {
        "slow": "limit of 2 seconds",
        "gone": "404",
        "cut": "without sending complete message body",
        "declared": "larger",
        "long": "larger",
    }
    _, (*failed, good, moved), _ = serve(
        [asking(f"{address}/{p}") for p in [*reasons, "good", "moved"]], "--allow-remote-media"
    )
    for (path, reason), answer in zip(reasons.items(), failed, strict=True):
        assert f"/{path}' cannot be read" in answer["error"]
        assert reason in answer["error"]
    assert good["token_ids"] == moved["token_ids"] == expect(NOISE)
