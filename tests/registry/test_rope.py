"""The reader of rope fields, through Rotary.from_config, against transformers."""

import copy
import importlib
import math
import re

import pytest
import torch
import transformers
from packaging.version import Version
from prelayer import Rotary
from prelayer.registry.language import LanguageModel
from prelayer.registry.table import MODEL_INFO
from support import read_cases

CASES = read_cases("rotary.jsonl")


def need(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks {model_type}")


def config_of(case):
    return {"model_type": case["model_type"], **case["config"]}


def rope_of(case, config, device=None):
    longest = int(torch.tensor(case["positions"]).max()) + 1
    return Rotary.from_config(config, case.get("layer_type"), max_model_len=longest, device=device)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_rotations_match_transformers(device, case):
    positions, q, expected = (torch.tensor(case[key], device=device) for key in ("positions", "q", "q_out"))
    rope = rope_of(case, config_of(case), device)
    in_place = q.clone()
    rope.rotate_(positions, in_place)
    for got in (*rope(positions, q, q.flatten(1)), in_place):
        errors = (got.view_as(q) - expected).abs().amax((1, 2)).cpu()
        assert (errors <= torch.tensor([1e-5, 2e-4, 3e-3])).all()
        # With the same float32 angles, even the far token is as close as the near one.
        assert errors.max() <= 1e-5


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_transformers_config_gives_the_same(case):
    need(case["model_type"])
    config = transformers.AutoConfig.for_model(case["model_type"], **copy.deepcopy(case["config"]))
    assert_same(rope_of(case, config), rope_of(case, config_of(case)))


def assert_same(a, b):
    assert (a.inv_freq.tolist(), a.axes.tolist(), a.scale) == (b.inv_freq.tolist(), b.axes.tolist(), b.scale)
    assert repr(a) == repr(b)


SIZES = {"hidden_size": 1024, "num_attention_heads": 8}


# The others have no embedding class, or do not rotate by default: see test_rotations.py.
ROTATING = [name for name, info in MODEL_INFO.items() if info.rotates and not info.conditions]


def their_embedding(config):
    code = vars(importlib.import_module(type(config).__module__.replace("configuration_", "modeling_")))
    names = [name for name in code if name.endswith("RotaryEmbedding") and not re.search("VisionRot|SaProt", name)]
    return code[next((name for name in names if "Text" in name), names[0])](config)


@pytest.mark.parametrize("sizes", [{}, SIZES], ids=["bare", "sized"])
@pytest.mark.parametrize("model_type", ROTATING)
def test_absent_fields_take_the_defaults_of_transformers(model_type, sizes):
    need(model_type)
    if model_type == "cohere_compass_text" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("earlier releases have other default sections")
    info, fields = MODEL_INFO[model_type], dict(sizes)
    layer = ["full_attention"] if model_type == "cohere_compass_text" else sorted(filter(None, info.rope))[:1]
    if model_type == "cohere_compass_text":  # whose class has no default that it can run with
        fields["rope_parameters"] = {"full_attention": {"rope_type": "default", "rope_theta": 9.0}}
    if model_type == "kolibri1_1":
        fields["index_num_heads"] = 2
    if model_type == "hunyuan_vl_text":
        fields["rope_parameters"] = {"rope_type": "default", "mrope_section": [16] * 4}
    if (model_type, sizes) == ("glm4_moe", {}) or model_type in ("glm4v_moe_text", "qwen3_omni_moe_text"):
        fields["head_dim"] = 128  # their default heads have an odd number of channels to turn
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    prefix = f"{layer[0]}_" if layer else ""
    theirs = their_embedding(config)
    expected = getattr(theirs, f"{prefix}inv_freq").sort(descending=True).values  # ERNIE stores them shuffled
    if isinstance(info.mrope_section, list):
        default = theirs.mrope_section[layer[0]] if layer else theirs.mrope_section
        assert list(info.mrope_section) == list(default)
        if sum(default) != len(expected):  # the class's defaults do not fit each other
            with pytest.raises(ValueError, match=f"add up to {sum(default)}"):
                Rotary.from_config({"model_type": model_type, **fields}, *layer)
            fields["rope_parameters"] = {"mrope_section": [len(expected) - 2, 1, 1]}
    rope = Rotary.from_config({"model_type": model_type, **fields}, *layer)
    assert torch.equal(rope.inv_freq, expected)
    assert rope.scale == pytest.approx(getattr(theirs, f"{prefix}attention_scaling"))
    length = getattr(config, "max_position_embeddings", None)
    assert LanguageModel({"model_type": model_type}).get("max_position_embeddings") == length


YARN = {"factor": 4.0, "original_max_position_embeddings": 8192, "mrope_section": [16, 24, 24]}


@pytest.mark.parametrize(
    "config",
    [
        {**SIZES, "rope_theta": 5e4, "rope_scaling": {"type": "yarn", **YARN}},
        {**SIZES, "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, **YARN}, "rope_scaling": None},
        {"text_config": {**SIZES, "rope_theta": 50000, "rope_scaling": {"type": "mrope", "rope_type": "yarn", **YARN}}},
        {"rope_theta": 5e4, "text_config": {**SIZES, "rope_parameters": {"rope_type": "yarn", **YARN}}},
    ],
)
def test_moved_fields_give_one_result_and_yarn_keeps_its_sections(config):
    rope = Rotary.from_config({"model_type": "qwen2_5_vl", **config})
    assert_same(rope, Rotary(128, base=5e4, rope_scaling={"rope_type": "yarn", **YARN}, sections=[16, 24, 24]))
    assert (rope.num_dims, rope.scale) == (3, 0.1 * math.log(4) + 1)


@pytest.mark.parametrize(
    "model_type, old, layer_type",
    [
        ("qwen2_vl", {"rope_theta": 5e4, "rope_scaling": {"type": "mrope", "mrope_section": [8, 28, 28]}}, None),
        ("gpt_neox", {"rotary_emb_base": 777, "rotary_pct": 0.5}, None),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1] * 64, "long_factor": [2] * 64}}, None),
        (
            "gemma3_text",
            {"rope_local_base_freq": 55, "rope_scaling": {"rope_type": "linear", "factor": 8}},
            "full_attention",
        ),
        (
            "gemma3_text",
            {"rope_local_base_freq": 55, "rope_scaling": {"rope_type": "linear", "factor": 8}},
            "sliding_attention",
        ),
    ],
)
def test_old_spellings_mean_what_transformers_makes_of_them(model_type, old, layer_type):
    if model_type == "phi3":
        old = {**old, "max_position_embeddings": 16384}
        old["rope_scaling"] = {**old["rope_scaling"], "original_max_position_embeddings": 4096}
    new = transformers.AutoConfig.for_model(model_type, **SIZES, **copy.deepcopy(old))
    rope = Rotary.from_config({"model_type": model_type, **SIZES, **old}, layer_type, 16384)
    assert_same(rope, Rotary.from_config(new, layer_type, 16384))
    assert not torch.equal(
        rope.axes + rope.inv_freq,
        (plain := Rotary.from_config({"model_type": model_type, **SIZES}, layer_type)).axes + plain.inv_freq,
    )


@pytest.mark.parametrize("length, base", [(512, 1000), (2048, 1000), (None, 1000), (8192, 7453.48)])
def test_dynamic_scaling_starts_past_the_trained_length(length, base):
    rope = Rotary(64, 64, 2048, 1000, {"rope_type": "dynamic", "factor": 2}, max_model_len=length)
    torch.testing.assert_close(rope.inv_freq, base ** (-torch.arange(32) / 32))


@pytest.mark.parametrize("fields", [{}, {"mixed_b": 1.0}, {"mixed_b": 0.5}])
def test_ntk_scaling(fields):
    expected = [20000 ** (-j / 32) / 8 ** (((j + 1) / 32) ** fields.get("mixed_b", 1)) for j in range(32)]
    rope = Rotary(64, base=20000, rope_scaling={"type": "ntk", "factor": 8.0, **fields})
    torch.testing.assert_close(rope.inv_freq, torch.tensor(expected), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "model_type, fields, words",
    [
        ("llama", {"rope_scaling": {"rope_type": "cubic"}}, "rope_type.*'cubic'"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "rope_type.*factor"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "needs factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor.*0"),
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, r"short_factor.*64.*\[1\]"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}, "rope_theta": 1}, "no finite frequencies"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling.*'yarn'"),
        ("llama", {"rope_theta": float("inf")}, "rope_theta.*inf"),
        ("llama", {"head_dim": 63}, "even.*63"),
        ("llama", {"hidden_size": "big"}, "hidden_size.*'big'"),
        ("llama", {"rope_parameters": {"mrope_section": [32, 32]}}, r"no use for mrope_section \[32, 32\]"),
        ("phi3", {"partial_rotary_factor": 0.2}, "even.*25"),
        ("phi3", {"partial_rotary_factor": 2}, "rotary_dim.*256"),
        ("qwen2_vl", {"head_dim": 64}, r"\[16, 24, 24\] add up to 64.*32 pairs"),
        ("qwen3_vl", {"rope_parameters": {"mrope_section": [66, -1, -1]}}, "mrope_section.*-1"),
        ("hunyuan_vl", {}, "needs an mrope_section"),
        ("ernie4_5_vl_moe", {"rope_scaling": {"type": "linear", "factor": 2}}, "no scaling.*'linear'"),
        ("ernie4_5_vl_moe", {"rope_scaling": {"mrope_section": [20, 24, 20]}}, r"h equal to w.*\[20, 24, 20\]"),
        ("neomme", {}, "layer_type must be one of sliding_attention, full_attention, got None"),
        ("mystery", {}, "'mystery' has no known rotary layout"),
    ],
)
def test_bad_configs(model_type, fields, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Rotary.from_config({"model_type": model_type, **SIZES, **fields})


def test_a_scaling_that_holds_another_base_is_refused():
    scaling = transformers.AutoConfig.for_model("olmo", rope_theta=5e5).rope_parameters
    with pytest.raises(ValueError, match=r"rope_theta 500000.0, but base is 10000.0"):
        Rotary(128, rope_scaling=scaling)
    assert_same(Rotary(128, base=5e5, rope_scaling=scaling), Rotary(128, base=5e5))


def test_from_pretrained_keeps_the_frequencies_and_axes(tmp_path):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.Qwen2VLTextConfig

        def __init__(self, config):
            super().__init__(config)
            self.projection, self.rope = torch.nn.Linear(1, 1), Rotary.from_config(config)
            self.post_init()

    model = Model(Model.config_class())
    model.save_pretrained(tmp_path)
    assert_same(Model.from_pretrained(tmp_path).rope, model.rope)
