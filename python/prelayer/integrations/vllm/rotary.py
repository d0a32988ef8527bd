"""vLLM's M-RoPE layer with prelayer's kernel."""

from typing import Any

import torch
from torch import Tensor

from prelayer.rotary.module import Rotary

_PROBED_POSITIONS = 512


def rotary_layer(base: type) -> type:
    """A subclass of vLLM's `MRotaryEmbedding`. It keeps the cos/sin table, which some models read themselves."""

    class PrelayerMRotaryEmbedding(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.rope = _rotary_like(self)
            if not self.cos_sin_cache.is_meta:
                _require_agreement(self)

        # Not `forward_oot`, which vLLM chooses only on a platform that is not its own.
        def forward(
            self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
        ) -> tuple[Tensor, Tensor | None]:
            """In place, as vLLM's kernel is. vLLM's layer ignores `offsets` too."""
            self.rope.rotate_(positions, query, key, heads_first=False)
            return query, key

    return PrelayerMRotaryEmbedding


def _rotary_like(layer: Any) -> Rotary:
    """From the layer and not the config, since a model may build it with arguments of its own."""
    yarn = None
    if layer.scaling_factor is not None:
        yarn = {
            "rope_type": "yarn",
            "factor": layer.scaling_factor,
            "original_max_position_embeddings": layer.max_position_embeddings,
            "attention_factor": layer.mscale,
            **{name: getattr(layer, name) for name in ("beta_fast", "beta_slow", "truncate")},
        }
    return Rotary(
        layer.head_size,
        layer.rotary_dim,
        layer.max_position_embeddings,
        layer.base,
        yarn,
        pairing="halves" if layer.is_neox_style else "adjacent",
        sections=layer.mrope_section or None,
        section_layout="interleaved" if layer.mrope_section and layer.mrope_interleaved else "chunked",
        device=layer.cos_sin_cache.device,
    )


@torch.no_grad()
def _require_agreement(layer: Any) -> None:
    table, generator = layer.cos_sin_cache, torch.Generator().manual_seed(0)
    options: dict[str, Any] = {"generator": generator, "device": "cpu"}
    positions = torch.randint(min(len(table), _PROBED_POSITIONS), (layer.rope.num_dims, 16), **options).squeeze(0)
    query = torch.rand(16, layer.head_size, **options).to(table)
    arguments = positions.to(table.device), query, query.clone()
    theirs = layer.forward_native(*arguments)[0].float()
    error = (layer.forward(*arguments)[0] - theirs).abs().max().item()
    if not error <= layer.mscale * max(4 * torch.finfo(table.dtype).eps, 1e-3):
        raise ValueError(
            f"prelayer's rotary is {error:.2g} away from this model's, with sections {layer.mrope_section}: "
            "unset PRELAYER_VLLM_ROTARY"
        )
