"""What a model family is: a choice of rules, and the defaults of its config."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from prelayer._checks import show

RULES = ("grid", "page", "targets", "indexed", "canvas", "audio_chunks", "audio_merged")
VIDEOS = ("grid", "timed", "pooled", "diagonal", "frames", "image_frames", None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How the models of one `model_type` number their tokens. docs/positions.md describes each choice.

    Args:
        rule: How media are found and placed. "grid" is the rule of Qwen2-VL and most others.
        video: How a video lies in time; None if the family has no videos.
        newline: Each row of a grid ends in one more token.
        padding: The position of a batch's padding.
        defaults: Values of the config's fields, such as `image_token_id` or `spatial_merge_size`, for a config
            that lacks them.
    """

    rule: str = "grid"
    video: str | None = "grid"
    newline: bool = False
    padding: int = 0
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        videos = {"grid": VIDEOS, "canvas": ("frames", None), "audio_chunks": ("timed",), "audio_merged": ("timed",)}
        _check_choice("rule", self.rule, RULES)
        _check_choice(f"video, under rule {self.rule!r},", self.video, videos.get(self.rule, (None,)))
        _check_choice("newline", self.newline, (False, True))
        _check_choice("padding", self.padding, (0, 1))
        if not isinstance(self.defaults, Mapping):
            raise TypeError(f"defaults must be a dict of config fields, got {show(self.defaults)}")
        object.__setattr__(self, "defaults", MappingProxyType(dict(self.defaults)))


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {show(value)}")
