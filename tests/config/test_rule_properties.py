"""What holds for every rule, whatever the options."""

import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prelayer.config import apply_rules, load_config, page_sizes
from prelayer.config.rules import rules_for
from support.config_samples import EVERY_RULE, HYBRIDS, SENTENCE_BERT, YARN, without

OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "cache_dtype": st.sampled_from(["auto", "bfloat16", "fp8"]),
        "dtype": st.sampled_from(["half", "float32"]),
        "max_model_len": st.integers(1, 500),
        "block_size": st.integers(1, 400),
        "block_alignment": st.integers(1, 70),
        "enable_prefix_caching": st.booleans(),
        "mamba_ssm_cache_dtype": st.just("float32"),
        "tensor_parallel_size": st.sampled_from([1, 2]),
        "num_speculative_tokens": st.integers(0, 3),
        "cuda_graph_sizes": st.lists(st.integers(1, 2000), max_size=2),
        "hf_overrides": st.just({"rope_scaling": {**without(YARN, "rope_type"), "type": "yarn"}, "max_model_len": 900}),
    },
)
SENTENCE_BERTS = st.sampled_from([None, {**SENTENCE_BERT, "max_seq_length": 600}])
each_rule = pytest.mark.parametrize("fields", EVERY_RULE, ids=lambda fields: fields["architectures"][0])


@each_rule
@settings(max_examples=25)
@given(sentence_bert=SENTENCE_BERTS, options=OPTIONS)
def test_applying_twice_equals_applying_once(fields, sentence_bert, options):
    given = copy.deepcopy((fields, sentence_bert, options))
    config = load_config(fields, sentence_bert, **options)
    once = pickle.loads(pickle.dumps(config))
    for rule in rules_for(config):
        rule.verify_and_update_config(config)
    assert config == once == load_config(config)
    assert (fields, sentence_bert, options) == given
    assert all(change.reason and change.rule and change.old != change.new for change in config.changes)


@each_rule
def test_a_failure_changes_nothing_and_fails_again(fields):
    """Spoils each field in turn, in a config to which no rule has been applied yet."""
    failures = 0
    for name in fields:
        config = load_config({**fields, "architectures": ["Unknown"]}, SENTENCE_BERT, enable_prefix_caching=True)
        model = config.model_config
        model.architecture, model.config_updated = fields["architectures"][0], False
        model.hf_config[name] = ["wrong"]
        before, held = copy.deepcopy(config), (model.hf_config.as_dict(), config.cache_config)
        try:
            apply_rules(config)
        except (TypeError, ValueError):
            failures += 1
            with pytest.raises((TypeError, ValueError), match=name):
                apply_rules(config)
            assert config == before
            assert held[0] is model.hf_config.as_dict()
            assert held[1] is config.cache_config
    assert failures or len(fields) <= 6 or fields["architectures"] == ["Mamba2ForCausalLM"]  # these read few fields


@given(st.sampled_from(EVERY_RULE), st.data())
def test_any_value_in_any_field_loads_or_gets_a_message(fields, data):
    name = data.draw(st.sampled_from([*fields, "rope_scaling", "rope_parameters", "text_config", "auto_map"]))
    value = data.draw(st.sampled_from([None, True, -1, 0, 2.5, float("nan"), "x", [], [1], {}, {"type": []}]))
    spoilt = {**fields, name: value}
    before = repr(spoilt)
    try:
        fine = load_config(spoilt).model_config.max_model_len > 0
    except (TypeError, ValueError) as error:
        fine = str(error).startswith("config: ")
    assert fine
    assert repr(spoilt) == before


def test_the_result_shares_nothing_with_the_caller():
    fields, sentence_bert = {"text_config": {"layers": [1]}}, dict(SENTENCE_BERT)
    options = {"hf_overrides": {"extra": [1]}, "cuda_graph_sizes": [1]}
    given = copy.deepcopy((fields, sentence_bert, options))
    config = load_config(fields, sentence_bert, **options)
    model = config.model_config
    for part in (model.hf_text_config.layers, model.hf_config.extra, model.hf_overrides, model.encoder_config):
        part.clear()
    config.scheduler_config.cuda_graph_sizes.clear()
    assert (fields, sentence_bert, options) == given


@given(st.sampled_from(list(HYBRIDS.values())), st.integers(1, 300), st.integers(2, 9), OPTIONS)
def test_the_attention_page_holds_the_mamba_page(fields, state, kernel, options):
    sizes = dict.fromkeys(["mamba_d_state", "ssm_state_size", "linear_key_head_dim"], state)
    config = load_config({**fields, **sizes, "mamba_d_conv": kernel, "conv_L_cache": kernel}, **options)
    pages, cache = page_sizes(config), config.cache_config
    assert pages.attention_page_bytes >= pages.mamba_page_bytes
    assert (cache.mamba_page_size_padded or pages.mamba_page_bytes) == pages.attention_page_bytes
    if cache.block_size != options.get("block_size"):
        step = 50 if cache.enable_prefix_caching else cache.block_alignment
        assert cache.block_size % step == 0
        assert pages.padding_bytes < step * pages.attention_bytes_per_token
