"""Reads a config's RoPE fields, wherever its release of transformers kept them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from prelayer._checks import bounded, positive, show
from prelayer._files import without_point
from prelayer._text import shortened
from prelayer.registry.family import RULES
from prelayer.registry.language import Fields, LanguageModel, is_text_part, section_of
from prelayer.registry.rotary_spec import (
    LAYOUT_FIELDS,
    SCALING_ALIASES,
    SECTION_NAMES,
    TRAINED,
    RotarySpec,
    unread_fields,
)

ROPE_FIELDS = ("rope_theta", "rope_parameters", "rope_scaling")
# Fields that may stand beside rope_parameters instead of inside, unless the entry names others.
_LOOSE = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}


class Rope:
    """The rotary side of the fields that `read_config` returns."""

    def __init__(self, fields: Fields) -> None:
        self.model = model = LanguageModel(fields)
        self._fields, self._info = fields, model.info
        own = rope_level(model)
        self.parameters, self.scaling = (_present(section_of(own, name)) for name in ROPE_FIELDS[1:])
        named = [name for name, value in {**self.scaling, **self.parameters}.items() if isinstance(value, Mapping)]
        # The kinds of layer that have settings of their own. Empty if all layers are alike.
        self.layer_types = list(dict.fromkeys([*named, *filter(None, model.info.rope)]))

    def typed(self, source: Fields) -> dict[str, Any]:
        """`rope_parameters` or `rope_scaling`, with any scaling under the key and the name that it has today."""
        source, aliases = _present(source), {**SCALING_ALIASES, **(self._info.scalings or {})}
        given = [source[key] for key in ("rope_type", "type") if key in source]
        if not all(isinstance(kind, str) for kind in given):
            raise TypeError(f"rope_type must be a string, got {show(given)}")
        if not given:
            if "factor" in source:
                raise ValueError(f"rope_type is missing from the scaling {show(source)}")
            return source
        kind, older = aliases.get(given[0], given[0]), aliases.get(given[-1], given[-1])
        if older not in (kind, "default"):  # transformers leaves type "mrope" beside any rope_type
            raise ValueError(f"rope_type is {show(given[0])}, but the older key type says {show(given[-1])}")
        if "mrope" in given and not self._info.mrope_section and "mrope_section" not in source:
            raise ValueError("mrope_section is missing; expected a list, because rope_type is 'mrope'")
        return {**source, "rope_type": kind}

    def settings(self, layer_type: str | None = None) -> dict[str, Any]:
        """One flat dict, as transformers 5 spells it."""
        layer = self._info.rope.get(layer_type or "") or self._info.rope.get("", {})
        parameters: Fields = self.parameters
        if not parameters and not self.scaling:
            parameters = self.model.assumed.get("rope_parameters", {})
        scaling: Fields = self.scaling
        if self.layer_types:
            if layer_type not in self.layer_types:
                known = shortened(", ".join(self.layer_types))
                raise ValueError(f"layer_type must be one of {known}, got {show(layer_type)}")
            parameters = section_of(parameters, layer_type)
        if layer.get("unscaled") or not scaling.keys().isdisjoint(self.layer_types):
            scaling = section_of(scaling, layer_type or "")
        facts = layer.get("given" if parameters else "scaled" if scaling else "absent") or layer.get("given", {})
        parameters, scaling = self.typed(parameters), self.typed(scaling)
        if "rope_type" in scaling:  # as in transformers, the one scaling replaces the other
            parameters = {key: value for key, value in parameters.items() if key in LAYOUT_FIELDS}
        loose = _present({key: self.field(name) for key, name in facts.get("loose", _LOOSE).items()})
        settings = {"rope_type": "default", **facts.get("defaults", {}), **loose, **parameters, **scaling}
        if settings["rope_type"] in ("llama3", "longrope", "yarn"):
            inner, outer = settings.get(TRAINED, self.model.get("max_position_embeddings")), self.model.get(TRAINED)
            settings[TRAINED] = inner if self.layer_types or outer is None else outer
        return settings

    def all_settings(self) -> dict[str, Any]:
        """The rope_parameters that transformers would hold."""
        return {layer_type: self.settings(layer_type) for layer_type in self.layer_types} or self.settings()

    @property
    def short_length(self) -> int | None:
        """Under longrope, the trained length: up to it, the short factors are used."""
        layers = (self.settings(layer_type) for layer_type in self.layer_types or [""])
        lengths = [each[TRAINED] for each in layers if each["rope_type"] == "longrope" and each[TRAINED] is not None]
        return min((bounded(TRAINED, without_point(length), 1) for length in lengths), default=None)

    def unused(self, settings: Fields) -> list[str]:
        """Of `settings`, the parameters that have no effect in transformers."""
        unused = unread_fields(settings)
        if self._info.rope or self._info.rotates:
            unused += settings.keys() & {
                *["alpha"] * (not self._info.reads_alpha),
                *["truncate"] * bool(self.layer_types),
            }
        return [key for key in unused if key not in self._info.rope_extras]

    def field(self, name: str) -> Any:
        """A field beside rope_parameters."""
        levels = (*self.model.levels, self.model.assumed)
        return next((level[name] for level in levels if level.get(name) is not None), None)

    @property
    def sections(self) -> Any:
        """The mrope_section of an M-RoPE model, known to us or not, unchecked. None for any other."""
        for layer_type in self.layer_types or [""]:
            if (sections := self._sections(self.settings(layer_type))) is not None:
                return sections
        return None if self._info.rotates else _sections_anywhere(self._fields)

    @property
    def num_dims(self) -> int:
        """The number of position axes."""
        count, family = 1, self.model.family
        if (sections := self.sections) is not None:
            if not isinstance(sections, list | tuple) or not sections:
                raise ValueError(f"mrope_section must be a list with a count for each axis, got {show(sections)}")
            count = len([bounded("each entry of mrope_section", without_point(entry), 0) for entry in sections])
        return 1 if is_text_part(self._fields) else (family and RULES[family.rule][0]) or count

    @property
    def is_known(self) -> bool:
        return self._info.rotates or self._kwargs is not None

    def spec(self, layer_type: str | None = None) -> RotarySpec:
        info, model = self._info, self.model
        if (given := self._kwargs) is not None:
            known = [field.name for field in dataclasses.fields(RotarySpec)]
            if not {"head_size", "rotary_dim"} <= set(given) <= set(known):
                raise ValueError(
                    f"rotary_kwargs must have head_size and rotary_dim, and may have {', '.join(known[2:])}; got "
                    f"{show(list(given))}"
                )
            return RotarySpec(**given)
        if info.pairing is None:
            raise ValueError(
                f"model_type {show(model.model_type)} has no known rotary layout, and a guess could pair the wrong "
                "dimensions: pass its sizes to Rotary(...)"
            )
        self._check_conditions()
        pairing = info.pairing
        if info.switch and bool(model.levels[0].get(*info.switch[:2])) != info.switch[1]:
            pairing = info.switch[2]
        settings = self.settings(layer_type) | self._base_of(layer_type)
        head_size, turning = self._sizes(settings, layer_type)
        sections = self._sections(settings)
        if isinstance(turns := info.mrope_section, int):
            sections = [len(range(axis, turning // 2, turns)) for axis in range(turns)]
        if (sections is None) != (info.section_layout is None):
            problem = "needs an mrope_section" if sections is None else f"has no use for mrope_section {show(sections)}"
            raise ValueError(f"model_type {model.model_type!r} {problem}")
        if (kind := settings["rope_type"]) in info.own_scalings:
            raise ValueError(f"model_type {model.model_type!r} has a formula of its own for rope_type {show(kind)}")
        if info.scalings is None and kind != "default":
            raise ValueError(f"model_type {model.model_type!r} allows no scaling, got rope_type {show(kind)}")
        length, layout = without_point(model.get("max_position_embeddings")), info.section_layout or "chunked"
        unused = {*self.unused(settings), *unread_fields(settings)}
        settings = {key: value for key, value in settings.items() if key not in unused}
        base = settings.get("rope_theta", RotarySpec.base)
        return RotarySpec(head_size, turning, length, base, settings, pairing, sections, layout, info.rotates_tail)

    @property
    def _kwargs(self) -> Fields | None:
        """What the config rules of the GTE, Jina and Nomic encoders leave."""
        for level in self.model.levels:
            if level.get("rotary_kwargs") is not None:
                return section_of(level, "rotary_kwargs")
        return self._fields if "head_size" in self._fields and "base" in self._fields else None

    def _check_conditions(self) -> None:
        model, conditions = self.model, dict(self._info.conditions)
        if self._info.even_heads and model.levels[0].get("head_dim") is not None:
            conditions["head_dim"] = None, model.size("hidden_size") // model.size("num_attention_heads")
        for name, (default, described) in conditions.items():
            if (value := model.levels[0].get(name, default)) != described and (value or described):
                raise ValueError(
                    f"the rotation of model_type {model.model_type!r} is known only where {name} is "
                    f"{show(described)}, got {show(value)}"
                )

    def _base_of(self, layer_type: str | None) -> dict[str, Any]:
        name = self._info.base_field
        if name is None or (bases := self.model.get(name)) is None:
            return {}
        if not isinstance(bases, list | tuple):
            raise TypeError(f"{name} must be a list, got {show(bases)}")
        if layer_type is not None and isinstance(kinds := self.model.get("layer_types"), list):
            bases = [base for base, kind in zip(bases, kinds, strict=False) if kind == layer_type]
        if len(distinct := {positive(f"each {name}", base) for base in bases if base}) != 1:
            raise ValueError(
                f"{name} must give the layers of layer_type {show(layer_type)} one base, got {show(sorted(distinct))}"
            )
        return {"rope_theta": distinct.pop()}

    def _sections(self, settings: Fields) -> Any:
        family, own = self.model.family, self._info.mrope_section
        default = own if isinstance(own, Sequence) else family and family.defaults.get("mrope_section")
        sections = next((settings[name] for name in SECTION_NAMES if name in settings), default)
        return list(map(without_point, sections)) if isinstance(sections, list) else sections

    def _sizes(self, settings: Fields, layer_type: str | None) -> tuple[int, int]:
        info, model = self._info, self.model
        if info.rotates_tail:
            size = model.size("qk_rope_head_dim")
            return model.size("qk_nope_head_dim", low=0) + size, size
        size = model.head_size_of(layer_type)
        if info.needs_partial and "partial_rotary_factor" not in settings:
            raise ValueError(f"model_type {model.model_type!r} needs a partial_rotary_factor in its rope_parameters")
        is_partial = info.partial and settings["rope_type"] != "proportional"  # whose other pairs have frequency 0
        factor = positive("partial_rotary_factor", settings.get("partial_rotary_factor", 1)) if is_partial else 1
        if factor > 1:
            raise ValueError(
                f"partial_rotary_factor is {factor}, which makes rotary_dim {size * factor:g} in a head of {size}; it "
                "must be at most 1"
            )
        if info.width_field is None or model.get(info.width_field) is None:
            if info.width_field and not info.partial:
                raise ValueError(f"model_type {model.model_type!r} needs a {info.width_field}, got None")
            return size, int(size * factor)
        width = model.size(info.width_field)
        if info.partial and (not is_partial or "partial_rotary_factor" in settings) and width != int(size * factor):
            raise ValueError(f"{info.width_field} is {width}, but the rope parameters make it {int(size * factor)}")
        return size, width


def rope_level(model: LanguageModel) -> Fields:
    """The one level whose rope fields count, or half of an outer scaling would mix into the language model's own."""
    stating = (level for level in model.levels if any(level.get(name) is not None for name in ROPE_FIELDS))
    return next(stating, model.levels[0])


def assumed(root: Fields, section: Fields, name: str) -> Any:
    """What transformers gives for a field that `section` lacks, if that is the language model's in `root`."""
    model = LanguageModel(root)
    if model.levels[0] is not section or not model.info.defaults:
        return None
    if name in ("rope_parameters", "rope_theta") and model.info.rope:
        parameters = Rope(root).all_settings()
        return parameters if name == "rope_parameters" else parameters.get(name)
    if name == "head_dim" and not model.info.odd_heads and model.get(name) is None:
        return model.head_size or None
    return model.get(name)


def _sections_anywhere(fields: Fields) -> Any:
    """A model that we do not know may keep it under any parent."""
    for name in SECTION_NAMES:
        if fields.get(name) is not None:
            return fields[name]
    parents = (value for value in fields.values() if type(value) is dict)
    return next((found for found in map(_sections_anywhere, parents) if found is not None), None)


def _present(fields: Fields) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
