"""An override changes what it names, and nothing else."""

import copy

import pytest
import torch
import transformers
from prelayer import Rotary, load_config
from prelayer.config import read_config
from support.config_samples import LLAMA
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

SECTIONS = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 256000, **SECTIONS}
STRETCH = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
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
    assert read_config(config)["text_config"].items() >= TEXT.items()
    assert read_config(config)["vision_config"] == {"patch_size": 7, "spatial_merge_size": 4}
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


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize(
    "model_type, layout, scaling",
    [
        ("qwen3", {"rope_theta": 1e6}, {"rope_type": "default"}),
        ("llama", {"rope_theta": 5e5}, {"rope_type": "linear", "factor": 2.0}),
        ("phi", {"rope_theta": 3e4, "partial_rotary_factor": 0.25}, {"rope_type": "default"}),
        ("qwen2_5_vl_text", {"rope_theta": 2e6, "mrope_section": [8, 28, 28]}, {"rope_type": "default"}),
    ],
)
def test_a_new_scaling_keeps_the_layout_in_any_spelling(model_type, layout, scaling, spelling, by_function):
    def edit(config):
        config[spelling] = STRETCH
        return config

    theirs = transformers.AutoConfig.for_model(model_type, **TEXT, rope_parameters=STRETCH | layout)
    inv_freq, scale = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    sections = {key: value for key, value in layout.items() if key == "mrope_section"}
    loose = {key: value for key, value in layout.items() if key not in sections}
    for saved in {"rope_parameters": scaling | layout}, {**loose, "rope_scaling": scaling | sections}:
        fields = {"model_type": model_type, **TEXT, **saved}
        config = load_config(fields, hf_overrides=edit if by_function else {spelling: STRETCH})
        rope = Rotary.from_config(config)
        assert (rope.inv_freq.tolist(), rope.scale, config.warnings) == (inv_freq.tolist(), scale, [])
        assert rope.axes[0].bincount().tolist() == sections.get("mrope_section", [len(inv_freq)])
        assert rope.inv_freq[1].item() == pytest.approx(layout["rope_theta"] ** (-1 / len(inv_freq)))


@pytest.mark.parametrize(
    "overrides, base, rotary_dim",
    [
        ({"rope_parameters": None}, 3e4, 32),
        ({"rope_parameters": {**STRETCH, "rope_theta": 77.0}}, 77, 32),
        ({"rope_parameters": {**STRETCH, "rope_theta": None}}, 1e4, 32),
        ({"rope_parameters": STRETCH, "rope_theta": 77.0}, 77, 32),
        ({"rope_parameters": STRETCH, "partial_rotary_factor": 0.75}, 3e4, 96),
        ({"partial_rotary_factor": 0.75}, 3e4, 96),
    ],
)
def test_a_layout_field_changes_only_if_it_is_named(overrides, base, rotary_dim):
    saved = {"rope_type": "default", "rope_theta": 3e4, "partial_rotary_factor": 0.25}
    config = load_config({"model_type": "phi", **TEXT, "rope_parameters": saved}, hf_overrides=overrides)
    rope = Rotary.from_config(config)
    assert (rope.rotary_dim, config.warnings) == (rotary_dim, [])
    assert rope.inv_freq[1].item() == pytest.approx(base ** (-2 / rotary_dim))


def test_a_scaling_for_one_layer_type_keeps_its_base_and_the_other_type():
    layers = {
        "full_attention": {"rope_type": "default", "rope_theta": 3e6},
        "sliding_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    }
    fields = {"model_type": "gemma3_text", **TEXT, "rope_parameters": layers}
    config = load_config(fields, hf_overrides={"rope_parameters": {"full_attention": STRETCH}})
    edited = layers | {"full_attention": {**STRETCH, "rope_theta": 3e6}}
    theirs = transformers.Gemma3TextConfig(**TEXT, rope_parameters=copy.deepcopy(edited))
    for name, layer in edited.items():
        inv_freq, _ = ROPE_INIT_FUNCTIONS[layer["rope_type"]](theirs, layer_type=name)
        assert torch.equal(Rotary.from_config(config, name).inv_freq, inv_freq)
    assert config.warnings == []

    with pytest.raises(ValueError, match="rope_parameters has.*'factor'.*under .*full_attention"):
        load_config(fields, hf_overrides={"rope_parameters": STRETCH})
    older = {"model_type": "gemma3_text", **TEXT, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    with pytest.raises(ValueError, match="full_attention rope_type 'yarn', but the file's rope_scaling.*'linear'"):
        load_config(older, hf_overrides={"rope_parameters": {"full_attention": STRETCH}})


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
