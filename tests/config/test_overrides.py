"""An override changes what it names, and nothing else."""

import copy

import pytest
import torch
from prelayer import Rotary, load_config
from prelayer.config import read_config
from support.config_samples import LLAMA

SECTIONS = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 256000, **SECTIONS}
TEXT = {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 128, "max_position_embeddings": 262144}
OLD = {**TEXT, "rope_theta": 5e6, "rope_scaling": {"rope_type": "default", **SECTIONS}}
NEW = {**TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, **SECTIONS}}


def qwen(text):
    return {"model_type": "qwen3_vl", "text_config": copy.deepcopy(text), "vision_config": {"patch_size": 7}}


def assert_yarn(config, base=5e6):
    expected = Rotary(128, base=base, rope_scaling=YARN, sections=[24, 20, 20], section_layout="interleaved")
    rope = Rotary.from_config(config)
    torch.testing.assert_close(
        (rope.inv_freq, rope.axes, rope.scale), (expected.inv_freq, expected.axes, expected.scale)
    )
    assert config.model_config.max_model_len == 768000


@pytest.mark.parametrize("text", [OLD, NEW], ids=["old", "new"])
def test_a_section_is_edited_field_by_field(text):
    overrides = {"text_config": {"rope_scaling": YARN}, "vision_config": {"spatial_merge_size": 4}}
    config = load_config(qwen(text), hf_overrides=overrides)
    edited = {**qwen({**text, "rope_scaling": YARN}), "vision_config": {"patch_size": 7, "spatial_merge_size": 4}}
    assert read_config(config) == read_config(load_config(edited))
    assert_yarn(config)


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "qwen3_vl_text", **OLD},
        {"model_type": "mine", "llm_config": {"model_type": "qwen3_vl_text", **OLD}},
        {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": OLD}},
    ],
    ids=["flat", "llm_config", "thinker"],
)
def test_text_config_means_the_language_model_wherever_the_file_has_it(fields):
    config = load_config(fields, hf_overrides={"text_config": {"rope_scaling": YARN}})
    assert "text_config" not in read_config(config)
    assert_yarn(config)


@pytest.mark.parametrize("by_function", [False, True])
def test_a_new_theta_outranks_the_one_in_rope_parameters(by_function):
    def edit(config):
        config.text_config.update(changes)
        return config

    changes = {"rope_theta": 77.0, "rope_scaling": YARN}
    assert_yarn(load_config(qwen(NEW), hf_overrides=edit if by_function else {"text_config": changes}), base=77)


def test_replacing_the_dict_that_holds_theta_gets_a_warning():
    config = load_config(qwen(NEW), hf_overrides={"text_config": {"rope_parameters": YARN}})
    assert config.warnings == ["hf_overrides replaces the dict that held rope_theta 5000000.0, so the default is used"]
    assert_yarn(config, base=5e5)


def test_a_quantization_is_replaced_whole():
    fields = {**LLAMA, "quantization_config": {"quant_method": "awq", "bits": 4}}
    config = load_config(fields, hf_overrides={"quantization_config": {"quant_method": "fp8"}})
    assert read_config(config)["quantization_config"] == {"quant_method": "fp8"}


def test_a_length_that_the_file_states_is_granted():
    fields = qwen({**OLD, "max_position_embeddings": 10**6, "rope_scaling": YARN})
    for asked in (None, 10**6):
        assert load_config(fields, max_model_len=asked).model_config.max_model_len == 10**6
    with pytest.raises(ValueError, match="at most 1000000"):
        load_config(fields, max_model_len=10**6 + 1)
