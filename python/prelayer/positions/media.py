"""Checks an image or a video as callers describe it, and measures it in tokens."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from prelayer._checks import INT32_MAX, show, whole
from prelayer.positions.inputs.arrays import plain
from prelayer.positions.inputs.config import MediaConfig
from prelayer.positions.items import Item


class Media(NamedTuple):
    """An image or a video in a prompt, for `place_media`."""

    kind: str  # "image" or "video"
    offset: int  # of its first token, after any start marker
    grid: Sequence[int]  # (t, h, w) in patches, as in image_grid_thw
    seconds_per_grid: float = 1.0
    num_rows: int | None = None  # of its features, or of its placeholder tokens: checked against the grid


def checked_grid(kind: str, number: int, grid: Any, size: int = 3) -> tuple[int, int, int]:
    """(t, h, w), from all three or, with a `size` of 2, from (h, w)."""
    if type(grid) is not tuple and type(grid) is not list:
        grid = plain(f"the grid of {kind} {number}", grid)
    if not isinstance(grid, (tuple, list)) or len(grid) != size:
        raise ValueError(
            f"the grid of {kind} {number} must be {'(t, h, w)' if size == 3 else '(h, w)'}, got {show(grid)}"
        )
    t, h, w = grid if size == 3 else (1, *grid)
    if type(t) is not int or type(h) is not int or type(w) is not int:
        t, h, w = (whole(f"each size in the grid of {kind} {number}, {show(grid)},", side) for side in (t, h, w))
    if t < 1 or h < 1 or w < 1:
        raise ValueError(f"{kind} {number} has grid {show(list(grid))}, but sizes must be positive")
    return t, h, w


def checked_seconds(kind: str, number: int, seconds: Any) -> float:
    if type(seconds) is not float:
        seconds = plain(f"the seconds per grid of {kind} {number}", seconds)
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
            raise TypeError(f"the seconds per grid of {kind} {number} must be a number, got {show(seconds)}")
    if not 0 <= seconds < (math.inf if type(seconds) is float else 2**128):
        raise ValueError(f"{kind} {number} has {seconds} seconds per grid, but that must be finite and not negative")
    return float(seconds)


def measured(
    model: MediaConfig, kind: str, number: int, offset: int, grid: tuple[int, int, int], seconds: float
) -> Item:
    family, merge = model.family, model.merge
    t, h, w = grid
    if h % merge or w % merge:
        raise ValueError(
            f"{kind} {number} has grid {list(grid)}, but h and w must be multiples of the merge size {merge}"
        )
    if kind == "video":
        if family.video is None:
            raise ValueError(f"video {number} has grid {list(grid)}, but {model.model_type} takes no videos")
        if family.video == "pooled":
            pool = model.size("temporal_merge_size")
            if t % pool:
                raise ValueError(f"video {number} has grid {list(grid)}, but t must be a multiple of {pool}")
            t //= pool
    elif t > 1 and family.video is None:
        raise ValueError(f"{kind} {number} has grid {list(grid)}, but t must be 1 in {model.model_type}")
    h, w = h // merge, w // merge + family.newline
    if t * h * w > INT32_MAX - offset:
        raise ValueError(f"{kind} {number} has grid {list(grid)}, whose {t * h * w} tokens would overflow int32")
    return Item(kind, number, offset, t, h, w, seconds if kind == "video" and family.video == "timed" else 1.0)
