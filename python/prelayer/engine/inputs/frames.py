"""Chooses the frames of a video: by the processor's own rule, by their times, and within the limits."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from prelayer._checks import show
from prelayer.engine.inputs.chat import NamedError
from prelayer.engine.inputs.limits import pixels_left
from prelayer.engine.inputs.processor_options import FRAME_OPTIONS, overridden
from prelayer.engine.inputs.timeline import MAX_FRAMES, Timeline

DEFAULT_FRAMES = 32  # as in vLLM
MAX_SAMPLED_FRAMES = 1024

Sample = Callable[..., Iterable[int]]  # a processor's `sample_frames`, with its keywords bound

_MAX_EVEN_FPS = 60
_SAMPLING_ERRORS = (ValueError, TypeError, ArithmeticError, RuntimeError)


class FrameChooser:
    """`sample` is None where the processor would take every frame. `options` are the request's."""

    def __init__(self, video_processor: Any, sample: Sample | None, options: Mapping[str, object]) -> None:
        self._processor, self._sample = video_processor, sample
        self._takes_all = options.get("do_sample_frames") is False
        self._given = {name: _positive(name, options[name]) for name in FRAME_OPTIONS if options.get(name) is not None}
        if {"fps", "num_frames"} <= self._given.keys() and not self._works_with_a_long_video():
            raise NamedError("mm_processor_kwargs has both fps and num_frames, and this model takes only one")
        for name, value in self._given.items():
            if self._takes_all or not self._has_effect(name):
                raise NamedError(f"mm_processor_kwargs has {name}={value}, which would not change the frames taken")
        of_rule = inspect.signature(video_processor.sample_frames).parameters.keys() - {"temporal_patch_size"}
        if sample is None and (idle := sorted(of_rule & options.keys() - {*FRAME_OPTIONS})):
            raise NamedError(f"mm_processor_kwargs has {idle[0]}, which does nothing without fps or num_frames")

    def choose(self, num_videos: int, timeline: Timeline) -> tuple[list[int], VideoMetadata]:
        """The indices of frames, and metadata that gives their times. `num_videos` share the pixels that are left."""
        times, (width, height) = timeline.times, timeline.size
        is_even = np.abs(times * timeline.fps - np.arange(len(times))).max() < 0.5
        total, fps = (len(times), timeline.fps) if is_even else _even_clip(timeline)
        metadata = VideoMetadata(total, fps, width, height, total / fps, "pyav")
        picks = list(range(len(times))) if self._takes_all else self._picks(metadata)
        fitting = max(min(pixels_left() // (num_videos * width * height), MAX_SAMPLED_FRAMES) // 2 * 2, 2)
        if not self._given and not self._takes_all:
            picks = [picks[index] for index in _spread(len(picks), fitting)]
        if len(picks) > MAX_SAMPLED_FRAMES:
            raise ValueError(
                f"the processor takes {len(picks)} of its frames, and the limit is {MAX_SAMPLED_FRAMES}: set fps or "
                "num_frames in mm_processor_kwargs"
            )
        picks += picks[-1:] * ((getattr(self._processor, "temporal_patch_size", None) or 1) - len(picks))
        if is_even:
            metadata.frames_indices = picks
            return picks, metadata

        # Processors take a frame's time to be its index over the rate, so the indices count milliseconds.
        moments = times[picks] if self._takes_all else np.array(picks) / fps
        indices = np.searchsorted(times, moments + 1e-6) - 1
        stamps = np.where(np.diff(indices, prepend=-1) == 0, moments, times[indices])  # a frame may stay for long
        duration, milliseconds = timeline.duration, (stamps * 1000).round().astype(int).tolist()
        metadata = VideoMetadata(math.ceil(duration * 1000), 1000.0, width, height, duration, "pyav", milliseconds)
        return indices.tolist(), metadata

    def _picks(self, metadata: VideoMetadata) -> list[int]:
        """Many processors have no answer for a video with fewer frames than they want. It then gives all it has."""
        try:
            picks = self._sampled(metadata, self._given)
        except _SAMPLING_ERRORS:
            if metadata.total_num_frames > MAX_SAMPLED_FRAMES or not self._works_with_a_long_video():
                raise
            picks = []
        return picks or _spread(metadata.total_num_frames, self._given.get("num_frames", DEFAULT_FRAMES))

    def _sampled(self, metadata: VideoMetadata, given: Mapping[str, float]) -> list[int]:
        has_rule = given or any(getattr(self._processor, name, None) for name in FRAME_OPTIONS)
        if self._sample is None or not has_rule:
            count = given.get("max_frames") or max(DEFAULT_FRAMES, given.get("min_frames", 0))
            return _spread(metadata.total_num_frames, count)
        rivals = {"fps": None, "num_frames": None} if {"fps", "num_frames"} & given.keys() else {}
        with overridden(self._processor, given):
            picks = self._sample(metadata=metadata, **{**rivals, **given})
        return [min(int(pick), metadata.total_num_frames - 1) for pick in picks]

    def _on_trial(self, seconds: int, given: Mapping[str, float]) -> list[int] | None:
        try:
            return self._sampled(VideoMetadata(seconds * 30, 30.0, 64, 64, float(seconds)), given)
        except _SAMPLING_ERRORS:
            return None

    def _works_with_a_long_video(self) -> bool:
        return bool(self._on_trial(600, self._given))

    def _has_effect(self, name: str) -> bool:
        """Processors accept options that they never read, or that another overrides. So other values are tried."""
        return not self._works_with_a_long_video() or any(
            self._on_trial(seconds, self._given) != self._on_trial(seconds, self._given | {name: value})
            for seconds in (2, 600)
            for value in (2, 16, 512)
        )


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise NamedError(f"mm_processor_kwargs has {name}={show(value)}, which must be a positive number")
    return value


def _spread(total: int, count: float) -> list[int]:
    return list(np.linspace(0, total - 1, min(int(count), total), dtype=int).tolist())


def _even_clip(timeline: Timeline) -> tuple[int, float]:
    """The count and rate of frames of a clip that looks the same, since processors know only constant rates."""
    times, duration = timeline.times, timeline.duration
    fps = min(1 / np.diff(times).min(), max(_MAX_EVEN_FPS, len(times) / duration), MAX_FRAMES / duration)
    return max(math.ceil(times[-1] * fps - 1e-6) + 1, round(duration * fps)), float(fps)
