"""Models as people load them: quantised by other libraries, or offloaded. Each checkpoint is made here, tiny."""

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from prelayer.integrations.transformers import is_patched, patch, unpatch
from support.causal_models import tiny_causal
from support.patching import Ops, assert_close, snapshot

IDS = torch.arange(1, 10)[None]
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}  # W4A16 has groups of 128


def compressed(scheme):
    def load(model, folder):
        config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
        apply_quantization_config(model, config)
        for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
            module.weight_scale.data.fill_(module.weight.abs().max().item() / 7)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.zero_()
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(str(folder))
        return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)

    return load


def bitsandbytes(**options):
    def load(model, folder):
        model.save_pretrained(folder / "full")
        config = transformers.BitsAndBytesConfig(**options)
        type(model).from_pretrained(folder / "full", quantization_config=config).save_pretrained(folder / "small")
        return lambda: type(model).from_pretrained(folder / "small")

    return load


def on_disk(model, folder):
    model.save_pretrained(folder / "full")
    places = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.norm": "cpu"}
    places |= {"model.layers": "disk", "model.rotary_emb": "disk"}
    return lambda: type(model).from_pretrained(folder / "full", device_map=places, offload_folder=folder / "offloaded")


KINDS = {
    "W4A16": compressed("W4A16"),
    "FP8": compressed("FP8_DYNAMIC"),
    "nf4": bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "int8": bitsandbytes(load_in_8bit=True),
    "disk": on_disk,
}
# compressed-tensors moves every module's tensors into a cache of its own, and wraps its forward, at the first call.
cases = pytest.mark.parametrize("has_run", [False, True], ids=["fresh", "used"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
@cases
@torch.no_grad()
def test_patch_takes_it_and_unpatch_leaves_no_trace(tmp_path, kind, model_type, has_run):
    load = KINDS[kind](tiny_causal(model_type, **WIDE), tmp_path)
    model, expected = load(), load()(IDS).logits
    if has_run:
        model(IDS)
    before = snapshot(model)
    assert snapshot(unpatch(patch(model))) == before

    patch(model)
    with Ops() as ops:
        logits = model(IDS).logits
    assert ops.rotations == model.config.num_hidden_layers
    assert_close(logits, expected)
    with Ops() as ops:
        assert torch.equal(unpatch(model)(IDS).logits, expected)
    assert not ops.rotations


@pytest.mark.parametrize("kind", KINDS)
@cases
@torch.no_grad()
def test_a_refusal_leaves_no_trace(tmp_path, kind, has_run):
    load = KINDS[kind](tiny_causal("llama", **WIDE), tmp_path)
    model, expected = load(), load()(IDS).logits
    if has_run:
        model(IDS)
    last = model.model.layers[-1].self_attn  # so that all else has been probed
    last.__class__ = type("Attention", (type(last),), {})
    before = snapshot(model)
    with pytest.raises(ValueError, match="knows only transformers' own classes"):
        patch(model)
    assert not is_patched(model)
    assert snapshot(model) == before
    assert torch.equal(model(IDS).logits, expected)
