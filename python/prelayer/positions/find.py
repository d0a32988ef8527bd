"""Finds the media of each prompt: as a processor writes them, or else as a trainer leaves them."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from prelayer.positions.inputs.matching import UnclearGridsError, drop_masked, drop_spare
from prelayer.positions.inputs.processor import Source
from prelayer.positions.inputs.rollouts import Rollouts
from prelayer.positions.items import Item, Prompt
from prelayer.positions.rules.base import Rule

_ADVICE = (
    "With strict=False, position_ids takes this: a placeholder with no start marker is text, a grid with no tokens is "
    "passed over, and grids may come row by row"
)


def find_media(
    model: Rule, ids: Tensor, prompts: list[Prompt], outputs: Mapping[str, Any], strict: bool
) -> list[list[Item]]:
    if not model.counts_tokens:
        return _read(Source(model, ids, outputs), model, prompts)
    if not strict:
        return _read_rollouts(model, ids, prompts, outputs)
    try:
        return _read(Source(model, ids, outputs), model, prompts)
    except (TypeError, ValueError) as error:
        refusal = error
    with contextlib.suppress(TypeError, ValueError):
        drop_masked(source := Source(model, ids, outputs), prompts)
        return _read(source, model, prompts)
    try:
        _read_rollouts(model, ids, prompts, outputs)
        advice = _ADVICE
    except UnclearGridsError as error:
        advice = str(error)
    except (TypeError, ValueError):
        raise refusal from None
    raise type(refusal)(f"{refusal}. {advice}")


def _read_rollouts(model: Rule, ids: Tensor, prompts: list[Prompt], outputs: Mapping[str, Any]) -> list[list[Item]]:
    source = Rollouts(model, ids, outputs)
    drop_masked(source, prompts)
    drop_spare(source, prompts)
    return _read(source, model, prompts)


def _read(source: Source, model: Rule, prompts: list[Prompt]) -> list[list[Item]]:
    found = model.find_all(source, prompts)
    source.finish()
    return found
