"""Watches a tiny language model rotate its heads, for the survey of models and the sweep that checks it.

The models keep their default head sizes and rope settings. Only what rotation does not depend on is shrunk.
"""

import contextlib
import copy
import functools
import importlib
import itertools
import re
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from prelayer import Rotary

from support.causal_models import _shrunk

# Far enough for the slowest pairs to turn, and different on each axis.
POSITIONS = torch.tensor([[0, 1, 5, 40, 300, 1000, 1999], [3, 2, 900, 7, 1500, 60, 11], [9, 700, 4, 1200, 30, 2, 500]])
POSITIONS = torch.cat([POSITIONS, POSITIONS[:1].flip(1)])
LENGTH = 2000
TOLERANCE = 2e-5
_HEADS = 4
_KEPT = re.compile(
    r"(global_|v_|qk_rope_|qk_nope_)?head_dim|kv_channels|rotary_dim|max_position_embeddings|n_positions"
)
_DYNAMIC = {"rope_type": "dynamic", "factor": 3.0}
_STRETCH = {"factor": 3.0, "original_max_position_embeddings": 256}
_MSCALES = {"short_mscale": 1.1, "long_mscale": 1.2}  # transformers needs them in PhiMoE, and reads them nowhere else
_SCALINGS = [
    {"rope_type": "default"},
    _DYNAMIC,
    {**_DYNAMIC, "alpha": 50.0},
    *({"rope_type": kind, **_STRETCH} for kind in ("linear", "proportional", "longrope")),
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH},
    {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, **_STRETCH},
]
_APPLY = re.compile(r"_?apply_rotary(?!.*vision).*")


class Turn(NamedTuple):
    """One tensor's way through the model's apply function, as whole heads: [tokens, heads, head size]."""

    layer_type: str | None
    positions: torch.Tensor
    before: torch.Tensor
    after: torch.Tensor


def code_of(config_class):
    try:
        return importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    except ImportError:
        return None


def may_rotate(model_type):
    code = code_of(transformers.CONFIG_MAPPING[model_type])
    return code is not None and any(map(_APPLY.fullmatch, vars(code)))


@functools.cache
def _small_fields(model_type):
    default = transformers.CONFIG_MAPPING[model_type]()
    own = vars(default)
    fields = {name: value for name, value in _shrunk(default).items() if not _KEPT.fullmatch(name)}
    fields.pop("is_decoder", None)
    with contextlib.suppress(Exception):
        width = _HEADS * min(default.hidden_size // default.num_attention_heads // 16 * 16 or 16, 128)
        fields[default.attribute_map.get("hidden_size", "hidden_size")] = width
        fields |= {name: width for name in ("embedding_size", "n_embd") if name in fields}
    if "max_position_embeddings" in own and (own["max_position_embeddings"] or 0) < LENGTH:
        fields["max_position_embeddings"] = LENGTH
    layer_types = [name for name, value in (own.get("rope_parameters") or {}).items() if isinstance(value, dict)]
    if len(layer_types) == 2 and all(name.endswith("attention") for name in layer_types):
        fields["layer_types"] = sorted(layer_types, reverse=True) * 2
    fields |= {name: small for name, small in _SMALLER.items() if own.get(name) is not None}
    return fields | _NEEDS.get(model_type, {})


_SMALLER = {
    **dict.fromkeys(["index_n_heads", "indexer_n_heads", "mamba_n_heads", "zero_expert_num"], 4),
    **dict.fromkeys(["mamba_d_state", "mamba_chunk_size", "chunk_size", "hc_lowrank", "ple_embed_dim"], 8),
    **dict.fromkeys(["first_dense_intermediate_size", "shared_experts_intermediate_size", "share_expert_dim"], 48),
    "mamba_d_head": "auto",
    "num_attention_heads_per_layer": [_HEADS] * 4,
}
_HALF, _QUARTER = ({"rope_type": "default", "partial_rotary_factor": share} for share in (0.5, 0.25))
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 16}
# What else a type needs before it runs, and rotates.
_NEEDS = {
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2, "linear_num_heads": 2},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 9}, "vq_config": {"base_channels": 32, "channel_multiplier": [1]}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 9e3}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 48}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 4},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [48, 48], "mlp_layer_types": ["dense"] * 4},
    "esm": {"vocab_size": 32, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": _HEADS},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"rope_parameters": _HALF},
    "glm_image_text": {"rope_parameters": _HALF},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "position_embedding_type": "rope"},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "mrope_section": [10, 14, 18, 22]},
    },
    "kolibri1_1": {"kv_source_layers": [0, 1, 2, 3], "index_layers": [1, 3], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "mistral_large4_text": {"kv_source_layers": [0, 1, 2, 3]},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 4, "rope_parameters": _QUARTER},
    "qwen4_moe_text": {"rope_parameters": _QUARTER},
    "qwen4_text": {"rope_parameters": _QUARTER},
    "step3p5": {"sliding_window": 6},
    "zamba2": {"use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 2, "sliding_window": 6},
}


def small_fields(model_type):
    """Those of a config.json."""
    return copy.deepcopy(_small_fields(model_type))


def small_model(model_type, fields):
    """The language model, without a head. Raises if it cannot be built."""
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(fields))
    classes = [
        value
        for name, value in vars(code_of(type(config))).items()
        if getattr(value, "config_class", None) is type(config) and re.search("(?<!PreTrained)Model$", name)
    ]
    return classes[0](config).eval()


def sections_of(model):
    """The mrope_section that its rotary embedding holds, or None."""
    found = next(filter(None, (getattr(module, "mrope_section", None) for module in model.modules())), None)
    return found and list(next(iter(found.values())) if isinstance(found, dict) else found)


def rope_changes(config, sections=None):
    """(rope_type, fields) with another base: each scaling, and each with a smaller partial_rotary_factor or none."""
    own = getattr(config, "rope_parameters", None) or {}
    layer_types = [name for name, value in own.items() if isinstance(value, dict)]

    def changed(parameters, scaling, share, layer_type=None):
        kept = {name: parameters[name] for name in ("mrope_section", "llama_4_scaling_beta") if name in parameters}
        new, factor = {**kept, "rope_theta": 500.0, **scaling}, parameters.get("partial_rotary_factor", 1.0)
        if config.model_type == "phimoe" and "original_max_position_embeddings" in scaling:
            new |= _MSCALES
        if share:
            new["partial_rotary_factor"] = factor * share
        if sections and share != 1:
            first = [int(count * (share or 1 / factor)) for count in sections[:-1]]
            new["mrope_section"] = [*first, int(sum(sections) * (share or 1 / factor)) - sum(first)]
        if scaling["rope_type"] == "longrope":
            layer = config.per_layer_config[layer_type] if layer_type and config.is_heterogeneous else config
            size = getattr(layer, "head_dim", None) or config.hidden_size // config.num_attention_heads
            pairs = int(size * new.get("partial_rotary_factor", 1.0)) // 2
            new |= {"short_factor": [1.5] * pairs, "long_factor": [2.5] * pairs}
        return new

    for scaling, share in itertools.product(_SCALINGS, (1, 0.5, None)):
        with contextlib.suppress(AttributeError, ValueError):
            by_layer = {name: changed(own[name], scaling, share, name) for name in layer_types}
            fields = {"rope_parameters": own | by_layer if by_layer else changed(own, scaling, share)}
            yield scaling["rope_type"], fields | ({"max_position_embeddings": 512} if scaling is _DYNAMIC else {})


def turns_of(model, num_axes=1):
    """What attention's calls of the apply function do to random heads. A sparse attention's indexer is left out."""
    positions = POSITIONS[0] if num_axes == 1 else POSITIONS[:num_axes]
    running, calls, places, cat = [], [], {}, torch.cat

    def watched(function):
        def call(*args, **kwargs):
            if running[-1] is None or "index" in running[-1]:
                return function(*args, **kwargs)
            layer = re.search(r"\.(\d+)", running[-1])
            running.append(None)
            results = _tensors(result := function(*args, **kwargs))
            # The tensors that turn come first, and as many as there are results.
            given = [*args, *kwargs.values()]
            given[: len(results)] = heads = [torch.randn_like(x) for x in given[: len(results)]]
            turned = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            running.pop()
            calls.append((int(layer[1]), results, heads, _tensors(turned)))
            return result

        return call

    def joined(tensors, dim=0, **more):
        """Where attention puts a slice back into its head."""
        result, start = cat(tensors, dim, **more), 0
        if running[-1] is not None and dim in (-1, result.dim() - 1):
            for part in tensors:
                places[part.untyped_storage().data_ptr()] = start, result.size(-1), part
                start += part.size(-1)
        return result

    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            stack.callback(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)).remove)
            stack.callback(module.register_forward_hook(lambda *_: running.__delitem__(-1)).remove)
        code = code_of(type(model.config))
        for name in filter(_APPLY.fullmatch, list(vars(code))):
            stack.enter_context(mock.patch.object(code, name, watched(getattr(code, name))))
        stack.enter_context(mock.patch.object(torch, "cat", joined))
        model(input_ids=torch.arange(1, 8)[None], position_ids=positions[..., None, :], use_cache=False)

    turns, layer_types = [], getattr(model.config, "layer_types", None)
    for layer, results, heads, turned in calls:
        found = [places.get(result.untyped_storage().data_ptr()) for result in results]
        for before, after in zip(heads, turned, strict=True):
            before, after = (x.movedim(x.shape.index(7), 0).reshape(7, -1, x.size(-1)) for x in (before, after))
            start, size, _ = next(filter(None, found), (0, before.size(-1), None))
            whole = torch.randn(2, *before.shape[:2], size)
            whole[1] = whole[0]
            whole[..., start : start + before.size(-1)] = torch.stack([before, after])
            turns.append(Turn(layer_types[layer % len(layer_types)] if layer_types else None, positions, *whole))
    return turns


def _tensors(result):
    return [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]


def largest_error(config, turns):
    """Of `Rotary.from_config`, which may raise. Infinite if its heads have another size."""
    ropes = {kind: Rotary.from_config(config, kind, LENGTH) for kind in {turn.layer_type for turn in turns}}
    errors = []
    for layer_type, positions, before, after in turns:
        if ropes[layer_type].head_size != before.size(-1):
            return float("inf")
        errors.append((ropes[layer_type](positions, before, heads_first=False)[0] - after).abs().max().item())
    return max(errors)
