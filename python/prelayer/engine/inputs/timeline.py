"""When each frame of a video is shown, and which packets it needs."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from prelayer.engine.inputs.images import square_size
from prelayer.engine.inputs.limits import check_pixels

if TYPE_CHECKING:
    import av

MAX_FRAMES = 2**20


@dataclasses.dataclass
class Timeline:
    """The arrays have an entry for each frame, in the order in which they are shown."""

    size: tuple[int, int]  # width and height in square pixels, before any rotation
    fps: float  # the header's, which the frames may not keep to
    times: NDArray[np.float64]  # seconds after the first frame
    duration: float
    pts: NDArray[np.int64] | None = None  # None if frames can be told apart only by counting them as they are decoded
    packets: NDArray[np.int64] | None = None  # [frames, 2]: the number of its key frame's packet, and of its own


def survey(container: "av.container.InputContainer", decodes: bool) -> Timeline | None:
    """Unless it `decodes`, it reads only the packets, and gives None if they do not tell."""
    if not container.streams.video:
        raise ValueError("it has no video stream")
    stream = container.streams.video[0]
    size = square_size(stream.width, stream.height, float(stream.sample_aspect_ratio or 1))
    check_pixels(*size)
    fps = float(stream.average_rate or stream.guessed_rate or 0)
    shown: list[tuple[int | None, int, int]] = []  # pts, packet, duration
    keys: list[tuple[int, int]] = []  # pts, packet
    num_packets, end = 0, 0.0
    for packet in container.demux():
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if packet.is_keyframe and packet.pts is not None:
            keys.append((packet.pts, num_packets))
        if decodes:
            shown += [(frame.pts, num_packets, packet.duration or 0) for frame in packet.decode()]
        elif packet.size and not packet.is_discard and keys and (packet.pts is None or packet.pts >= keys[0][0]):
            shown.append((packet.pts, num_packets, packet.duration or 0))  # a copy may lack what the others refer to
        if (num_packets := num_packets + bool(packet.size)) > MAX_FRAMES:
            raise ValueError(f"it has more than the limit of {MAX_FRAMES} frames")
    stated = max((container.duration or 0) / 1e6, stream.frames / (fps or 1))
    is_cut = not fps or (end < stated - max(2 / fps, 0.25) and num_packets != stream.frames)
    if is_cut or (decodes and not shown):
        raise ValueError(f"it is cut or damaged: it ends after {len(shown)} frames, at {end:.1f} of {stated:.1f} s")
    if not shown or len({pts for pts, *_ in shown} - {None}) < len(shown):
        fps = float(stream.guessed_rate or fps)  # a raw stream's average is a placeholder
        return Timeline(size, fps, np.arange(len(shown)) / fps, len(shown) / fps) if decodes else None

    pts, numbers, durations = np.array(sorted(shown)).T
    times = (pts - pts[0]) * float(stream.time_base)
    timeline = Timeline(size, fps, times, times[-1] + (float(durations[-1] * stream.time_base) or 1 / fps))
    if decodes:
        return timeline
    if stream.codec_context.has_b_frames and (np.diff(numbers) > 0).all():  # AVI stamps them in the order of decoding
        return None
    key_pts, key_numbers = np.array(sorted(keys)).T
    firsts = key_numbers[np.searchsorted(key_pts, pts, "right") - 1]
    return dataclasses.replace(timeline, pts=pts, packets=np.stack([firsts, numbers], 1))
