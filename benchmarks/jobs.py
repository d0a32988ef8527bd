"""The whole jobs that `generate` is timed on, with random models of real shapes, and the least that each can take."""

import random
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from prelayer.integrations.serving import Request
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.timing import seconds_of

MATMULS, PREFILL_ATTENTION, DECODE_ATTENTION = "Matmuls", "Encoder and prefill attention", "Decode attention"

Fields = Mapping[str, object]
_NONE: Fields = {}
_ENCODER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
_MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True}


class Rates(NamedTuple):
    flops: float  # of one large matmul
    bandwidth: float  # of one large copy, in bytes read and written a second


def _model(kind: Any, config: Any, device: torch.device) -> Any:
    with device:
        model = kind.from_config(config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32).eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def _words(count: int) -> list[int]:
    return [random.randrange(1, 40_000) for _ in range(count)]


def qwen3_vl_config(text: Fields = _NONE, vision: Fields = _NONE) -> Any:
    """Qwen3-VL-4B's shapes, except for the given fields."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    heads = {"num_attention_heads": 32, "head_dim": 128, "rope_parameters": _MROPE | {"mrope_section": [24, 20, 20]}}
    return transformers.Qwen3VLConfig(
        text_config={**sizes, **heads, "pad_token_id": 0, **text},
        vision_config={**_ENCODER, "deepstack_visual_indexes": [5, 11, 17], **vision},
        tie_word_embeddings=True,
    )


def qwen3_5_config(text: Fields = _NONE, vision: Fields = _NONE) -> Any:
    """Qwen3.5-4B's shapes, except for the given fields. Three of every four layers are gated delta nets."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "mamba_ssm_dtype": "float32"}
    rope = _MROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    return transformers.Qwen3_5Config(
        text_config={**sizes, "rope_parameters": rope, "pad_token_id": 0, **text},
        vision_config={**_ENCODER, **vision},
        tie_word_embeddings=True,
    )


def gemma_job(device: torch.device) -> tuple[Any, list[Request]]:
    """Gemma 3 4B; 128 requests of one image of 256 tokens and 20 to 800 of text; 128 new tokens."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    config = transformers.Gemma3Config(
        text_config=text, vision_config={**vision, "image_size": 896, "patch_size": 14, "vision_use_head": False}
    )
    random.seed(0)
    requests = []
    for _ in range(128):
        image = [config.boi_token_id, *[config.image_token_id] * 256, config.eoi_token_id]
        ids = _words(8) + image + _words(random.randint(10, 790))
        media = {
            "pixel_values": torch.randn(1, 3, 896, 896, device=device, dtype=torch.bfloat16),
            "token_type_ids": (torch.tensor([ids]) == config.image_token_id).long(),
        }
        requests.append(Request(ids, media=media, max_new_tokens=128))
    return _model(transformers.AutoModelForImageTextToText, config, device), requests


def text_job(device: torch.device) -> tuple[Any, list[Request]]:
    """GPU: Qwen2.5-3B; 256 prompts of 100 to 900 tokens; 64 new. CPU: SmolLM2-135M; 96 of 8 to 120; 24 new."""
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    model_type, values, vocab_size, count, lengths, new = {
        "cuda": ("qwen2", (2048, 11008, 36, 16, 2), 151936, 256, (100, 900), 64),
        "cpu": ("llama", (576, 1536, 30, 9, 3), 49152, 96, (8, 120), 24),
    }[device.type]
    fields = dict(zip(sizes, values, strict=True))
    config = transformers.AutoConfig.for_model(model_type, **fields, vocab_size=vocab_size, tie_word_embeddings=True)
    random.seed(0)
    requests = [Request(_words(random.randint(*lengths)), max_new_tokens=new) for _ in range(count)]
    return _model(transformers.AutoModelForCausalLM, config, device), requests


def random_tokenizer(size: int) -> Any:
    """Byte-level, with words of 2 to 10 random letters, half of them after a space."""
    vocabulary = dict.fromkeys(sorted(ByteLevel.alphabet()))
    while len(vocabulary) < size - 1:
        vocabulary[
            random.choice(["", "Ġ"]) + "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 10)))
        ] = None
    return transformers.Qwen2Tokenizer({word: i for i, word in enumerate([*vocabulary, "<|endoftext|>"])}, [])


def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    side = 8192 if device.type == "cuda" else 2048
    square = torch.randn(side, side, device=device, dtype=dtype)
    source, target = torch.ones(2, 8 * side, side, device=device, dtype=dtype)
    return Rates(
        20 * side**3 / min(seconds_of(lambda: [square @ square for _ in range(10)]) for _ in range(3)),
        20 * source.nbytes / min(seconds_of(lambda: [target.copy_(source) for _ in range(10)]) for _ in range(3)),
    )


def floor_parts(model: Any, requests: list[Request], rates: Rates | None = None) -> dict[str, float]:
    """Seconds: matmuls at the rate of one large matmul, and decode steps at the slower of that and a copy's.

    All requests decode together. A step reads every weight and every cached key and value once, and reads and writes
    every recurrent state. With `rates`, the model and the pixels may be on the meta device.
    """
    flops, bandwidth = rates or measure_rates(model.device, model.dtype)
    size, layers = model.dtype.itemsize, model.get_decoder().layers
    body, head = sum(parameter.numel() for parameter in layers.parameters()), model.lm_head.weight.numel()
    attentions = [layer.self_attn for layer in layers if hasattr(layer, "self_attn")]
    width, kv_width = sum(a.o_proj.in_features for a in attentions), sum(a.k_proj.out_features for a in attentions)
    delta_nets = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
    state_bytes = sum(torch.float32.itemsize * net.value_dim * net.head_k_dim for net in delta_nets)
    lengths = [len(request.token_ids) for request in requests]
    matmuls, scores = sum(2 * body * n + 2 * head for n in lengths), sum(2 * width * n * n for n in lengths)
    if requests[0].media:
        encoder, vision = model.model.visual, model.config.vision_config
        per_patch = sum(p.numel() for part in (encoder.patch_embed, encoder.blocks) for p in part.parameters())
        mergers = encoder.merger, *getattr(encoder, "deepstack_merger_list", ())
        per_patch += sum(p.numel() for part in mergers for p in part.parameters()) / 4
        patches = [len(request.media["pixel_values"]) for request in requests]
        matmuls += 2 * per_patch * sum(patches)
        scores += sum(4 * vision.depth * vision.hidden_size * n * n for n in patches)
    steps = reading_keys = 0.0
    for step in range(1, max(request.max_new_tokens for request in requests)):
        keys = [n + step for n, request in zip(lengths, requests, strict=True) if step < request.max_new_tokens]
        reading_keys += (own := 2 * (size * kv_width * sum(keys) + state_bytes * len(keys)) / bandwidth)
        steps += max(size * (body + head) / bandwidth + own, 2 * (body + head) * len(keys) / flops)
    return {
        MATMULS: matmuls / flops + steps - reading_keys,
        PREFILL_ATTENTION: scores / flops,
        DECODE_ATTENTION: reading_keys,
    }
