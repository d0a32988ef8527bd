"""Qwen3-VL's attention layer with one kernel for the q/k norm, RoPE and the KV cache write."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prelayer.integrations.vllm.internals import layer_name_codec, logger

BACKEND = "FLASH_ATTN"

_OP = "prelayer_rotate_and_attend"
_VLLM_OP = "vllm::unified_attention_with_output"


def cache_views(kv_cache: Tensor) -> tuple[Tensor, ...]:
    """The backend's [blocks, heads, block_size, k and v] -> k and v, each [blocks, block_size, heads, head_dim]."""
    return kv_cache.transpose(1, 2).chunk(2, dim=-1)


def attention_layer(base: type) -> type:
    """A subclass of vLLM's `Qwen3Attention`. A layer that the kernel does not fit runs as vLLM wrote it."""
    encode_layer_name, resolve_layer_name = layer_name_codec()
    _register_op(resolve_layer_name)

    class PrelayerQwen3Attention(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.is_fused = _fits(self)
            if self.is_fused:
                self.attn.rotate_and_cache_ = self._rotate_and_cache_
                _split_graphs_at_op()
                _announce()

        def forward(self, positions: Tensor, hidden_states: Tensor) -> Any:
            if not self.is_fused:
                return super().forward(positions, hidden_states)
            qkv, _ = self.qkv_proj(hidden_states)
            output = torch.empty(qkv.size(0), self.num_heads, self.head_dim, dtype=qkv.dtype, device=qkv.device)
            getattr(torch.ops.vllm, _OP)(positions, qkv, output, encode_layer_name(self.attn.layer_name))
            return self.o_proj(output.flatten(1))[0]

        def _rotate_and_cache_(
            self, positions: Tensor, qkv: Tensor, kv_cache: Tensor, slots: Tensor | None
        ) -> tuple[Tensor, ...]:
            heads = qkv.view(len(qkv), -1, self.head_dim)
            q, k, v = heads.split_with_sizes((self.num_heads, self.num_kv_heads, self.num_kv_heads), 1)
            rope, norms = self.rotary_emb.rope, (self.q_norm.weight, self.k_norm.weight, self.q_norm.variance_epsilon)
            if slots is None:  # vLLM is measuring its memory, and has no cache yet
                rope.rotate_(positions, q, k, *norms, heads_first=False)
            else:
                k_cache, v_cache = cache_views(kv_cache)
                rope.rotate_and_cache_(positions, q, k, v, k_cache, v_cache, slots, *norms, heads_first=False)
            return q, k, v

    return PrelayerQwen3Attention


def _fits(layer: Any) -> bool:
    attention = layer.attn
    return bool(
        layer.qk_norm
        and hasattr(layer.rotary_emb, "by_prelayer")
        and attention.attn_backend.get_name() == BACKEND
        and (attention.attn_type, attention.kv_cache_dtype) == ("decoder", "auto")
    )


def _register_op(resolve_layer_name: Callable[[str], str]) -> None:
    """The op includes attention: vLLM leaves that out of Inductor's graphs, so qkv is changed with no copy."""
    torch_utils = importlib.import_module("vllm.utils.torch_utils")
    attention = importlib.import_module("vllm.model_executor.layers.attention.attention")

    def rotate_and_attend(positions: Tensor, qkv: Tensor, output: Tensor, layer_name: str) -> None:
        _, layer, kv_cache, slots = attention.get_attention_context(resolve_layer_name(layer_name))
        q, k, v = layer.rotate_and_cache_(positions, qkv, kv_cache, slots)
        attention.unified_attention_with_output(q, k, v, output, layer_name)

    rotate_and_attend.__annotations__["layer_name"] = torch_utils.LayerNameType  # the schema is inferred from these
    torch_utils.direct_register_custom_op(_OP, rotate_and_attend, ["qkv", "output"])


def _split_graphs_at_op() -> None:
    ops = importlib.import_module("vllm.config").get_current_vllm_config().compilation_config.splitting_ops or []
    if _VLLM_OP in ops and f"vllm::{_OP}" not in ops:
        ops.append(f"vllm::{_OP}")


@functools.cache
def _announce() -> None:
    logger.info("prelayer fused Qwen3Attention's q/k norm, RoPE and KV cache write")
