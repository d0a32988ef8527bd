"""A `load_config` result, handed to the rest of the package."""

import pytest
import torch
from config_samples import GTE, JINA, LLAMA, NOMIC, SNOWFLAKE, model
from prelayer import Rotary, get_rope_state, load_config


def frequencies(base, dim):
    return torch.tensor([base ** (-2 * j / dim) for j in range(dim // 2)])


@pytest.mark.parametrize(
    "fields, expected",
    [
        (GTE, frequencies(500, 16)),
        (SNOWFLAKE, frequencies(500, 16)),
        ({**GTE, "rope_scaling": {"type": "ntk", "factor": 8.0}}, frequencies(4000, 16) / 8 ** (2 / 16)),
        (JINA, frequencies(300, 16)),
        (NOMIC, frequencies(700, 8)),
    ],
)
def test_rotary_from_the_encoder_rules(fields, expected):
    config = load_config(fields)
    for rope in (Rotary.from_config(config), Rotary(**config.model_config.hf_config.rotary_kwargs)):
        assert (rope.head_size, rope.pairing) == (16, "halves")
        torch.testing.assert_close(rope.inv_freq, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "fields, overrides, theta",
    [
        ({}, None, 500),
        ({"rope_theta": 9}, None, 500),
        ({}, {"rope_theta": 9}, 9),
        ({"rope_theta": 7}, {"rope_theta": 9}, 9),
    ],
)
def test_rotary_and_the_config_agree_on_theta(fields, overrides, theta):
    fields = {**LLAMA, **fields, "rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    config = load_config(fields, hf_overrides=overrides)
    assert config.model_config.hf_config.rope_theta == theta
    torch.testing.assert_close(Rotary.from_config(config).inv_freq, frequencies(theta, 16))


class Model:
    supports_mrope = True

    def get_mrope_input_positions(self, input_tokens, mm_features):
        raise NotImplementedError


@pytest.mark.parametrize(
    "fields, num_dims",
    [
        (LLAMA, None),
        (model("A", rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]}), 3),
        (model("A", text_config={"rope_parameters": {"rope_type": "default", "mrope_section": [2] * 4}}), 4),
        (
            model(
                "A",
                rope_scaling={
                    "type": "yarn",
                    "factor": 2,
                    "original_max_position_embeddings": 500,
                    "mrope_section": [2, 3, 3],
                },
            ),
            3,
        ),
        (model("A", model_type="qwen2_vl"), 3),
    ],
)
def test_get_rope_state(fields, num_dims):
    state = get_rope_state(load_config(fields).model_config, Model(), 2, 8, 16, "cpu")
    assert (state and state.num_dims) == num_dims
