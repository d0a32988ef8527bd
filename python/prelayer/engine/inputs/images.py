"""Turns an image into the sRGB pixels that a viewer shows. The model's processor does the rest."""

import functools
import io
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from prelayer.engine.inputs.formats import open_image
from prelayer.engine.inputs.limits import count_pixels

_MAX_ASPECT = 8  # beyond it, a resolution is a writer's mistake


def as_shown(image: Image.Image, file: IO[bytes] | None = None) -> Image.Image:
    """`file` is where it was opened from, if it has not been loaded yet."""
    aspect, profile = _pixel_aspect(image), image.info.get("icc_profile")
    count_pixels(*square_size(*image.size, aspect))
    is_on_its_side = image.format == "TIFF" and _is_on_its_side(image)  # loading a TIFF turns it
    low_bytes = _low_bytes(image, file) if file else None
    image.load()
    if is_on_its_side or _is_on_its_side(image):
        aspect = 1 / aspect
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if low_bytes or image.mode.startswith("I"):
        image = _in_8_bits(image, low_bytes)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _to_srgb(profile, mode) if profile else None
    image = transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}
    return image if aspect == 1 else image.resize(square_size(*image.size, aspect), Image.Resampling.BICUBIC)


def square_size(width: int, height: int, aspect: float) -> tuple[int, int]:
    """`aspect` is a pixel's width over its height. A side is stretched, so that no detail is lost."""
    return round(width * max(aspect, 1)), round(height / min(aspect, 1))


def _is_on_its_side(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _pixel_aspect(image: Image.Image) -> float:
    stated = (image.info.get(name) for name in ("dpi", "aspect", "resolution", "jfif_density"))
    across, down = map(float, next((pair for pair in stated if isinstance(pair, tuple)), (1, 1)))
    aspect = down / across if across > 0 else 1
    return aspect if 1 / _MAX_ASPECT <= aspect <= _MAX_ASPECT and abs(aspect - 1) > 0.01 else 1


def _low_bytes(image: Image.Image, file: IO[bytes]) -> Image.Image | None:
    """Of 16-bit colour, Pillow keeps the high bytes. It gives the others if it is told the opposite byte order."""
    tiles = list(getattr(image, "tile", ()))
    raw_mode = tiles and (args if isinstance(args := tiles[0][3], str) else args and args[0])
    if raw_mode not in [f"{bands};16{order}" for bands in ("RGB", "RGBA") for order in "BLN"]:
        return None
    swapped = str(raw_mode)[:-1] + ("L" if str(raw_mode).endswith("B") else "B")
    low = open_image(file)
    low.seek(image.tell())
    low.tile = [tile._replace(args=swapped if isinstance(args, str) else (swapped, *tile.args[1:])) for tile in tiles]
    return ImageOps.exif_transpose(low)


def _in_8_bits(image: Image.Image, low_bytes: Image.Image | None) -> Image.Image:
    """Scanners and cameras put 8, 10 or 12 bits into 16 without saying so. The brightest value tells."""
    values = np.array(image, np.int32)
    if low_bytes:
        values = values[..., :3] << 8 | np.asarray(low_bytes)[..., :3]
    values = (values - min(values.min(), 0)).view(np.uint32)
    used = int(values.max()).bit_length()
    is_widened = not (values % 257).any() or not (values % 256).any()  # from 8 bits, however dark
    bits = next((bits for bits in ((16,) if is_widened else (8, 10, 12, 16)) if used <= bits), used)
    narrow = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if image.mode == "RGBA":
        narrow.putalpha(image.getchannel("A"))
    return narrow


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, which most photos carry, and for a profile that viewers would pass over."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    trial = Image.fromarray(np.mgrid[:256:17, :256:17, :256:17].T.reshape(64, 64, 3).astype(np.uint8)).convert(mode)
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
