"""Opens an image file by its content, or names the format that it cannot read."""

import re
from typing import IO

from PIL import Image, ImageFile, UnidentifiedImageError

from prelayer.engine.inputs import limits

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_HEIC = rb"(?s)....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)"
_UNREAD = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc",
    "Photoshop": rb"8BPS",
    "OpenEXR": rb"v/1\x01",
    "DjVu": rb"AT&TFORM",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "ICO": rb"\0\0\x01\0[^\0]\0",
    "QOI": rb"qoif",
    "DICOM": rb"(?s).{128}DICM",
    "HTML": rb"(?i)\s*<(!doctype )?html",
    "SVG": rb"(?s).*<svg[\s>]",
    "ZIP or Office": rb"PK\x03\x04",
}


def is_pdf(file: IO[bytes]) -> bool:
    return _head(file).lstrip(b"\xef\xbb\xbf\0 \t\r\n").startswith(b"%PDF-")


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Reads no more than its header."""
    Image.init()
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {limits.MAX_PIXELS} pixels") from None
    except UnidentifiedImageError:
        head = _head(file)
    if re.match(_HEIC, head):
        return _open_heic(file)
    known = ", ".join((*_FORMATS, "HEIC", "PDF"))
    if name := next((name for name, start in _UNREAD.items() if re.match(start, head)), None):
        raise ValueError(f"its format is {name}, which is not read: convert it to one of {known}")
    raise ValueError(f"it is damaged, or none of {known}")


def _open_heic(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise ValueError("HEIC images need pillow-heif: install prelayer with its [heic] extra") from error
    return HeifImageFile(file)


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(1024)
    file.seek(0)
    return head
