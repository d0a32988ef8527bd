"""Adapters on disk, and small random models to serve them on."""

import json

import torch
from prelayer import PromptAdapterConfig, PromptAdapterRequest
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN, VOCAB = 72, 300


def random_model(device, model_type="llama", **options):
    """SmolLM2's architecture, small. Large weights make the next token depend on every row."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8}
    config = AutoConfig.for_model(
        model_type, **sizes, **heads, tie_word_embeddings=True, initializer_range=0.3, max_position_embeddings=128
    )
    return AutoModelForCausalLM.from_config(config, **options).to(device).eval()


def saved_adapter(parent, adapter_id, rows):
    """Writes `rows` as PEFT would, and returns a request for them."""
    folder = parent / f"adapter-{adapter_id}"
    folder.mkdir()
    config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": len(rows), "token_dim": rows.size(1)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({"prompt_embeddings": rows}, folder / "adapter_model.safetensors")
    return PromptAdapterRequest(folder.name, adapter_id, str(folder), len(rows))


def manager_of(cls, places=2, host_places=None, device="cpu", max_tokens=64, **options):
    config = PromptAdapterConfig(places, max_cpu_prompt_adapters=host_places, **options)
    return cls(8, max_tokens, torch.device(device), config)


def adapter_rows(adapter_id, count=None, width=8):
    """Small whole numbers, exact in every dtype, that differ by adapter and row."""
    count = count or 1 + adapter_id
    return (adapter_id * 16.0 + torch.arange(count))[:, None].repeat(1, width)
