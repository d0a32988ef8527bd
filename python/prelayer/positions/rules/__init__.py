"""A file for each position rule, and the choice of one for a config."""

import importlib
from typing import Any

from prelayer._checks import show
from prelayer.config.reader import read_config
from prelayer.positions.rules.base import Rule
from prelayer.registry import family
from prelayer.registry.language import is_text_part, model_type_of
from prelayer.registry.rope import Rope
from prelayer.registry.table import known_families

# audio_chunks.py defines AudioChunks, and so on.
RULES: dict[str, type[Rule]] = {
    name: getattr(importlib.import_module(f"{__name__}.{name}"), name.title().replace("_", "")) for name in family.RULES
}
_FAMILIES = known_families()


def rule_of(config: Any, has_media: bool, downsample_mode: Any = None, *, plain: bool = False) -> Rule | None:
    """None for a model with 1-D positions. `plain` refuses the families that `place_media` does not cover."""
    fields = read_config(config)
    model_type = model_type_of(fields)
    if (known := _FAMILIES.get(model_type)) is not None and not ("architectures" in fields and is_text_part(fields)):
        if plain and RULES[known.rule].needs_tokens:
            raise ValueError(
                f"place_media covers families whose media are plain grids, and those of {model_type} are not (its "
                f"rule is {known.rule!r}): use build_layout, with the token ids"
            )
        return RULES[known.rule](model_type, known, fields, downsample_mode)
    if has_media and (whole := [name for name in _FAMILIES if model_type.startswith(f"{name}_")]):
        raise ValueError(
            f"config's model_type is {show(model_type)}, which is taken for a part of {max(whole, key=len)}; media "
            "need the whole model's config, or a family from prelayer.register_family"
        )
    if has_media and known is not None:
        raise ValueError(f"config's architectures, {show(fields['architectures'])}, name a model that takes no media")
    if not is_text_part(fields) and (sections := Rope(fields).sections) is not None:
        raise ValueError(
            f"config has an mrope_section, {show(sections)}, but its model_type {show(model_type)} is unknown. Add it "
            f"with prelayer.register_family. Known: {', '.join(sorted(_FAMILIES))}"
        )
    if has_media and not model_type:
        raise ValueError(f"config needs a model_type to place media, got {show(fields)}")
    if has_media and model_type.strip().lower() in _FAMILIES:  # 1-D positions would be a silent guess
        raise ValueError(f"config's model_type is {show(model_type)}, which is unknown: names must match exactly")
    return None


def num_text_rows(config: Any) -> int:
    """The axes of a model with 1-D positions. The text part of an M-RoPE model still takes a row for each of its."""
    fields = read_config(config)
    if not is_text_part(fields):
        return 1
    rule = _FAMILIES.get(name := model_type_of(fields)) or _FAMILIES[name.removesuffix("_text")]
    return family.RULES[rule.rule][0] or len(Rope(fields).sections or [0])
