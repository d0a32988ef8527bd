"""A patched vision tower against its unpatched copy."""

import copy

import prelayer
import pytest
import torch
from prelayer.integrations.transformers import patch
from prelayer.patching import rotation
from support.multimodal_models import tiny_multimodal
from support.patching import Ops, assert_close

pytestmark = pytest.mark.usefixtures("full_float32")

NAMES = """qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp qwen2_5_omni_thinker
qwen3_omni_moe_thinker glm4v glm4v_moe glm46v glmga glm_ocr cosmos3_omni cohere_compass ernie4_5_vl_moe paddleocr_vl"""
TOWERS = NAMES.split()
GRIDS = [[1, 6, 10], [3, 4, 4], [1, 2, 6]]


def towers(model):
    """Its own, and that of a patched copy."""
    return [
        next(part for name, part in each.named_modules() if name.endswith(("visual", "vision_tower")))
        for each in (model, patch(copy.deepcopy(model)))
    ]


def images(tower):
    grids = torch.tensor(GRIDS, device=tower.device)
    if "Glm" in type(tower).__name__:  # its model hands it a video frame by frame
        grids[:, 0] = 1
    weight = next(p for name, p in tower.named_parameters() if "patch_embed" in name)
    shape = weight.shape[1:] if weight.dim() == 4 else [weight[0].numel()]
    pixels = torch.randn(int(grids.prod(1).sum()), *shape, device=tower.device)
    return pixels[None] if weight.dim() == 4 else pixels, grids


def results(tower, pixels, grids):
    """The features, and then all gradients."""
    output = tower(pixels.to(tower.dtype), grid_thw=grids)
    features = output.last_hidden_state if output.pooler_output is None else output.pooler_output
    if not torch.is_grad_enabled():
        return features.float()
    features.float().sin().sum().backward()
    return features.float(), torch.cat([p.grad.flatten().float() for p in tower.parameters() if p.grad is not None])


@pytest.mark.parametrize("model_type", TOWERS)
def test_features_and_gradients(device, model_type):
    plain, patched = towers(tiny_multimodal(model_type).to(device))
    inputs = images(plain)
    with torch.no_grad():
        with Ops() as ops:
            features = results(patched, *inputs)
        assert_close(features, results(plain, *inputs))
    assert ops.rotations == sum(type(module).__name__.endswith("Attention") for module in plain.modules())
    assert "convolution" not in ops.names or model_type == "paddleocr_vl"
    for ours, theirs in zip(results(patched, *inputs), results(plain, *inputs), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "glm_ocr"])
def test_bfloat16_errs_no_more_than_transformers_and_a_gpu_attends_once_a_layer(device, model_type):
    model = tiny_multimodal(model_type).to(device)
    exact = towers(copy.deepcopy(model))[0]
    inputs = images(exact)
    for parameter in model.parameters():  # the frequencies stay float32, as after from_pretrained
        parameter.data = parameter.data.bfloat16()
    plain, patched = towers(model)
    for right, theirs, ours in zip(*(results(tower, *inputs) for tower in (exact, plain, patched)), strict=True):
        assert (ours - right).norm() < 1.5 * (theirs - right).norm()
    with torch.no_grad(), Ops() as ops:
        results(patched, *inputs)
    assert ops.names.count("_flash_attention_forward") == (len(patched.blocks) if device.type == "cuda" else 0)


@torch.no_grad()
def test_eager_attention_stays_and_the_positions_are_those_of_tower_positions(monkeypatch):
    model = tiny_multimodal("qwen2_5_vl")
    model.set_attn_implementation("eager")
    plain, patched = towers(model)
    inputs, seen = images(plain), []
    monkeypatch.setattr(rotation, "apply_rope", lambda *a: seen.append(a) or a[1:3])
    with Ops() as ops:
        results(patched, *inputs)
    assert "_softmax" in ops.names
    assert torch.equal(seen[0][0], prelayer.tower_positions(model.config, inputs[1]))


@torch.no_grad()
def test_boundaries_that_do_not_cover_the_patches_are_refused():
    _, patched = towers(tiny_multimodal("qwen3_vl"))
    hidden = torch.randn(4, patched.config.hidden_size)
    tables = next(module for module in patched.modules() if hasattr(module, "inv_freq"))
    with pytest.raises(ValueError, match="cu_seqlens covers 9 patches, but there are 4"):
        patched.blocks[0].attn(
            hidden, torch.tensor([0, 9]), position_embeddings=tables(hidden, torch.ones(4, 2).long())
        )


def test_a_tower_that_other_code_has_changed_stays_with_a_warning():
    model = tiny_multimodal("qwen3_vl")
    model.model.visual.blocks[0].attn.forward = print
    with pytest.warns(UserWarning, match="vision tower stays.*print"):
        patch(model)
    assert model.model.visual.blocks[0].attn.forward is print
