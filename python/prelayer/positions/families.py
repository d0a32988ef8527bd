"""The known model families. Defaults are those of the config classes of transformers 5.27.1."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from prelayer._checks import show
from prelayer.positions.family import Family

_FAMILIES: dict[str, Family] = {}


def register_family(model_type: str, family: Family, *, replace: bool = False) -> None:
    """Makes configs of this `model_type` follow `family`. Changing a known type takes `replace=True`."""
    if not isinstance(model_type, str) or not model_type:
        raise TypeError(f"model_type must be a name, got {show(model_type)}")
    if not isinstance(family, Family):
        raise TypeError(f"family must be a Family, got {show(family)}")
    if not replace and _FAMILIES.get(model_type, family) != family:
        raise ValueError(f"model_type {model_type!r} already has another family; pass replace=True to change it")
    _FAMILIES[model_type] = family


def known_families() -> Mapping[str, Family]:
    """A read-only view of the families, by `model_type`."""
    return MappingProxyType(_FAMILIES)


def _add(model_types: str, defaults: dict[str, Any], **choices: Any) -> None:
    for model_type in model_types.split():
        register_family(model_type, Family(defaults=defaults, **choices))


def _ids(**ids: int) -> dict[str, int]:
    return {f"{name}_token_id": value for name, value in ids.items()}


def _sizes(patch: int, frames: int = 2, merge: int = 2) -> dict[str, int]:
    return {"patch_size": patch, "temporal_patch_size": frames, "spatial_merge_size": merge}


def _qwen(image: int, video: int, start: int) -> dict[str, int]:
    return _ids(image=image, video=video, vision_start=start, vision_end=start + 1)


def _glm(image: int, video: int, image_start: int, video_start: int) -> dict[str, int]:
    markers = _ids(
        image_start=image_start, image_end=image_start + 1, video_start=video_start, video_end=video_start + 1
    )
    return _ids(image=image, video=video) | markers


_QWEN = _qwen(151655, 151656, 151652)
_OMNI = _QWEN | _ids(audio=151646, audio_start=151647, audio_end=151648) | {"position_id_per_seconds": 25}

_add("qwen2_vl", _QWEN | _sizes(14))
_add("paddleocr_vl", _qwen(100295, 100296, 101305) | _sizes(14, 1))
_add("qwen2_5_vl", _QWEN | _sizes(14) | {"tokens_per_second": 4}, video="timed")
_add("qwen3_vl qwen3_vl_moe cosmos3_omni", _QWEN | _sizes(16), video="frames")
_add("qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp", _qwen(248056, 248057, 248053) | _sizes(16), video="frames")
_add("cosmos3_edge", _qwen(19, 18, 20) | _sizes(16, 1), video="frames")
_add("cohere_compass", _qwen(255031, 255032, 255028) | _sizes(16), video="frames")
_add("glm4v", _glm(151343, 151344, 151339, 151341) | _sizes(14), video="image_frames")
_add("glm4v_moe", _glm(151363, 151364, 151339, 151341) | _sizes(14), video="image_frames")
_add("glm46v glmga", _glm(151343, 151344, 151339, 151361) | _sizes(14), video="image_frames")
_add("glm_ocr", _glm(59280, 59281, 59256, 59258) | _sizes(14), video="image_frames")
_add(
    "ernie4_5_vl_moe",
    _glm(100295, 103367, 101304, 101306) | _sizes(14, 1) | {"temporal_merge_size": 2},
    video="pooled",
)
_add("hy_v4_vl", _ids(image=120120, video=120124) | _sizes(16, 1), video="diagonal", newline=True)
_add("neomme", _ids(image=6, document=5) | {"patch_size": 32}, rule="page", video=None, newline=True)
_add(
    "glm_image",
    _ids(image=167855, image_start=16384, image_end=16385) | {"patch_size": 16},
    rule="targets",
    video=None,
    padding=1,
)
_add("hunyuan_vl", _ids(image=120120) | _sizes(16, 1), rule="indexed", video=None, newline=True)
_add("minicpmv4_7", {"downsample_mode": "16x", "patch_size": 16}, rule="canvas", video="frames")
_add(
    "qwen2_5_omni qwen2_5_omni_thinker",
    _OMNI | _sizes(14) | {"seconds_per_chunk": 2},
    rule="audio_chunks",
    video="timed",
    padding=1,
)
_add("qwen3_omni_moe qwen3_omni_moe_thinker", _OMNI | _sizes(16) | {"n_window": 50}, rule="audio_merged", video="timed")
