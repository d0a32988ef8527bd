"""No rope field is dropped in silence: it changes the result as in transformers, or gets a warning."""

import copy
import warnings

import pytest
import torch
import transformers
from prelayer import Rotary, load_config
from transformers.models.phi.modeling_phi import PhiRotaryEmbedding

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 4096}
TRAINED = {"original_max_position_embeddings": 1024}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, **TRAINED},
    "longrope": {"factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, **TRAINED},
}
CHANGES = {
    **{"factor": 3.0, "low_freq_factor": 0.5, "high_freq_factor": 30.0, "original_max_position_embeddings": 90},
    **{"attention_factor": 1.7, "beta_fast": 1.5, "beta_slow": 0.01, "mscale": 0.7, "mscale_all_dim": 0.6},
    **{"truncate": False, "long_factor": [3.0] * 4, "rope_theta": 300.0, "alpha": 9.0, "attn_factor": 1.3},
}


def both_rotations(scaling):
    """Ours with its warnings, and that of transformers at the same length."""
    fields = {**SIZES, "rope_parameters": scaling}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = Rotary.from_config({"model_type": "phi", **fields}, max_model_len=8000)
    theirs = PhiRotaryEmbedding(transformers.PhiConfig(**copy.deepcopy(fields)))
    theirs(torch.zeros(1), torch.tensor([[7999]]))
    torch.testing.assert_close((ours.inv_freq, ours.scale), (theirs.inv_freq, theirs.attention_scaling))
    return (theirs.inv_freq.tolist(), theirs.attention_scaling), [str(each.message) for each in caught]


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("kind", SCALINGS)
def test_a_field_has_its_effect_or_gets_a_warning(kind, name):
    scaling = {"rope_type": kind, **SCALINGS[kind]}
    changed = {**scaling, name: CHANGES[name]}
    (before, quiet), (after, said) = both_rotations(scaling), both_rotations(changed)
    assert quiet == []
    assert [repr(name) in line for line in said] == [True] * (before == after)
    loaded = load_config({"model_type": "phi", **SIZES, "rope_parameters": changed})
    assert loaded.warnings == [f"config: {line}" for line in said]


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "'partial_rotary_factor', 0.5, has no effect"),
        ({"model_type": "llama", "rotary_emb_base": 5}, "rotary_emb_base is 5, but .* rope_theta 10000.0 is used"),
        ({"model_type": "gpt_neox", "rope_theta": 5}, "rope_theta is 5, but"),
        ({"model_type": "qwen2_vl", "rope_parameters": {"mrope_interleaved": True}}, "'mrope_interleaved', True"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}, "only its entries for each layer type"),
        ({"model_type": "neomme", "rope_scaling": {"type": "linear", "factor": 2}}, "'linear', but .* not read"),
        ({"model_type": "qwen3_vl", "rope_theta": 5}, "top level, but transformers reads only text_config"),
        (
            {"model_type": "qwen3_vl", "rope_theta": 5, "text_config": {}},
            "rope_theta is taken from outside text_config",
        ),
    ],
)
def test_fields_in_a_place_where_transformers_does_not_read_them(fields, words):
    with pytest.warns(UserWarning, match=words) as caught:
        Rotary.from_config(fields, "full_attention")
    assert load_config(fields).warnings == [f"config: {each.message}" for each in caught]


def test_a_scaling_given_by_hand_is_checked_too():
    with pytest.warns(UserWarning, match="attn_factor"):
        Rotary(64, 64, 2048, rope_scaling={"rope_type": "yarn", "factor": 2, "attn_factor": 1})
