"""A `load_config` result, handed to the rest of the package."""

import copy
import math

import pytest
import torch
import transformers
from prelayer import Rotary, build_layout, get_rope_state, load_config
from support.config_samples import GTE, JINA, LLAMA, NOMIC, SNOWFLAKE, YARN, model
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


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


@pytest.mark.parametrize("name", ["rope_parameters", "rope_scaling"])
def test_of_two_thetas_every_reader_takes_that_of_transformers(name):
    fields = {**LLAMA, "rope_theta": 9.0, name: {"rope_type": "default", "rope_theta": 500.0}}
    assert transformers.LlamaConfig(**copy.deepcopy(fields)).rope_parameters["rope_theta"] == 500
    config = load_config(fields)
    assert config.model_config.hf_config.rope_theta == 500
    assert "rope_theta is 9.0" in config.warnings[0]
    torch.testing.assert_close(Rotary.from_config(config).inv_freq, frequencies(500, 16))
    torch.testing.assert_close(Rotary.from_config(fields).inv_freq, frequencies(500, 16))


def test_yarn_was_trained_on_the_stated_length_unless_it_names_another():
    fields = {**LLAMA, "max_position_embeddings": 32768, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    config = load_config(fields)
    assert config.model_config.max_model_len == 65536
    theirs = LlamaRotaryEmbedding(transformers.LlamaConfig(**copy.deepcopy(fields)))
    assert theirs.config.rope_parameters["original_max_position_embeddings"] == 32768
    for source in (fields, config):
        assert torch.equal(Rotary.from_config(source).inv_freq, theirs.inv_freq)


def test_theta_inside_rope_scaling_yields_to_an_override():
    fields = {**LLAMA, "rope_scaling": {"rope_type": "linear", "factor": 2, "rope_theta": 500}}
    config = load_config(fields, hf_overrides={"rope_theta": 9})
    torch.testing.assert_close(Rotary.from_config(config).inv_freq, frequencies(9, 16) / 2)
    assert config.warnings == []


DYNAMIC = {"rope_type": "dynamic", "factor": 4}


@pytest.mark.parametrize(
    "fields, options, base, dim, stretch",
    [
        ({**LLAMA, "rope_scaling": DYNAMIC}, {}, 1e4, 16, 4),
        ({**LLAMA, "rope_scaling": DYNAMIC}, {"max_model_len": 2000}, 1e4, 16, 2),
        (NOMIC, {"hf_overrides": {"rope_scaling": DYNAMIC, "max_model_len": 1500}}, 700, 8, 3),
        ({**LLAMA, "model_max_length": 10**30}, {}, 1e4, 16, 1),
    ],
)
def test_rotary_serves_the_length_that_the_result_has(fields, options, base, dim, stretch):
    grown = base * (4 * stretch - 3) ** (dim / (dim - 2))
    torch.testing.assert_close(Rotary.from_config(load_config(fields, **options)).inv_freq, frequencies(grown, dim))


def test_the_older_key_in_rope_parameters():
    config = load_config({**LLAMA, "rope_parameters": {"type": "linear", "factor": 4, "rope_theta": 500}})
    assert (config.model_config.max_model_len, config.model_config.hf_config.rope_theta) == (4000, 500)


def test_rope_scaling_replaces_the_scaling_in_rope_parameters():
    fields = {**LLAMA, "rope_parameters": {**YARN, "attention_factor": 1.5}, "rope_scaling": {**YARN, "factor": 8}}
    config = load_config(fields)
    assert [Rotary.from_config(each).scale for each in (fields, config)] == pytest.approx([1 + math.log(8) / 10] * 2)
    assert "the other scaling in rope_parameters is not" in config.warnings[0]
    both = {**LLAMA, "rope_parameters": {**YARN, "rope_theta": 5}, "rope_scaling": YARN}
    assert load_config(both).warnings == [
        "config: rope_theta 5 is kept, but transformers drops rope_parameters for rope_scaling"
    ]
    assert not load_config({**both, "rope_theta": 5}).warnings


@pytest.mark.parametrize("own", [{"rope_theta": 500}, {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}])
@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": YARN}, {"rope_parameters": {**YARN, "rope_theta": 9}}, {"rope_theta": 9}], ids=str
)
def test_a_text_config_keeps_its_own_rope_fields(own, overrides):
    fields = {"model_type": "llava", "text_config": {**LLAMA, **own}}
    config = load_config(fields, hf_overrides=overrides)
    for rope in map(Rotary.from_config, (config, {**fields, **overrides})):
        torch.testing.assert_close((rope.inv_freq, rope.scale), (frequencies(500, 16), 1.0))
    assert config.warnings == [
        f"hf_overrides sets {name} at the top level, but the language model's is in text_config" for name in overrides
    ]


def test_builders_count_axes_as_the_config_does():
    sections = {"rope_parameters": {"mrope_section": [2] * 4}, "rope_scaling": {"mrope_section": [2, 3, 3]}}
    config = load_config(
        model("A", model_type="hunyuan_vl", **{k: {**v, "rope_type": "default"} for k, v in sections.items()})
    )
    assert (config.model_config.mrope_num_dims, Rotary.from_config(config).num_dims) == (3, 3)
    assert build_layout(config, [1]).num_dims == 3
    for text in (
        {"text_config": {"model_type": "glm4v_text"}},
        {"llm_config": {"rope_scaling": sections["rope_scaling"]}},
    ):
        config = load_config(model("A", model_type="new_vl", **text))
        assert config.model_config.mrope_num_dims == 3
        with pytest.raises(ValueError, match="'new_vl' is unknown"):
            build_layout(config, [1])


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
