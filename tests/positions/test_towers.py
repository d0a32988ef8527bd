"""`tower_positions` and the axial `Rotary`, against what the towers of transformers rotate by."""

import math
import sys

import pytest
import torch
import transformers
from prelayer import Rotary, tower_positions
from prelayer.registry.table import MODEL_INFO
from prelayer.registry.tower import Tower

TOWERS = [name for name, info in MODEL_INFO.items() if info.tower]
GRIDS = torch.tensor([[1, 4, 6], [3, 22, 18], [1, 2, 2], [1, 16, 32], [2, 4, 6]])


def vision_config(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    return transformers.AutoConfig.for_model(model_type).vision_config


class _ReachedError(Exception):
    pass


@pytest.mark.parametrize("model_type", TOWERS)
def test_patches_turn_as_in_the_tower_s_own_attention(model_type):
    config = vision_config(model_type)
    setattr(config, "embed_dim" if hasattr(config, "embed_dim") else "hidden_size", 48)
    config.depth, config.num_heads, config.intermediate_size, config.out_hidden_size = 1, 2, 8, 8
    config.rope_parameters["rope_theta"] = 300.0
    with torch.device("meta"):
        text = {"num_hidden_layers": 1}
        whole = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=config.to_dict())
        kind = type(transformers.AutoModel.from_config(whole).visual)
    tower, seen = kind(config), []

    def reach(module, args, kwargs):
        seen.extend(kwargs["position_embeddings"])
        raise _ReachedError

    tower.blocks[0].attn.register_forward_pre_hook(reach, with_kwargs=True)
    num_patches = int(GRIDS.prod(1).sum())
    # GLM's model gives its tower a video frame by frame.
    grids = torch.tensor([[1, h, w] for t, h, w in GRIDS.tolist() for _ in range(t)]) if "glm" in model_type else GRIDS
    with pytest.raises(_ReachedError):
        tower(torch.zeros(num_patches, 3 * config.temporal_patch_size * config.patch_size**2), grids)
    q, k = torch.randn(2, num_patches, 2, 24)
    expected = sys.modules[type(tower).__module__].apply_rotary_pos_emb_vision(q, k, *seen)
    torch.testing.assert_close(Rotary.from_config(config)(tower_positions(config, GRIDS), q, k), expected)


@pytest.mark.parametrize("model_type", TOWERS)
def test_a_bare_config_takes_the_defaults_of_transformers(model_type):
    full, bare = vision_config(model_type).to_dict(), {"model_type": model_type}
    assert Tower(bare).spec() == Tower(full).spec()
    assert torch.equal(tower_positions(bare, GRIDS.tolist()), tower_positions(full, GRIDS))


@pytest.mark.parametrize("model_type", ["qwen3_vl_vision", "qwen3_vl"], ids=["as an object", "as in a file"])
def test_both_axes_use_the_same_frequencies(model_type):
    rope = Rotary.from_config({"model_type": model_type, "depth": 1, "hidden_size": 8, "num_heads": 1})
    q, _ = rope(torch.tensor([[2], [3]]), torch.tensor([[[1.0] * 4 + [0.0] * 4]]))
    angles = [2, 0.02, 3, 0.03]
    torch.testing.assert_close(q[0, 0], torch.tensor([*map(math.cos, angles), *map(math.sin, angles)]))


def test_no_items_and_the_device_of_the_grids(device):
    assert tower_positions({"model_type": "qwen2_vl"}, []).shape == (2, 0)
    positions = tower_positions({"model_type": "qwen2_vl"}, torch.tensor([[1, 2, 4]], device=device))
    assert (positions.device.type, positions.tolist()) == (device.type, [[0, 0, 1, 1] * 2, [0, 1, 0, 1, 2, 3, 2, 3]])


@pytest.mark.parametrize(
    "config, grids, words",
    [
        ({"model_type": "llama"}, [], "'llama' has no known vision tower"),
        ({"model_type": "qwen2_vl"}, [[1, 2, 2], [1, 3, 2]], "item 1 has 3 x 2 patches, but spatial_merge_size is 2"),
        ({"model_type": "qwen2_vl"}, [[1, 0, 2]], "item 0"),
        ({"model_type": "qwen2_vl"}, [[1, 2**15, 2**15]] * 2, "over the limit"),
        ({"model_type": "qwen2_5_vl", "vision_config": {"window_size": 1}}, [[1, 2, 2]], "window_size"),
    ],
)
def test_bad_input_is_named(config, grids, words):
    with pytest.raises(ValueError, match=words):
        tower_positions(config, grids)


def test_axial_sections_must_be_equal():
    with pytest.raises(ValueError, match=r"axial .* must be equal, got \[1, 3\]"):
        Rotary(8, sections=(1, 3), section_layout="axial")
