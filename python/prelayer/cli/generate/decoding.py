"""Turns pictures and videos into upright RGB pixels, within limits. The model's processor does the rest."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers.video_utils import VideoMetadata

MAX_PIXELS = 2**26  # of a picture or a frame
MAX_REQUEST_PIXELS = 2**30  # of all the pictures and sampled frames of a request
MAX_FRAMES, MAX_SAMPLED_FRAMES = 2**20, 1024

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class Decoder:
    """Decodes the media of one request."""

    def __init__(self) -> None:
        self._num_pixels = 0

    def picture(self, file: IO[bytes]) -> Image.Image:
        Image.init()
        try:
            picture: Image.Image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            raise ValueError(f"it is damaged, or none of {', '.join(_FORMATS)}") from None
        except Image.DecompressionBombError:
            raise ValueError(f"it has more than the limit of {MAX_PIXELS} pixels") from None
        self._count(*picture.size, 1)
        picture = ImageOps.exif_transpose(picture)
        if picture.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        if picture.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")

    def video(self, file: IO[bytes], sample: Callable[..., Any] | None) -> tuple[Any, VideoMetadata]:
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
        self._count(metadata.width, metadata.height, len(indices))
        frames: dict[int, Any] = dict.fromkeys(indices)
        with _opened(file) as container:
            for index, frame in zip(range(max(indices) + 1), container.decode(video=0), strict=False):
                if frame.is_corrupt:
                    raise ValueError(f"its frame {index} is damaged")
                if index in frames:
                    pixels = frame.to_ndarray(width=metadata.width, height=metadata.height, format="rgb24")
                    frames[index] = np.rot90(pixels, round(frame.rotation / 90))
        if frames[max(indices)] is None:
            raise ValueError(f"it is cut or damaged: frame {max(indices)} of {total} cannot be decoded")
        video = np.stack([frames[index] for index in indices])
        metadata.frames_indices, (metadata.height, metadata.width) = indices, video.shape[1:3]
        return video, metadata

    def _count(self, width: int, height: int, num_frames: int) -> None:
        if width * height > MAX_PIXELS:
            raise ValueError(f"it has {width} x {height} pixels, over the limit of {MAX_PIXELS}")
        self._num_pixels += width * height * num_frames
        if self._num_pixels > MAX_REQUEST_PIXELS:
            raise ValueError(
                f"with it the request has {self._num_pixels} pixels, over the limit of {MAX_REQUEST_PIXELS}"
            )


def _opened(file: IO[bytes]) -> Any:
    try:
        import av
    except ImportError as error:
        raise ValueError("videos need PyAV: install prelayer with its [video] extra") from error
    file.seek(0)
    return av.open(file, "r", options={"protocol_whitelist": "none"})  # a playlist could name any file or URL


def _survey(container: Any) -> VideoMetadata:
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
