"""State shapes and attention pages, against the caches that tiny hybrids of transformers allocate."""

import importlib

import pytest
import torch
import transformers
from packaging.version import Version
from prelayer import build_layout, load_config
from prelayer.config import page_sizes, state_shapes
from prelayer.registry.table import MODEL_INFO
from support.hybrids import tiny_fields

NUM_TOKENS = 7
RECURRENT = [name for name, info in MODEL_INFO.items() if info.recurrent and name not in ("rwkv", "xlstm")]


def allocated(fields):
    """The config, and what the model holds after a prompt: its cache, and the model itself."""
    config = transformers.AutoConfig.for_model(**fields)
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    model = getattr(code, type(config).__name__.replace("Config", "Model"))(config)
    cache = transformers.DynamicCache(config=config) if fields["model_type"] == "recurrent_gemma" else None
    with torch.no_grad():
        output = model(torch.arange(1, 1 + NUM_TOKENS)[None], use_cache=True, past_key_values=cache)
    return config, output.get("past_key_values") or output.get("cache_params") or cache, model


def states_of(cache, model):
    """Of each recurrent layer, in our order. Most windows of transformers also keep the newest input, needlessly."""
    if hasattr(cache, "linear_cache"):
        return [[tuple(state.shape[1:])] for state in cache.linear_cache if torch.is_tensor(state)]
    if blocks := [module for module in model.modules() if hasattr(module, "conv1d_state")]:
        return [[b.conv1d_state.shape[:0:-1], b.rg_lru.recurrent_states.shape[1:]] for b in blocks]
    found, spare = [], model.config.model_type != "zaya"
    for layer in cache.layers:
        windows, states = (getattr(layer, name, {}).values() for name in ("conv_states", "recurrent_states"))
        found.append([(window.size(2) - spare, window.size(1)) for window in windows if window is not None])
        found[-1] += [tuple(state.shape[1:]) for state in states if state is not None]
    return [states for states in found if states]


def assert_as_allocated(fields):
    theirs, cache, model = allocated(fields)
    layers = states_of(cache, model)
    pairs = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in cache.layers]
    sizes = {sum(x.numel() * 4 for x in pair if x is not None) // NUM_TOKENS for pair in pairs} - {0}
    for source in (fields, theirs.to_dict()):
        config = load_config(source, dtype="float32")
        assert layers
        assert layers == [[state.shape for state in state_shapes(config)]] * len(layers)
        pages = page_sizes(config)
        assert sizes == ({pages.attention_bytes_per_token} if pages else set())


@pytest.mark.parametrize("model_type", RECURRENT)
def test_every_recurrent_type_allocates_what_we_say(model_type):
    if model_type == "glm5_next_text" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("earlier releases cache whole heads in place of the latent")
    assert_as_allocated(tiny_fields(model_type))


@pytest.mark.parametrize(
    "model_type, fields",
    [
        ("kimi_linear", {"linear_attn_config": {"num_heads": 3, "head_dim": 10, "short_conv_kernel_size": 3}}),
        ("olmo_hybrid", dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"])),
        ("olmo_hybrid", {"linear_value_head_dim": None}),
        ("nemotron_h", {"n_groups": None, "conv_kernel": None, "mamba_n_groups": 4, "mamba_d_conv": 3}),
        ("falcon_h1", {"mamba_d_ssm": None, "mamba_n_heads": None}),
        ("bailing_hybrid", {"head_dim": None}),
        ("qwen3_5_text", {"num_key_value_heads": None, "head_dim": None, "linear_key_head_dim": None}),
    ],
)
def test_other_spellings_and_absent_sizes(model_type, fields):
    assert_as_allocated(tiny_fields(model_type, **fields))


def test_the_page_holds_qwen4s_per_layer_embeddings_too():
    ple = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 1, "ple_conv_kernel_size": 9}
    fields = tiny_fields("qwen4_exp_text", **ple, eos_token_id=1)
    cache = allocated(fields)[1]
    largest = max(cache.layers[0].conv_states.values(), key=torch.numel)
    assert page_sizes(load_config(fields, dtype="float32")).mamba_page_bytes == 4 * largest.numel()


@pytest.mark.parametrize(
    "model_type", [name for name, info in MODEL_INFO.items() if MODEL_INFO.get(info.section_type, info).state]
)
def test_every_model_around_one_is_sized_too(model_type):
    if model_type in ("plamo2", "bailing_moe_v2_5"):  # not in transformers, so they have no defaults
        with pytest.raises(ValueError, match="is missing"):
            load_config({"model_type": model_type})
        return
    config = load_config({"model_type": model_type}, num_speculative_tokens=3)
    plain = state_shapes(load_config({"model_type": model_type}))[0].shape
    assert state_shapes(config)[0].shape == (plain if len(plain) == 3 else (plain[0] + 3, plain[1]))
    assert config.cache_config.mamba_block_size == config.model_config.max_model_len


QWEN3_5 = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": {"num_key_value_heads": 2, "linear_num_value_heads": 16, "mamba_ssm_dtype": "float32"},
}


def test_the_state_has_the_dtype_that_the_file_asks_for():
    config = load_config(QWEN3_5)
    assert state_shapes(config) == [((3, 6144), "bfloat16"), ((16, 128, 128), "float32")]
    pages = page_sizes(config)
    assert (pages.mamba_page_bytes, pages.attention_bytes_per_token, pages.block_size) == (1_085_440, 2048, 544)
    assert (config.cache_config.mamba_ssm_cache_dtype, config.warnings) == ("float32", [])
    chosen = load_config(QWEN3_5, mamba_ssm_cache_dtype="bfloat16")
    assert (chosen.cache_config.block_size, "asks for float32" in chosen.warnings[0]) == (288, True)
    with pytest.raises(ValueError, match="text_config.mamba_ssm_dtype is 'int8'"):
        load_config(QWEN3_5, hf_overrides={"text_config": {"mamba_ssm_dtype": "int8"}})


def test_its_language_model_alone_has_one_axis():
    config = load_config(QWEN3_5, hf_overrides={"architectures": ["Qwen3_5ForCausalLM"]})
    assert (config.model_config.uses_mrope, build_layout(config, [1]).num_dims) == (False, 1)
    assert config.cache_config.block_size == 544
    with pytest.raises(ValueError, match="Qwen3_5ForCausalLM.* takes no media"):
        build_layout(config, [1], image_grid_thw=[[1, 2, 2]])


def test_a_wrapper_that_we_do_not_know_is_sized_by_its_language_model():
    fields = {"architectures": ["NemotronH_Nano_VL_V2"], "model_type": "x", "llm_config": tiny_fields("nemotron_h")}
    config = load_config(fields)
    assert state_shapes(config) == [((4, 88), "bfloat16"), ((8, 6, 10), "float32")]
    assert config.model_config.pooler_config is None


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "rwkv"},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"llm_config": {"layers_block_type": ["mamba"]}},
        {"linear_attn_config": {"num_heads": 2}},
        {"ssm_cfg": {"d_state": 2}},
        {"hybrid_override_pattern": "M-M*"},
    ],
    ids=str,
)
def test_recurrent_layers_that_we_cannot_size_get_a_warning(fields):
    config = load_config({"architectures": ["NewForCausalLM"], **fields})
    assert "recurrent layers whose states are unknown" in config.warnings[-1]
    assert page_sizes(config) is None
