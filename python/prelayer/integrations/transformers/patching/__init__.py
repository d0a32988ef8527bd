"""Checks that a model can be patched, and then changes all of it or nothing."""

import re
import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from prelayer._checks import show
from prelayer.config.reader import read_config
from prelayer.integrations.transformers.patching import classes, media, rotation
from prelayer.models.table import ROWS
from prelayer.positions.build import position_ids

MODEL_TYPES = tuple(name for name, row in ROWS.items() if row.patchable)
_OLDEST, _NEWEST = (5, 17), (5, 27)

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model, *, max_model_len: int | None = None) -> _Model:
    """Changes this one instance, and returns it. Its parameters and state dict stay as they are.

    Args:
        model: A transformers model of one of `MODEL_TYPES`, or a module that wraps one, as PEFT's do. One that is
            already patched is patched anew.
        max_model_len: Needed under dynamic and longrope scaling, whose frequencies it fixes.
    """
    _check_version()
    core = _core(model)
    if core.config.model_type not in MODEL_TYPES:
        raise ValueError(
            f"model is a {type(core).__name__}, of model_type {show(core.config.model_type)}, but patch covers only "
            f"{', '.join(MODEL_TYPES)}"
        )
    text = getattr(core, "language_model", core)
    fields = dict(read_config(core.config))
    rope = rotation.rotary_for(fields, text.rotary_emb, max_model_len)

    plan: list[tuple[nn.Module, classes.Overrides]] = [(text.rotary_emb, rotation.embedding_overrides)]
    plan += [(layer.self_attn, rotation.attention_overrides) for layer in text.layers]
    if text is not core:
        plan.append((core, media.model_overrides))
    if hasattr(text, "_deepstack_process"):
        plan.append((text, media.deepstack_overrides))
    moves = [(module, _patched_class(module, overrides)) for module, overrides in plan]
    if (family := ROWS[core.config.model_type].family) and family.video in ("grid", "timed"):
        _warn_if_videos_move(core, fields)

    unpatch(model)
    for module, cls in moves:
        classes.move(module, cls)
    text.rotary_emb.add_module(rotation.ROTARY, rope)
    if text is not core:
        setattr(core, media.FIELDS, fields)
        text.register_forward_pre_hook(media.merge_hook, prepend=True, with_kwargs=True)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, also on a copy of the patched model. A model that is not patched is left alone."""
    core = _core(model)
    modules = list(core.modules())
    for module in modules:
        if classes.unpatched_class(module) not in (None, type(module).__base__):
            raise ValueError(f"model has a {type(module).__name__}, a class that was swapped in after patch")
    for module in modules:
        if (cls := classes.unpatched_class(module)) is not None:
            classes.move(module, cls)
        module._modules.pop(rotation.ROTARY, None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is media.merge_hook]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    vars(core).pop(media.FIELDS, None)
    return model


def is_patched(model: nn.Module) -> bool:
    return any(classes.unpatched_class(module) is not None for module in _core(model).modules())


def _check_version() -> None:
    import transformers

    release = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
    if not _OLDEST <= release <= _NEWEST:
        raise RuntimeError(
            "patch supports transformers {}.{} to {}.{}, ".format(*_OLDEST, *_NEWEST)
            + f"but {transformers.__version__} is installed"
        )


def _core(model: Any) -> Any:
    """The model without its head and wrappers."""
    from transformers import PreTrainedModel

    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module.base_model
    raise TypeError(f"model must be a transformers model, or a module that wraps one, got {type(model).__name__}")


def _patched_class(module: nn.Module, overrides: classes.Overrides) -> type:
    base = classes.unpatched_class(module) or type(module)
    if not base.__module__.startswith("transformers.models."):
        raise ValueError(
            f"model has a {base.__name__} from {base.__module__}, but patch knows only transformers' own classes: "
            "call it before other code changes the model"
        )
    cls = classes.subclass(base, overrides)
    classes.check_movable(module, *(name for name, value in vars(cls).items() if callable(value)))
    return cls


def _warn_if_videos_move(core: Any, fields: dict[str, Any]) -> None:
    """Older releases cut a video's interval to whole seconds, and start the text after a long video inside it."""
    import transformers

    merge = core.config.vision_config.spatial_merge_size
    types = torch.tensor([[0, 2, 2, 2, 0]], device="cpu")
    probe: dict[str, Any] = {
        "input_ids": types * core.config.video_token_id // 2,
        "mm_token_type_ids": types,
        "video_grid_thw": torch.tensor([[3, merge, merge]], device="cpu"),
        "second_per_grid_ts": torch.tensor([1.5], device="cpu"),
    }
    own: Any = classes.unpatched_class(core) or type(core)
    theirs, ours = own.get_rope_index(core, **probe)[0], position_ids(fields, **probe)[0]
    if not torch.equal(theirs, ours):
        warnings.warn(
            f"transformers {transformers.__version__} places some videos differently from 5.27, which the patched "
            f"model follows: a token, three frames and a token are at times {ours[0, 0].tolist()}, not "
            f"{theirs[0, 0].tolist()}",
            stacklevel=3,
        )
