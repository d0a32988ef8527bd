"""Puts the rotary op into transformers' own attention code.

The model's rotary embedding hands every layer a pair (cos, sin), which attention passes unread to
`apply_rotary_pos_emb`. Once patched, the pair is (positions, Rotary), and that name leads here.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from prelayer._torch import GLOBAL_FORWARD_HOOKS, forward_hooks
from prelayer.integrations.transformers.patching.classes import with_global
from prelayer.models.language import LanguageModel
from prelayer.rotary.module import Rotary

ROTARY = "prelayer_rotary"  # the name of the Rotary inside the model's rotary embedding


def embedding_overrides(base: Any) -> dict[str, Any]:
    def forward(self: nn.Module, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Any]:
        return position_ids if position_ids.dim() == 3 else position_ids[None], self._modules[ROTARY]

    return {"forward": forward}


def attention_overrides(base: Any) -> dict[str, Any]:
    copying = with_global(base.forward, "apply_rotary_pos_emb", _rotate)
    in_place = with_global(base.forward, "apply_rotary_pos_emb", _rotate_)
    home = base.__module__

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or _others_may_hold_q_or_k(self, home):
            return copying(self, *args, **kwargs)
        return in_place(self, *args, **kwargs)

    return {"forward": forward}


def _rotate(q: Tensor, k: Tensor, positions: Tensor, rope: Rotary) -> Any:
    return rope.forward(positions, q, k, heads_first=True)


def _rotate_(q: Tensor, k: Tensor, positions: Tensor, rope: Rotary) -> tuple[Tensor, Tensor]:
    rope.rotate_(positions, q, k, heads_first=True)
    return q, k


def _others_may_hold_q_or_k(attention: nn.Module, home: str) -> bool:
    """A hook, an adapter or a replaced method may keep what the last module before the rotation returns."""
    modules: dict[str, Any] = attention._modules
    for name in ("q_norm", "k_norm") if "q_norm" in modules else ("q_proj", "k_proj"):
        source = modules[name]
        is_stock = type(source) is nn.Linear or type(source).__module__ == home
        if not is_stock or forward_hooks(source) or "forward" in source.__dict__:
            return True
    return bool(GLOBAL_FORWARD_HOOKS)


def rotary_for(fields: dict[str, Any], embedding: Any, max_model_len: int | None) -> Rotary:
    """The Rotary that does what `embedding`, the model's own, does. `fields` are those of the model's config."""
    kind, theirs = embedding.rope_type, embedding.inv_freq
    follows_length = kind in ("dynamic", "longrope")
    if follows_length and max_model_len is None:
        raise ValueError(
            f"model has rope_type {kind!r}, whose frequencies transformers changes with the length of each call. "
            "prelayer fixes them once, so results would differ: pass max_model_len to accept those of that length"
        )
    if LanguageModel(fields).row.section_layout == "interleaved":
        sections = _interleaved_sections(embedding.mrope_section, len(theirs))
        text = fields["text_config"]
        text = {**text, "rope_parameters": {**text["rope_parameters"], "mrope_section": sections}}
        fields = {**fields, "text_config": text}
    rope = Rotary.from_config(fields, max_model_len=max_model_len, device=theirs.device)
    if "text_config" in fields and rope.num_dims != 3:
        raise ValueError(f"model must have an mrope_section of 3 entries, got {embedding.mrope_section}")
    if not follows_length and not theirs.is_meta and not _agrees(rope, theirs, embedding.attention_scaling):
        raise ValueError(
            f"model has rotary frequencies that its config's rope_parameters, {embedding.config.rope_parameters}, "
            "do not give: one of the two was changed after loading"
        )
    return rope


def _interleaved_sections(sections: list[int], num_pairs: int) -> list[int]:
    """transformers gives height and width every third pair for as long as there are any, and time the rest."""
    height, width = (min(sections[axis], len(range(axis, num_pairs, 3))) for axis in (1, 2))
    return [num_pairs - height - width, height, width]


def _agrees(rope: Rotary, frequencies: Tensor, scale: float) -> bool:
    """Up to the rounding that a cast of the model, to bfloat16 or float16, leaves in its frequencies."""
    return (
        rope.inv_freq.shape == frequencies.shape
        and torch.allclose(frequencies.float(), rope.inv_freq, rtol=2**-7, atol=2**-24)
        and abs(scale - rope.scale) < 1e-6
    )
