"""Says which of a config's fields have no effect, and where transformers would read a file differently."""

from collections.abc import Iterator, Mapping

from prelayer._checks import show
from prelayer.registry.language import SIZE_FIELDS, Fields
from prelayer.registry.rope import ROPE_FIELDS, Rope
from prelayer.registry.rotary_spec import LAYOUT_FIELDS, SCALING_FIELDS

# Fields beside rope_parameters, by the parameter that they give in one model type or another.
_LOOSE = {
    **dict.fromkeys(["rope_theta", "rotary_emb_base", "rope_local_base_freq"], "rope_theta"),
    **dict.fromkeys(["partial_rotary_factor", "rotary_pct"], "partial_rotary_factor"),
}


def rope_warnings(rope: Rope) -> list[str]:
    layers = [rope.settings(layer_type) for layer_type in rope.layer_types or [""]]
    found = [*_of_places(rope), *_of_loose_fields(rope, layers), *_of_both_spellings(rope)]
    return list(dict.fromkeys([*found, *(warning for settings in layers for warning in _of_settings(rope, settings))]))


def _of_places(rope: Rope) -> Iterator[str]:
    """We take a value that the file states over a default, where transformers takes the default."""
    model = rope.model
    own, *outer = model.levels
    if model.lacks:
        names = [name for name in (*SIZE_FIELDS, "max_position_embeddings", *ROPE_FIELDS) if own.get(name) is not None]
        if names:
            yield f"{', '.join(names)} are read from the top level, but transformers reads only {model.lacks}"
    inside = {**rope.parameters, **rope.scaling} if any(own.get(name) for name in ROPE_FIELDS[1:]) else {}
    names = [name for name in _LOOSE if _LOOSE[name] not in inside and not rope.layer_types]
    names += [] if any(own.get(name) is not None for name in ROPE_FIELDS) else ROPE_FIELDS[1:]
    for name in names:
        if own.get(name) is None and any(level.get(name) is not None for level in outer):
            yield f"{name} is taken from outside {model.path[-1]}, where transformers does not look"


def _of_loose_fields(rope: Rope, layers: list[dict[str, object]]) -> Iterator[str]:
    info, own = rope.model.info, rope.model.levels[0]
    for name, key in _LOOSE.items():
        used = [settings[key] for settings in layers if key in settings]
        if (value := own.get(name)) is not None and value not in used and (info.rotates or (used and name == key)):
            instead = f"{key} {' and '.join(map(show, used))} is used" if used else "it is not read"
            yield f"{name} is {show(value)}, but as in transformers {instead}"
    kind = rope.typed(rope.scaling).get("rope_type", "default")
    if kind not in ("default", *(settings["rope_type"] for settings in layers)):
        yield f"rope_scaling is {show(kind)}, but as in transformers it is not read; write it into rope_parameters"
    if rope.layer_types and (flat := [key for key, value in rope.parameters.items() if not isinstance(value, Mapping)]):
        yield f"rope_parameters has {show(flat)}, but only its entries for each layer type are read"


def _of_both_spellings(rope: Rope) -> Iterator[str]:
    if rope.layer_types or not rope.parameters or not rope.scaling:
        return
    parameters, scaling = rope.typed(rope.parameters), rope.typed(rope.scaling)
    if "rope_type" in scaling and _scaling_only(parameters) not in ({}, _scaling_only(scaling)):
        yield "rope_scaling is used, and the other scaling in rope_parameters is not"
    for key in ("rope_theta", "partial_rotary_factor"):
        otherwise = rope.field(key) or rope.model.info.rope.get("", {}).get("given", {}).get("defaults", {}).get(key)
        if key not in scaling and otherwise is not None and parameters.get(key, otherwise) != otherwise:
            yield f"{key} {show(parameters[key])} is kept, but transformers drops rope_parameters for rope_scaling"


def _scaling_only(source: Fields) -> dict[str, object]:
    return {key: value for key, value in source.items() if key not in (*LAYOUT_FIELDS, "type") and value != "default"}


def _of_settings(rope: Rope, settings: Fields) -> Iterator[str]:
    info, kind = rope.model.info, settings["rope_type"]
    if kind not in SCALING_FIELDS:
        effect = "; its factor is taken to multiply the length" if "factor" in settings else ""
        yield f"rope_type is {show(kind)}, an unknown scaling{effect}"
    unused = rope.unused(settings)
    is_read = info.partial or info.rotates_tail or kind == "proportional"
    if info.rotates and not is_read and settings.get("partial_rotary_factor", 1) != 1:
        unused.append("partial_rotary_factor")
    if info.rotates and settings.get("mrope_interleaved") not in (None, info.section_layout == "interleaved"):
        unused.append("mrope_interleaved")
    for key in unused:
        yield f"the rope parameter {show(key)}, {show(settings[key])}, has no effect, here or in transformers"
