"""The pages of a file, as images. A PDF or a TIFF may have several."""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image, ImageSequence

from prelayer.engine.inputs.formats import is_pdf, open_image
from prelayer.engine.inputs.images import as_shown
from prelayer.engine.inputs.limits import count_pixels

PAGED_SUFFIXES = frozenset({".pdf", ".tif", ".tiff"})
IMAGE_SUFFIXES = PAGED_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".avif"}
    | {".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm"}
)

MAX_FILE_PAGES, MAX_PAGES_AT_ONCE = 10_000, 256
PDF_DPI, MAX_RENDERED_PIXELS = 144, 2**24  # a larger page is rendered at fewer dots per inch

_THUMBNAIL_OR_MASK = 0b101
_PDFIUM = threading.Lock()  # it is not thread-safe


def count_pages(path: Path) -> int:
    """Raises ValueError or OSError, with the cause."""
    if path.exists() and not path.is_file():
        raise ValueError("it is a folder, a pipe or a device, not a file")
    with path.open("rb") as file:
        if not is_pdf(file):
            return len(_frames(open_image(file), MAX_FILE_PAGES))
        with _PDFIUM, _pdf(file) as document:
            return len(document)


def read_pages(file: IO[bytes], page: int | None = None) -> list[Image.Image]:
    """All of them, or the one of this number, from 1."""
    if is_pdf(file):
        with _pdf(file) as document:
            document.init_forms()  # or filled-in fields are blank
            pages = [document[index] for index in _chosen(range(len(document)), page)]
            scales = [_scale(*each.get_size()) for each in pages]
            return [each.render(scale).to_pil().convert("RGB") for each, scale in zip(pages, scales, strict=True)]
    image, images = open_image(file), []
    for frame in _chosen(_frames(image, page or MAX_FILE_PAGES), page):
        image.seek(frame)
        images.append(as_shown(image, file))
    return images


def _chosen(indices: Sequence[int], page: int | None) -> Sequence[int]:
    if page is None and len(indices) > MAX_PAGES_AT_ONCE:
        raise ValueError(f"it has {len(indices)} pages, over the limit of {MAX_PAGES_AT_ONCE}: name one with #page=N")
    if page is not None and page > len(indices):
        raise ValueError(f"it has no page {page}: its last is {len(indices)}")
    return indices if page is None else [indices[page - 1]]


def _frames(image: Image.Image, last_page: int) -> list[int]:
    """Pillow's numbers for the pages, at least up to `last_page`. An animation's later frames are no pages."""
    frames = [image.tell()]
    if image.format != "TIFF":
        return frames
    try:
        for frame in itertools.islice(ImageSequence.Iterator(image), 1, None):
            if frame.tell() >= MAX_FILE_PAGES:
                raise ValueError(f"it has more than the limit of {MAX_FILE_PAGES} pages")
            if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
                frames.append(frame.tell())
            if len(frames) >= last_page and last_page < MAX_FILE_PAGES:
                break
    except (SyntaxError, TypeError, KeyError) as error:  # as Pillow raises for a bad directory
        raise ValueError(f"it is cut or damaged after page {len(frames)}: {error}") from error
    return frames


def _scale(width: float, height: float) -> float:
    """Pixels to a point, which it counts against the request's limit."""
    scale = PDF_DPI / 72
    while math.prod(size := (math.ceil(width * scale), math.ceil(height * scale))) > MAX_RENDERED_PIXELS:
        scale *= min(math.sqrt(MAX_RENDERED_PIXELS / math.prod(size)), 0.999)
    count_pixels(*size)
    return scale


@contextmanager
def _pdf(file: IO[bytes]) -> Iterator[Any]:
    try:
        import pypdfium2  # type: ignore[import-untyped]
    except ImportError as error:
        raise ValueError("PDFs need pypdfium2: install prelayer with its [pdf] extra") from error
    try:
        with pypdfium2.PdfDocument(file) as document:
            if len(document) > MAX_FILE_PAGES:
                raise ValueError(f"it has {len(document)} pages, over the limit of {MAX_FILE_PAGES}")
            yield document
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"it is a damaged or locked PDF: {error}") from error
