"""The part of a model's config that decides its positions."""

from typing import Any

from prelayer._checks import bounded, positive, show
from prelayer._files import without_point
from prelayer.registry.family import Family
from prelayer.registry.language import Fields, section_of

_VISION = ("spatial_merge_size", "temporal_merge_size", "tokens_per_second", "patch_size", "temporal_patch_size")
SECTION_OF = dict.fromkeys(_VISION, "vision_config") | {"n_window": "audio_config"}


class MediaConfig:
    """A config's fields over its family's defaults. Each is checked when it is read."""

    model_type: str
    family: Family
    fields: Fields  # of the level that has the token ids
    merge = 0  # patches on a token's side; by default the config's spatial_merge_size
    grid_names = ("image_grid_thw", "video_grid_thw")  # the processor's, for images and videos
    has_audio = False
    inner_markers = 0  # tokens around a grid that may have its token id

    def get(self, name: str) -> Any:
        section = SECTION_OF.get(name)
        value = (self.fields if section is None else section_of(self.fields, section)).get(name)
        if value is None:
            value = self.family.defaults.get(name)
            if section is not None and self.fields.get(name) not in (None, value):
                raise ValueError(f"config's {name} is {show(self.fields[name])}, but is read only from {section}")
        return value

    def size(self, name: str) -> int:
        value = self.get(name)
        return (
            value if type(value) is int and 0 < value < 2**31 else bounded(f"config's {name}", without_point(value), 1)
        )

    def number(self, name: str) -> float:
        value = self.get(name)
        if type(value) in (int, float) and 0 < value < 1e100:
            return float(value)
        return positive(f"config's {name}", value)

    def token_id(self, name: str) -> int | None:
        value = self.fields.get(name)
        if value is None:  # Qwen2.5-Omni saves image_token_id as image_token_index
            value = self.fields.get(name.removesuffix("_id") + "_index")
        if value is None:
            value = self.family.defaults.get(name)
        return None if value is None else bounded(f"config's {name}", without_point(value), -(2**63), 2**63 - 1)

    def audio_tokens(self, num_frames: int) -> int:
        """How many tokens that many mel frames become."""
        raise NotImplementedError
