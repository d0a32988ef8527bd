"""Image files and URLs, through the command, on a tiny model."""

import base64
import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from prelayer.engine.inputs import images, limits, pages
from support.chats import asking, own_answer
from transformers import AutoModelForImageTextToText, AutoProcessor

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data):
    limits.start_request()
    (image,) = pages.read_pages(io.BytesIO(data))
    return np.asarray(image)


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


UPRIGHT = {  # by EXIF's definition
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 3),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", UPRIGHT)
def test_a_phone_photo_is_turned_upright(kind, orientation):
    stored = np.asarray(Image.open(io.BytesIO(encoded(NOISE, kind))))
    assert np.array_equal(decoded(encoded(NOISE, kind, exif=oriented(orientation))), UPRIGHT[orientation](stored))


def png_of_48_bits(values):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def tiff_of_48_bits(values):
    height, width = values.shape[:2]
    tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 279: values.size * 2}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + values.size * 2)
    return start + values.astype("<u2").tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_the_bits_that_a_file_uses_fill_the_range(bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (9, 11, 3))
    expected, grey = values >> (bits - 8), values[..., 0]
    for dtype, kind in [("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF"), ("i4", "TIFF")]:
        assert np.array_equal(decoded(encoded(Image.fromarray(grey.astype(dtype)), kind)), expected[..., [0, 0, 0]])
    assert np.array_equal(decoded(png_of_48_bits(values)), expected)
    assert np.array_equal(decoded(tiff_of_48_bits(values)), expected)


def test_a_dark_image_that_was_widened_to_16_bits_stays_dark():
    grey = np.arange(12, dtype=np.uint16).reshape(3, 4)
    assert np.array_equal(decoded(encoded(Image.fromarray(grey * 257)))[..., 0], grey)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")  # its red is sRGB's blue


@pytest.mark.parametrize(
    "kind, mode", [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("TIFF", "RGB")]
)
def test_a_colour_profile_is_applied(kind, mode):
    image = NOISE.convert(mode)
    stored = np.asarray(Image.open(io.BytesIO(encoded(image, kind))).convert("RGB"), int)
    assert np.abs(decoded(encoded(image, kind, icc_profile=SWAPPED)) - stored[..., ::-1]).max() <= 1
    for idle in (SRGB, b"not a profile"):
        assert np.array_equal(decoded(encoded(image, kind, icc_profile=idle)), stored)


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG"])
def test_pixels_become_square(kind):
    fax = encoded(NOISE, kind, dpi=(200, 100))
    expected = Image.open(io.BytesIO(fax)).resize((56, 80))
    assert np.array_equal(decoded(fax), expected)
    assert np.array_equal(images.as_shown(Image.open(io.BytesIO(fax)).copy()), expected)
    assert decoded(encoded(NOISE, kind, dpi=(200, 100), exif=oriented(6))).shape == (56, 80, 3)
    assert decoded(encoded(NOISE, kind, dpi=(100, 200))).shape == (40, 112, 3)
    assert decoded(encoded(NOISE, kind, dpi=(300, 1))).shape == (40, 56, 3)


def test_heic(monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    smooth = ImageOps.colorize(Image.linear_gradient("L").resize((96, 64)), "red", "blue")
    pillow_heif.from_pillow(smooth).save(file := io.BytesIO(), quality=-1, chroma=444, exif=oriented(6).tobytes())
    assert np.abs(decoded(file.getvalue()) - np.rot90(np.asarray(smooth, int), 3)).max() <= 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"HEIC images need pillow-heif: install prelayer with its \[heic\] extra"):
        decoded(file.getvalue())


@pytest.mark.parametrize(
    "name, data",
    [
        ("JPEG XL", b"\xff\x0a\xfa\x1f"),
        ("JPEG XL", b"\0\0\0\x0cJXL \r\n\x87\n"),
        ("JPEG 2000", encoded(NOISE, "JPEG2000")),
        ("ICO", encoded(NOISE, "ICO")),
        ("PostScript", encoded(NOISE, "EPS")),
        ("SVG", b'<?xml version="1.0"?>\n<svg width="1"/>'),
        ("DICOM", bytes(128) + b"DICM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named(name, data):
    with pytest.raises(ValueError, match=f"its format is {name}, which is not read"):
        decoded(data)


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
    monkeypatch.setattr(limits, "MAX_REQUEST_PIXELS", 2 * 40 * 56)
    files = {
        "cut.png": (encoded(NOISE)[:3000], "truncated"),
        "cut.jpg": (encoded(NOISE, "JPEG")[:1500], "truncated"),
        "empty.png": (b"", "none of JPEG, PNG"),
        "page.png": (b"<html>", "its format is HTML"),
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
