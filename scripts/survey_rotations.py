"""The part of the survey that runs models: which entry makes `Rotary.from_config` rotate as a type's attention does.

A tiny model is run with its defaults, and then with one field changed at a time. The entry that reproduces the most
runs is taken, and whatever it does not reproduce is written down, to be refused.
"""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from prelayer.registry.model_info import ModelInfo
from prelayer.registry.rotary_spec import PAIRINGS, SECTION_LAYOUTS
from prelayer.registry.table import MODEL_INFO

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import rotations

FACTS = ("pairing", "partial", "rotates_tail", "width_field", "base_field", "section_layout", "mrope_section")
FACTS += ("switch", "even_heads", "reads_alpha", "needs_partial", "conditions", "own_scalings")
_SUSPECTS = re.compile(r".*(rope|rotary|theta|head_dim|head_size|channels|position_embedding_type|base).*")
# Tried on every type, since a class may take them from its keywords.
_UNDECLARED = {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "rotary_pct": 0.5, "rotary_dim": 16, "head_dim": 32}


class Run(NamedTuple):
    fields: dict[str, Any]
    config: Any
    turns: list[rotations.Turn]


def rotation(name: str, facts: dict[str, Any]) -> dict[str, Any]:
    """`facts` are those of its config. Empty if the type does not rotate, cannot be run, or fits no entry."""
    if name not in transformers.CONFIG_MAPPING or not rotations.may_rotate(name):
        return {}
    known = MODEL_INFO.get(name, ModelInfo())
    try:
        fields = rotations.small_fields(name)
        sections = rotations.sections_of(_small_model(name, fields))
    except Exception:
        return {}
    by_turns = isinstance(known.mrope_section, int)  # which the table gives
    num_axes = known.mrope_section if by_turns else len(sections or [0])
    info = ModelInfo(**facts)._replace(scalings=known.scalings, mrope_section=known.mrope_section if by_turns else None)

    def run(changes: dict[str, Any]) -> Run | None:
        with contextlib.suppress(Exception):  # transformers has no answer to compare with
            model = _small_model(name, fields | changes)
            return Run(fields | changes, model.config, rotations.turns_of(model, num_axes))
        return None

    def is_wrong(found: dict[str, Any], each: Run) -> bool | None:
        """None if it is refused."""
        with mock.patch.dict(MODEL_INFO, {name: info._replace(**found)}):
            answers = []
            for config in ({"model_type": name, **each.fields}, each.config):
                with contextlib.suppress(TypeError, ValueError):
                    answers.append(not each.turns or rotations.largest_error(config, each.turns) > rotations.TOLERANCE)
            return any(answers) if answers else None

    if not (plain := run({})) or not plain.turns:
        return {}
    default = {"mrope_section": sections} if sections and "mrope_section" not in str(fields) else {}
    fits = [found for found in _candidates(num_axes) if is_wrong(found | default, plain) is False]
    if not fits:
        return {}
    changed = {field: each for field, value in _changes(plain.config) if (each := run({field: value}))}
    kinds = [(kind, each) for kind, new in rotations.rope_changes(plain.config, sections) if (each := run(new))]

    def score(found: dict[str, Any]) -> int:
        return sum(is_wrong(found | default, each) is False for _, each in (*changed.items(), *kinds))

    found = max(fits, key=score) | default
    kinds = [(kind, each) for kind, each in kinds if is_wrong(found, each)]
    for quirk in ("reads_alpha", "needs_partial"):
        if is_wrong(found | {quirk: True}, plain) is False:
            found[quirk] = any(not is_wrong(found | {quirk: True}, each) for _, each in kinds)
    conditions: dict[str, Any] = {}
    wrong = sorted({kind for kind, each in kinds if is_wrong(found, each)})
    if wrong and not hasattr(plain.config, "rope_parameters"):  # its frequencies are fixed
        conditions, wrong = {field: [None, None] for field in ("rope_parameters", "rope_scaling")}, []
    if "default" in wrong:
        return {}
    for field, each in changed.items():
        if not is_wrong(found, each):
            continue
        value = getattr(plain.config, field, None)
        others = (other for other in PAIRINGS if is_wrong(found | {"pairing": other}, each) is False)
        if isinstance(value, bool) and "switch" not in found and (other := next(others, None)):
            found["switch"] = [field, value, other]
        elif field == "head_dim":
            found["even_heads"] = True
        else:
            conditions[field] = [getattr(type(plain.config)(), field, None), value]
    return found | {"conditions": conditions, "own_scalings": wrong}


def _small_model(name: str, fields: dict[str, Any]) -> Any:
    with torch.device("meta"):
        size = rotations.small_model(name, fields).num_parameters()
    if size > 30_000_000:
        raise MemoryError(f"{size} parameters")
    return rotations.small_model(name, fields)


def _candidates(num_axes: int) -> Iterator[dict[str, Any]]:
    """The plainest come first, and win a tie."""
    layouts = [None] if num_axes == 1 else [layout for layout in SECTION_LAYOUTS if layout != "axial"]
    widths = [{}, {"partial": True}, {"rotates_tail": True}, {"base_field": "layer_rope_theta"}]
    widths += [{"width_field": "rotary_dim", "partial": partial} for partial in (False, True)]
    for width, pairing, layout in itertools.product(widths, PAIRINGS, layouts):
        yield {"pairing": pairing, **width, "section_layout": layout}


def _changes(config: Any) -> Iterator[tuple[str, Any]]:
    """Another value for each flag, and for each field whose name suggests that it bears on rotation."""
    common = vars(transformers.PreTrainedConfig())
    own = {name: value for name, value in vars(config).items() if name not in common and not name.startswith("_")}
    for name, value in (dict.fromkeys(_UNDECLARED) | own).items():
        if isinstance(value, bool):
            yield name, not value
        elif not _SUSPECTS.fullmatch(name) or isinstance(value, dict | set):
            continue
        elif isinstance(value, list):
            yield name, [_other(entry) for entry in value]
        else:
            yield name, _UNDECLARED.get(name, 500.0) if value is None else _other(value)


def _other(value: Any) -> Any:
    if isinstance(value, str):
        return "absolute"
    return value if value in (None, 0, 1) and type(value) is not float else type(value)(value / 2)
