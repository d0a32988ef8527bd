"""Makes an override of the rope fields mean the same whichever spelling it and the file use.

transformers 5 keeps the base and the sections in the dict that holds the scaling. Whoever replaces that dict to change
the scaling has not asked for another base.
"""

from collections.abc import Mapping
from typing import Any, cast

from prelayer._checks import show
from prelayer.registry.language import Fields
from prelayer.registry.rope import ROPE_FIELDS, Rope, rope_level
from prelayer.registry.rotary_spec import LAYOUT_FIELDS, SECTION_NAMES

_PARAMETERS, _SCALING = _DICTS = ROPE_FIELDS[1:]
_LOOSE = ("rope_theta", "partial_rotary_factor")  # which may also stand beside the dicts


def reconcile(fields: dict[str, Any], before: Fields) -> None:
    """Changes the overridden `fields` in place. `before` is the file's `rope_level`."""
    rope = Rope(fields)
    own = cast(dict[str, Any], rope_level(rope.model))
    changed = [name for name in _DICTS if own.get(name) != before.get(name)]
    if rope.layer_types:
        _keep_layers(rope, own, before, changed)
    elif changed:
        _keep_layout(own, before, changed)
    for key in _LOOSE:
        if own.get(key) not in (None, before.get(key)):
            _outrank_the_files(own, before, key)


def _keep_layout(own: dict[str, Any], before: Fields, changed: list[str]) -> None:
    name = next((name for name in reversed(changed) if own.get(name)), changed[0])
    if len(changed) == 1 and _names_a_scaling(_dict(own, name)):
        own.pop(_SCALING if name == _PARAMETERS else _PARAMETERS, None)
    if lost := _lost(_merged(before), _merged(own)):
        own[name] = {**(own.get(name) or {"rope_type": "default"}), **lost}


def _keep_layers(rope: Rope, own: dict[str, Any], before: Fields, changed: list[str]) -> None:
    if _PARAMETERS not in changed:
        return
    old, new = _dict(before, _PARAMETERS), _dict(own, _PARAMETERS)
    if flat := [key for key, value in new.items() if not isinstance(value, Mapping | None) and value != old.get(key)]:
        raise ValueError(
            f"rope_parameters has {show(flat)}, but this model has one for each layer type: put them under "
            f"{' or '.join(rope.layer_types)}"
        )
    for layer_type in new.keys() & rope.layer_types:
        asked = rope.typed(_dict(new, layer_type)).get("rope_type")
        if _SCALING not in changed and asked not in (None, used := rope.settings(layer_type)["rope_type"]):
            raise ValueError(
                f"rope_parameters gives {layer_type} rope_type {show(asked)}, but the file's rope_scaling gives it "
                f"{show(used)}: override rope_scaling too, with None"
            )
    for layer_type, layer in old.items():
        if isinstance(layer, Mapping) and layer_type not in new:
            new[layer_type] = dict(layer) if own.get(_PARAMETERS) else {"rope_type": "default", **_lost(layer, {})}
        elif isinstance(layer, Mapping) and new[layer_type] is not None:
            new[layer_type] = {**new[layer_type], **_lost(layer, new[layer_type])}
    if new:
        own[_PARAMETERS] = new


def _outrank_the_files(own: dict[str, Any], before: Fields, key: str) -> None:
    """A value inside a dict counts over one beside it."""
    for name in _DICTS:
        if key in _dict(own, name) and own[name][key] == _merged(before).get(key):
            own[name] = {**own[name], key: own[key]}


def _lost(old: Fields, new: Fields) -> dict[str, Any]:
    """A null in `new` asks for the default."""
    stated = {*new, *(SECTION_NAMES if new.keys() & SECTION_NAMES else ())}
    return {key: old[key] for key in LAYOUT_FIELDS if key not in stated and old.get(key) is not None}


def _names_a_scaling(section: Fields) -> bool:
    return bool(section.get("rope_type") or section.get("type"))


def _merged(level: Fields) -> dict[str, Any]:
    return _dict(level, _PARAMETERS) | _dict(level, _SCALING)


def _dict(level: Fields, name: str) -> dict[str, Any]:
    """A copy. The file's value may be anything, if the override is there to mend it."""
    return dict(value) if isinstance(value := level.get(name), Mapping) else {}
