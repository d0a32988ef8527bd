"""Files of several pages: PDF and TIFF."""

from pathlib import Path

from PIL import Image

PAGED_SUFFIXES = frozenset({".pdf", ".tif", ".tiff"})
IMAGE_SUFFIXES = PAGED_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".avif"}
    | {".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm"}
)


def count_pages(path: Path) -> int:
    """Raises ValueError or OSError, with the cause."""
    with path.open("rb") as file:
        if path.suffix.lower() != ".pdf":
            return int(getattr(Image.open(file), "n_frames", 1))
        try:
            import pypdfium2  # type: ignore[import-untyped]
        except ImportError as error:
            raise ValueError("PDFs need pypdfium2: install prelayer with its [pdf] extra") from error
        try:
            with pypdfium2.PdfDocument(file) as document:
                return len(document)
        except pypdfium2.PdfiumError as error:
            raise ValueError(str(error)) from error
