"""Longrope's two lists of factors, its two scales, and the length that chooses between them."""

import copy
import math

import pytest
import torch
import transformers
from prelayer import Rotary, load_config
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding
from transformers.models.phimoe.modeling_phimoe import PhimoeRotaryEmbedding

pytestmark = pytest.mark.filterwarnings("error")

TRAINED = {"original_max_position_embeddings": 64}
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 1024, **TRAINED}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3, 4, 5], **TRAINED}
MSCALES = {"short_mscale": 1.25, "long_mscale": 1.5}


def fields(model_type, **more):
    return {"model_type": model_type, **SIZES, "rope_theta": 1e4, "rope_scaling": LONGROPE | more}


def their_rotation(cls, saved, length):
    """The frequencies of the module after a call of this length, and the factor that it put on cos."""
    module = cls(transformers.AutoConfig.for_model(**copy.deepcopy(saved)))
    cos, _ = module(torch.zeros(1), torch.arange(length)[None])
    return module.inv_freq, cos[0, 0, 0].item()


@pytest.mark.parametrize("length", [64, 65])
@pytest.mark.parametrize("more", [{}, {"attention_factor": 3.0}])
def test_the_mscales_multiply_cos_and_sin_as_in_phimoe(length, more):
    saved = fields("phimoe", **MSCALES, **more)
    expected = their_rotation(PhimoeRotaryEmbedding, saved, length)
    assert expected[1] == (1.25 if length == 64 else 1.5)
    by_hand = Rotary(8, 8, 1024, rope_scaling=saved["rope_scaling"], max_model_len=length)
    as_in_vllm = Rotary.from_config({**saved, "model_type": "phi3"}, max_model_len=length)
    for rope in (Rotary.from_config(saved, max_model_len=length), by_hand, as_in_vllm):
        torch.testing.assert_close((rope.inv_freq, rope.scale), expected)


def test_a_missing_mscale_is_the_usual_scale_and_a_bad_one_is_refused():
    rope = Rotary.from_config(fields("phi3", short_mscale=1.25), max_model_len=65)
    assert rope.scale == pytest.approx(math.sqrt(1 + math.log(16) / math.log(64)))
    with pytest.raises(ValueError, match="long_mscale.*-1"):
        Rotary.from_config(fields("phi3", long_mscale=-1), max_model_len=65)


@pytest.mark.parametrize("asked, length", [(None, 64), (65, 65), (1024, 1024)])
def test_the_length_defaults_to_the_trained_one(asked, length):
    saved = fields("phi3")
    only_inside = {**{k: v for k, v in saved.items() if k not in TRAINED}, "model_type": "llama"}
    for config in (load_config(each, max_model_len=asked) for each in (saved, only_inside)):
        assert (config.model_config.max_model_len, config.warnings) == (length, [])
        rope = Rotary.from_config(config)
        torch.testing.assert_close((rope.inv_freq, rope.scale), their_rotation(Phi3RotaryEmbedding, saved, length))


def test_a_bare_config_needs_a_length_if_it_allows_both_lists():
    with pytest.raises(ValueError, match="max_model_len is None, but longrope needs it: up to 64 .* to 1024"):
        Rotary.from_config(fields("phi3"))
    short = fields("phi3") | {"max_position_embeddings": 64}
    torch.testing.assert_close(Rotary.from_config(short).inv_freq, their_rotation(Phi3RotaryEmbedding, short, 64)[0])
