"""Finds a model's rotary settings in its config, wherever its release of transformers kept them."""

import dataclasses
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from prelayer._checks import bounded, positive, show
from prelayer._files import without_point
from prelayer._text import shortened
from prelayer.config.rotary_families import DEFAULT_SCALINGS, FAMILIES, SCALING_ALIASES, Family
from prelayer.config.rotary_spec import RotarySpec

Fields = Mapping[str, Any]

_BY_LAYER = ("sliding_attention", "full_attention")
# Fields that may stand beside rope_parameters instead of inside, and their older names.
_LOOSE = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
_SECTION_NAMES = ("mrope_section", "xdrope_section")
ROPE_FIELDS = ("rope_theta", "rope_parameters", "rope_scaling")
# What rope_parameters may hold besides a scaling.
LAYOUT_FIELDS = (*_LOOSE, *_SECTION_NAMES, "mrope_interleaved")


class RotaryConfig:
    """The rotary side of the fields that `read_config` returns."""

    def __init__(self, fields: Fields) -> None:
        levels = [_present(fields)]
        for key in ("thinker_config", "text_config"):
            if key in levels[0]:
                levels.insert(0, _present(_mapping(key, levels[0][key])))
        self._text, self._fields = levels[0], ChainMap(*levels)
        names = [str(level.get("model_type")).removesuffix("_text").removesuffix("_thinker") for level in levels[::-1]]
        self.model_type = next((name for name in names if name in FAMILIES), fields.get("model_type"))
        self.family = FAMILIES.get(str(self.model_type))
        # What the config rules of the GTE, Jina and Nomic encoders leave.
        self._kwargs = self._fields.get("rotary_kwargs", fields if "head_size" in fields and "base" in fields else None)
        # Both come from one level, or half of an outer scaling would mix into the language model's own.
        own = next((level for level in levels if not level.keys().isdisjoint(ROPE_FIELDS)), {})
        self._parameters = _mapping("rope_parameters", own.get("rope_parameters", {}))
        self._scaling = _mapping("rope_scaling", own.get("rope_scaling", {}))

    @property
    def is_known(self) -> bool:
        return self.family is not None or self._kwargs is not None

    @property
    def layer_types(self) -> list[str]:
        """The kinds of layer that have settings of their own. Empty if all layers are alike."""
        named = [name for name, value in {**self._scaling, **self._parameters}.items() if isinstance(value, Mapping)]
        return list(dict.fromkeys([*named, *_BY_LAYER])) if self.model_type in ("gemma3", "neomme") else named

    @property
    def sections(self) -> Any:
        """The mrope_section of an M-RoPE model, known to us or not, unchecked. None for any other."""
        for layer_type in self.layer_types or [""]:
            if (sections := self._sections(self._settings(layer_type))) is not None:
                return sections
        return None if self.family else _sections_anywhere(self._fields)

    @property
    def num_dims(self) -> int:
        """The number of position axes."""
        if self.model_type == "neomme":
            return 2
        if (sections := self.sections) is None:
            return 1
        if not isinstance(sections, list | tuple) or not sections:
            raise ValueError(f"mrope_section must be a list with a count for each position axis, got {show(sections)}")
        return len([bounded("each entry of mrope_section", without_point(count), 0) for count in sections])

    def spec(self, layer_type: str | None = None) -> RotarySpec:
        if self._kwargs is not None:
            given, known = _mapping("rotary_kwargs", self._kwargs), [f.name for f in dataclasses.fields(RotarySpec)]
            if not {"head_size", "rotary_dim"} <= set(given) <= set(known):
                raise ValueError(
                    f"rotary_kwargs must have head_size and rotary_dim, and may have {', '.join(known[2:])}; got "
                    f"{show(list(given))}"
                )
            return RotarySpec(**given)
        if self.family is None:
            raise ValueError(
                f"model_type {show(self.model_type)} has no known rotary layout, and a guess could pair the wrong "
                f"channels: pass its sizes to Rotary(...). Known: {', '.join(sorted(FAMILIES))}"
            )
        if self.layer_types and layer_type not in self.layer_types:
            raise ValueError(
                f"layer_type must be one of {shortened(', '.join(self.layer_types))}, got {show(layer_type)}"
            )
        family, settings = self.family, self._settings(layer_type)
        head_size, rotary_dim = self._sizes(family, settings)
        sections = self._sections(settings)
        if self.model_type == "neomme":
            sections = [(rotary_dim // 2 + 1) // 2, rotary_dim // 4]
        if (sections is None) != (family.section_layout is None):
            problem = "needs an mrope_section" if sections is None else f"has no use for mrope_section {show(sections)}"
            raise ValueError(f"model_type {self.model_type!r} {problem}")
        if self.model_type == "ernie4_5_vl_moe" and settings["rope_type"] != "default":
            raise ValueError(
                f"model_type 'ernie4_5_vl_moe' allows no scaling, got rope_type {show(settings['rope_type'])}"
            )
        return RotarySpec(
            head_size,
            rotary_dim,
            without_point(self._text.get("max_position_embeddings", family.max_position_embeddings)),
            settings.get("rope_theta", family.rope_theta),
            settings,
            family.pairing,
            sections,
            family.section_layout or "chunked",
            rotates_tail=self.model_type == "hy_v4_vl",
        )

    def _settings(self, layer_type: str | None) -> dict[str, Any]:
        """One flat dict, as transformers 5 spells it."""
        loose = {
            key: self._fields[name] for key, names in _LOOSE.items() for name in names[::-1] if name in self._fields
        }
        sources = [self._parameters, self._scaling]
        if layer_type in self.layer_types:
            sources = [source.get(layer_type) or {} for source in sources]
        if self.model_type == "gemma3" and layer_type == "sliding_attention":
            loose["rope_theta"] = self._fields.get("rope_local_base_freq", 1e4)
        elif self.model_type == "gemma3" and layer_type not in self._scaling:
            sources[1] = self._scaling
        elif self.model_type == "neomme" and layer_type == "full_attention":
            loose = {"rope_theta": 1e6, **loose, "partial_rotary_factor": 0.25}
        if not any(sources):
            sources = [DEFAULT_SCALINGS.get(str(self.model_type), {})]
        elif sources[1].keys() & {"rope_type", "type"}:  # as in transformers, the one scaling replaces the other
            sources[0] = {key: value for key, value in sources[0].items() if key in LAYOUT_FIELDS}

        settings = {"rope_type": "default", **loose}
        for source in map(_present, sources):
            if "factor" in source and not {"rope_type", "type"} & source.keys():
                raise ValueError(f"rope_type is missing from the scaling {show(source)}")
            settings.update(source, rope_type=source.get("rope_type", source.get("type", settings["rope_type"])))
        kind = settings["rope_type"]
        settings["rope_type"] = (
            "longrope" if (self.model_type, kind) == ("phi3", "yarn") else SCALING_ALIASES.get(str(kind), kind)
        )
        trained = self._text.get("original_max_position_embeddings", 4096 if self.model_type == "phi3" else None)
        if trained is not None and not self.layer_types:
            settings["original_max_position_embeddings"] = trained
        return settings

    def _sections(self, settings: Fields) -> Any:
        default = self.family.mrope_section if self.family else None
        sections = next((settings[name] for name in _SECTION_NAMES if name in settings), default)
        return list(map(without_point, sections)) if isinstance(sections, list) else sections

    def _sizes(self, family: Family, settings: Fields) -> tuple[int, int]:
        def size(name: str, default: int, low: int = 1) -> int:
            return bounded(name, without_point(self._text.get(name, default)), low)

        if self.model_type == "hy_v4_vl":
            rotary_dim = size("qk_rope_head_dim", 64)
            return size("qk_nope_head_dim", 192, low=0) + rotary_dim, rotary_dim
        per_head = size("hidden_size", family.hidden_size) // size("num_attention_heads", family.num_attention_heads)
        head_size = size("head_dim", family.head_dim or per_head)
        if family.partial_rotary_factor is None:
            return head_size, head_size
        factor = positive("partial_rotary_factor", settings.get("partial_rotary_factor", family.partial_rotary_factor))
        if factor > 1:
            raise ValueError(
                f"partial_rotary_factor is {factor}, which makes rotary_dim {head_size * factor:g} in a head of "
                f"{head_size}; it must be at most 1"
            )
        return head_size, int(head_size * factor)


def _sections_anywhere(fields: Fields) -> Any:
    """Models that we do not know keep it under other parents, such as llm_config."""
    for name in _SECTION_NAMES:
        if fields.get(name) is not None:
            return fields[name]
    parents = (value for value in fields.values() if type(value) is dict)
    return next((found for found in map(_sections_anywhere, parents) if found is not None), None)


def _present(fields: Fields) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _mapping(name: str, value: Any) -> Fields:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, got {show(value)}")
    return value
