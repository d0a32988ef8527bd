"""The part of a model's config that decides its positions."""

from collections.abc import Mapping
from typing import Any

from prelayer._checks import MAX_DIMS, bounded, positive, show
from prelayer._files import misspelt, without_point
from prelayer.config.reader import read_config
from prelayer.config.rotary import RotaryConfig
from prelayer.positions.families import known_families
from prelayer.positions.family import Family
from prelayer.positions.items import Rule

_FAMILIES = known_families()
_VISION = ("spatial_merge_size", "temporal_merge_size", "tokens_per_second", "patch_size", "temporal_patch_size")
SECTION_OF = dict.fromkeys(_VISION, "vision_config") | {"n_window": "audio_config"}


class Model:
    """A config's fields over its family's defaults. Each is checked when it is read."""

    __slots__ = ("family", "fields", "merge", "model_type", "rule")

    def __init__(self, model_type: str, family: Family, fields: Mapping[str, Any], downsample_mode: Any) -> None:
        self.model_type, self.family = model_type, family
        self.fields = fields if fields.get("thinker_config") is None else _section(fields, "thinker_config")
        name = family.rule
        if name == "canvas":
            mode = self.get("downsample_mode") if downsample_mode is None else downsample_mode
            if not isinstance(mode, str) or mode not in ("4x", "16x"):
                raise ValueError(f"downsample_mode must be '4x' or '16x', got {show(mode)}")
            self.merge = 2 if mode == "4x" else 4
        else:
            self.merge = 1 if name in ("page", "targets") else self.size("spatial_merge_size")

        if name == "grid":
            rate = self.number("tokens_per_second") if family.video == "timed" else 1.0
            self.rule = Rule("diagonal" if family.video == "diagonal" else name, 3, rate)
        elif name == "indexed":
            self.rule = Rule(name, self._num_sections())
        elif name == "audio_chunks":
            rate = self.number("position_id_per_seconds")
            chunk = int(min(rate * self.number("seconds_per_chunk"), 2.0**62))
            self.rule = Rule(name, 3, rate, bounded("config's position_id_per_seconds * seconds_per_chunk", chunk, 1))
        elif name == "audio_merged":
            self.rule = Rule(name, 3, self.number("position_id_per_seconds"))
        else:
            self.rule = Rule("grid", 2) if name == "page" else Rule(name, 3)

    @property
    def has_audio(self) -> bool:
        return self.family.rule in ("audio_chunks", "audio_merged")

    def get(self, name: str) -> Any:
        section = SECTION_OF.get(name)
        value = (self.fields if section is None else _section(self.fields, section)).get(name)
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
        if self.family.rule == "audio_chunks":
            return (num_frames + 1) // 4
        windows, rest = divmod(num_frames, 2 * self.size("n_window"))
        return 13 * windows + (rest + 7) // 8

    def _num_sections(self) -> int:
        sections = RotaryConfig(self.fields).sections or self.family.defaults.get("mrope_section")
        if not isinstance(sections, list | tuple) or not 3 <= len(sections) <= MAX_DIMS:
            raise ValueError(
                f"{self.model_type} has an axis for each entry of the config's mrope_section, which must have 3 to "
                f"{MAX_DIMS}, got {show(sections)}"
            )
        return len(sections)


def model_of(config: Any, has_media: bool, downsample_mode: Any = None, *, plain: bool = False) -> Model | None:
    """None for a model with 1-D positions. `plain` refuses the families that `place_media` does not cover."""
    fields = read_config(config)
    model_type = fields.get("model_type") or ""
    if not isinstance(model_type, str):
        raise TypeError(f"config's model_type must be a string, got {show(model_type)}")
    family = _FAMILIES.get(model_type)
    if family is not None:
        if plain and family.rule not in ("grid", "page"):
            raise ValueError(
                f"place_media covers families whose media are plain grids, and those of {model_type} are not (its "
                f"rule is {family.rule!r}): use build_layout, with the token ids"
            )
        return Model(model_type, family, fields, downsample_mode)
    if model_type.endswith("_text") and model_type.removesuffix("_text") in _FAMILIES and not has_media:
        return None
    if has_media and (whole := [name for name in _FAMILIES if model_type.startswith(f"{name}_")]):
        raise ValueError(
            f"config's model_type is {show(model_type)}, which is taken for a part of {max(whole, key=len)}; media "
            "need the whole model's config, or a family from prelayer.register_family"
        )
    if (sections := RotaryConfig(fields).sections) is not None:
        raise ValueError(
            f"config has an mrope_section, {show(sections)}, but its model_type {show(model_type)} is unknown. Add it "
            f"with prelayer.register_family. Known: {', '.join(sorted(_FAMILIES))}"
        )
    elif not model_type and has_media:
        raise ValueError(f"config needs a model_type to place media, got {show(fields)}")
    elif has_media and (meant := misspelt(model_type, _FAMILIES)):
        raise ValueError(f"config's model_type is {show(model_type)}, which is not read as {meant!r}")
    return None


def _section(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = fields.get(name)
    if type(section) is dict:
        return section
    if section is None:
        return {}
    raise TypeError(f"config's {name} must be a dict, got {show(section)}")
