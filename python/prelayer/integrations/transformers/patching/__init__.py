"""Checks that a model can be patched, and then changes all of it or nothing."""

import warnings
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from prelayer._checks import bounded
from prelayer.config.reader import read_config
from prelayer.integrations.transformers import internals
from prelayer.integrations.transformers.patching import angles, classes, flow, media, rotation
from prelayer.integrations.transformers.patching.plan import Plan
from prelayer.models.rotary_spec import MAX_LENGTH
from prelayer.models.table import ROWS
from prelayer.positions.build import position_ids

_OLDEST, _NEWEST = (5, 17), (5, 27)

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model, *, max_model_len: int | None = None) -> _Model:
    """Changes this one instance, and returns it. Its parameters and state dict stay as they are.

    Args:
        model: A transformers model with rotary positions, or a module that wraps one, as PEFT's do. One that is
            already patched is patched anew.
        max_model_len: Fixes the frequencies of dynamic and longrope scaling at those of this length. By default they
            follow each call's length, as in transformers.
    """
    _check_version()
    if max_model_len is not None:
        max_model_len = bounded("max_model_len", max_model_len, 1, MAX_LENGTH)
    whole = _whole(model)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():  # for the probes
        plan = Plan(whole, max_model_len)
        if (core := plan.merger) is not None:
            fields = dict(read_config(core.config))
            if (family := ROWS[core.config.model_type].family) and family.video in ("grid", "timed"):
                _warn_if_videos_move(core, fields)

        unpatch(model)
        for embedding, measured in plan.embeddings.items():
            setattr(embedding, angles.MEASURED, measured)
            angles.follow(embedding)
        if core is not None:
            setattr(core, media.FIELDS, fields)
            core.language_model.register_forward_pre_hook(media.merge_hook, prepend=True, with_kwargs=True)
        for module, cls in plan.moves.items():
            classes.move(module, cls)
        _allow_flows(plan)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, also on a copy of the patched model. A model that is not patched is left alone."""
    modules = list(_whole(model).modules())
    for module in modules:
        if classes.unpatched_class(module) not in (None, type(module).__base__):
            raise ValueError(f"model has a {type(module).__name__}, a class that was swapped in after patch")
    for module in modules:
        if (cls := classes.unpatched_class(module)) is not None:
            classes.move(module, cls)
        for name in (angles.MEASURED, rotation.FLOW, media.FIELDS):
            vars(module).pop(name, None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is media.merge_hook]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    return model


def is_patched(model: nn.Module) -> bool:
    return any(classes.unpatched_class(module) is not None for module in _whole(model).modules())


def _check_version() -> None:
    if not _OLDEST <= internals.RELEASE <= _NEWEST:
        raise RuntimeError(
            "patch supports transformers {}.{} to {}.{}, but {}.{} is installed".format(
                *_OLDEST, *_NEWEST, *internals.RELEASE
            )
        )


def _whole(model: Any) -> Any:
    """The model without its wrappers."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise TypeError(f"model must be a transformers model, or a module that wraps one, got {type(model).__name__}")


def _allow_flows(plan: Plan) -> None:
    """Until this has run, every attention copies q and k."""
    found: dict[Any, tuple[rotation.Flow, ...]] = {}
    for attention in plan.attentions:
        if (likeness := flow.likeness(attention)) not in found:
            found[likeness] = flow.flows_of(attention, plan.embeddings)
        for norm in {getattr(attention, name) for each in found[likeness] for name in each.norms}:
            classes.move(norm, classes.subclass(classes.own_class(norm), rotation.norm_overrides))
        setattr(attention, rotation.FLOW, found[likeness])


def _warn_if_videos_move(core: Any, fields: dict[str, Any]) -> None:
    """Older releases cut a video's interval to whole seconds, and start the text after a long video inside it."""
    merge = core.config.vision_config.spatial_merge_size
    types = torch.tensor([[0, 2, 2, 2, 0]], device="cpu")
    probe: dict[str, Any] = {
        "input_ids": types * core.config.video_token_id // 2,
        "mm_token_type_ids": types,
        "video_grid_thw": torch.tensor([[3, merge, merge]], device="cpu"),
        "second_per_grid_ts": torch.tensor([1.5], device="cpu"),
    }
    theirs, ours = classes.own_class(core).get_rope_index(core, **probe)[0], position_ids(fields, **probe)[0]
    if not torch.equal(theirs, ours):
        warnings.warn(
            f"transformers {transformers.__version__} places some videos differently from 5.27, which the patched "
            f"model follows: a token, three frames and a token are at times {ours[0, 0].tolist()}, not "
            f"{theirs[0, 0].tolist()}",
            stacklevel=3,
        )
