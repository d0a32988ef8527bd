"""Turns images and videos into upright RGB pixels, within limits. The model's processor does the rest.

It runs in a worker process, which reads one request at a time.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.video_utils import VideoMetadata

if TYPE_CHECKING:
    import av

MAX_PIXELS = 2**26  # of an image or a frame, as it is stored and as it is resized
MAX_REQUEST_PIXELS = 2**30  # of all the images and sampled frames of a request, likewise
MAX_FRAMES, MAX_SAMPLED_FRAMES = 2**20, 1024

FrameSampler = Callable[..., Iterable[int]]
Video = tuple[NDArray[np.uint8], VideoMetadata]

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_REQUEST_PIXELS: Counter[str] = Counter()


def start_request() -> None:
    _REQUEST_PIXELS.clear()


def check_pixels(width: int, height: int, verb: str = "has") -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it {verb} {width} x {height} pixels, over the limit of {MAX_PIXELS}")


def limit_resizing() -> None:
    """For the rest of this process. Each processor has its own rule for sizes, but all resize with Pillow or torch."""
    own = Image.Image.resize

    def resize(image: Image.Image, size: tuple[int, int], *args: int, **kwargs: float) -> Image.Image:
        _count(*size, 1, "would be resized to")
        return own(image, size, *args, **kwargs)  # type: ignore[arg-type]

    Image.Image.resize = resize  # type: ignore[assignment, method-assign]
    _LimitedInterpolation().__enter__()


class _LimitedInterpolation(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is functional.interpolate and isinstance(size := (kwargs or {}).get("size"), Sequence):
            _count(size[-1], size[-2], math.prod(args[0].shape[:-3]), "would be resized to")
        return func(*args, **kwargs or {})


def image(file: IO[bytes]) -> Image.Image:
    Image.init()
    try:
        return as_shown(Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]))
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or none of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS} pixels") from None


def as_shown(image: Image.Image) -> Image.Image:
    _count(*image.size, 1)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def video(file: IO[bytes], sample: FrameSampler | None) -> Video:
    """The frames that the processor's `sample` picks, or all: [frames, height, width, 3]."""
    with _opened(file) as container:
        metadata = _survey(container)
    total = metadata.total_num_frames
    indices = [int(index) for index in (range(total) if sample is None else sample(metadata=metadata))]
    if not 0 < len(indices) <= MAX_SAMPLED_FRAMES:
        raise ValueError(
            f"the processor takes {len(indices)} of its frames, and the limit is {MAX_SAMPLED_FRAMES}: set fps or "
            "num_frames in mm_processor_kwargs"
        )
    _count(metadata.width, metadata.height, len(indices))
    frames: dict[int, NDArray[np.uint8]] = {}
    wanted = set(indices)
    with _opened(file) as container:
        for index, frame in zip(range(max(indices) + 1), container.decode(video=0), strict=False):
            if frame.is_corrupt:
                raise ValueError(f"its frame {index} is damaged")
            if index in wanted:
                pixels = frame.to_ndarray(width=metadata.width, height=metadata.height, format="rgb24")
                frames[index] = np.rot90(pixels, round(frame.rotation / 90))
    if max(indices) not in frames:
        raise ValueError(f"it is cut or damaged: frame {max(indices)} of {total} cannot be decoded")
    video = np.stack([frames[index] for index in indices])
    metadata.frames_indices, (metadata.height, metadata.width) = indices, video.shape[1:3]
    return video, metadata


def _count(width: int, height: int, num_frames: int, verb: str = "has") -> None:
    check_pixels(width, height, verb)
    _REQUEST_PIXELS[verb] += width * height * num_frames
    if (total := _REQUEST_PIXELS[verb]) > MAX_REQUEST_PIXELS:
        raise ValueError(f"with it the request {verb} {total} pixels, over the limit of {MAX_REQUEST_PIXELS}")


def _opened(file: IO[bytes]) -> "av.container.InputContainer":
    try:
        import av
    except ImportError as error:
        raise ValueError("videos need PyAV: install prelayer with its [video] extra") from error
    file.seek(0)
    return av.open(file, "r", options={"protocol_whitelist": "none"})  # a playlist could name any file or URL


def _survey(container: "av.container.InputContainer") -> VideoMetadata:
    """Counts packets, without decoding them: some formats state no count, and a cut file states too many."""
    if not container.streams.video:
        raise ValueError("it has no video stream")
    stream = container.streams.video[0]
    num_packets = total = 0
    end = 0.0
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream and packet.size:
            num_packets, total = num_packets + 1, total + (not packet.is_discard)
            if num_packets > MAX_FRAMES:
                raise ValueError(f"it has more than the limit of {MAX_FRAMES} frames")
    fps = float(stream.average_rate or stream.guessed_rate or 0)
    stated = max((container.duration or 0) / 1e6, stream.frames / (fps or 1))
    if not total or not fps or (end < stated - max(2 / fps, 0.25) and num_packets != stream.frames):
        raise ValueError(f"it is cut or damaged: it ends after {total} frames, at {end:.1f} of {stated:.1f} seconds")
    return VideoMetadata(total, fps, stream.width, stream.height, total / fps, "pyav")
