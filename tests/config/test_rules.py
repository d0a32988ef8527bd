"""Each architecture's rule, but for the Mamba ones."""

import copy

import pytest
from prelayer.config import (
    MODELS_CONFIG_MAP,
    Change,
    JinaVLForSequenceClassificationConfig,
    VerifyAndUpdateConfig,
    apply_rules,
    load_config,
)
from support.config_samples import (
    COLQWEN,
    DEEPSEEK,
    GTE,
    JINA,
    LLAMA,
    NEMOTRON_VL,
    NOMIC,
    RERANKER,
    SENTENCE_BERT,
    SHIELD,
    SNOWFLAKE,
    YARN,
    hf,
    model,
    without,
)

ROTARY = {"head_size": 16, "rotary_dim": 16, "max_position": 1000, "base": 500, "rope_scaling": None}


@pytest.mark.parametrize(
    "given, expected", [("auto", "fp8_ds_mla"), ("fp8", "fp8_ds_mla"), ("fp8_inc", "fp8_ds_mla"), ("bfloat16", "auto")]
)
def test_deepseek_cache_dtype(given, expected):
    config = load_config(DEEPSEEK, cache_dtype=given)
    MODELS_CONFIG_MAP["DeepseekV32ForCausalLM"].verify_and_update_config(config)
    assert config.cache_config.cache_dtype == expected
    assert [(c.field, c.old, c.new) for c in config.changes] == [("cache_config.cache_dtype", given, expected)]


@pytest.mark.parametrize("bidirectional, causal", [(True, False), (False, True), (None, True)])
def test_gemma(bidirectional, causal):
    assert hf(model("Gemma3TextModel", use_bidirectional_attention=bidirectional)).is_causal is causal


def test_gpt_oss():
    gpt = model("GptOssForCausalLM")
    config = load_config(gpt, cuda_graph_sizes=[991])
    sizes = config.scheduler_config.cuda_graph_sizes
    assert (len(sizes), sizes[:5], sizes[32:37], sizes[-1]) == (81, [1, 2, 4, 8, 16], [240, 248, 256, 272, 288], 992)
    assert config.structured_outputs_config.reasoning_parser == "openai_gptoss"
    for kept in ([992], [1, 2], []):
        assert load_config(gpt, cuda_graph_sizes=kept, reasoning_parser="mine").changes == []


@pytest.mark.parametrize("config", [GTE, SNOWFLAKE, {**GTE, "architectures": ["GteNewForSequenceClassification"]}])
def test_gte(config):
    assert (hf(config).hidden_act, hf(config).rotary_kwargs) == ("geglu", ROTARY)
    assert hf({**config, "rotary_emb_dim": 8}).rotary_kwargs == {**ROTARY, "rotary_dim": 8}


def test_gte_ntk_factor_multiplies_the_length_unless_sentence_bert_corrects_it():
    gte = {**GTE, "rope_scaling": {"type": "ntk", "factor": 8.0}}
    config = load_config(gte)
    assert config.model_config.hf_config.rotary_kwargs["rope_scaling"] == {**gte["rope_scaling"], "rope_type": "ntk"}
    assert config.model_config.max_model_len == 8000
    assert "ntk" in config.warnings[0]
    assert load_config(gte, SENTENCE_BERT).model_config.max_model_len == 3000


@pytest.mark.parametrize("config", [GTE, SNOWFLAKE, JINA, NOMIC])
@pytest.mark.parametrize(
    "moved",
    [
        {"rope_theta": 123, "rope_scaling": YARN},
        {"rope_parameters": {"rope_theta": 123, **YARN}},
        {"text_config": {"rope_parameters": {"rope_theta": 123, **YARN}}},
    ],
)
def test_rope_fields_are_found_wherever_they_are(config, moved):
    for dropped in (["rope_theta"], ["rope_theta", "rotary_emb_base"]):
        kwargs = hf({**without(config, *dropped), **moved}).rotary_kwargs
        assert (kwargs["base"], kwargs["rope_scaling"]) == (123, YARN)


@pytest.mark.parametrize("config, family", [(GTE, "NewConfig"), (SNOWFLAKE, "GteConfig"), (NOMIC, "NomicBertConfig")])
def test_auto_map_alone_identifies_a_family(config, family):
    renamed = {**config, "model_type": "other", "auto_map": {"AutoConfig": f"a/b--c.{family}"}}
    assert hf(renamed).rotary_kwargs == hf(config).rotary_kwargs


def test_jina():
    assert hf(JINA).rotary_kwargs == {**ROTARY, "base": 300}
    assert load_config({**JINA, "position_embedding_type": "absolute"}).changes == []
    assert load_config(without(JINA, "position_embedding_type", "auto_map")).changes == []


def test_nomic():
    config = load_config(NOMIC, SENTENCE_BERT)
    assert without(config.model_config.hf_config, *NOMIC) == {
        **{"position_embedding_type": "rope", "hidden_act": "silu", "bias": False, "layer_norm_eps": 1e-7},
        **{"intermediate_size": 96, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4},
        "rotary_kwargs": {"head_size": 16, "rotary_dim": 8, "max_position": 500, "base": 700, "rope_scaling": None},
    }
    assert config.model_config.max_model_len == config.scheduler_config.max_model_len == 500
    assert "context extension is off" in config.warnings[0]
    assert hf({**NOMIC, "activation_function": "gelu"}).hidden_act == "gelu"
    assert load_config(without(NOMIC, "max_trained_positions")).model_config.max_model_len == 2048


@pytest.mark.parametrize("sentence_bert, left", [(None, None), (SENTENCE_BERT, {"do_lower_case": False})])
def test_nomic_extended(sentence_bert, left):
    overrides = {"rope_scaling": YARN, "max_model_len": 1800}
    config = load_config(NOMIC, sentence_bert, hf_overrides=overrides, max_model_len=600).model_config
    assert (config.max_model_len, config.original_max_model_len, config.encoder_config) == (1800, 600, left)
    assert config.hf_config.max_position_embeddings == config.hf_config.n_positions == 500
    assert not hasattr(config.hf_config, "max_model_len")


@pytest.mark.parametrize(
    "options", [{"max_model_len": 501}, {"hf_overrides": {"unrelated": 1}}, {"hf_overrides": lambda config: config}]
)
def test_nomic_needs_scaling_to_pass_its_trained_length(options):
    with pytest.raises(ValueError, match="max_model_len is .* at most 500"):
        load_config(NOMIC, **options)


@pytest.mark.parametrize(
    "architecture, name, default, chosen",
    [
        ("JinaVLForRanking", "logit_bias", 2.65, 0.0),
        ("JambaForSequenceClassification", "activation", False, True),
        ("Qwen2ForProcessRewardModel", "step_tag_id", 151651, 0),
        ("Qwen2ForRewardModel", "softmax", False, True),
    ],
)
def test_pooler_defaults(architecture, name, default, chosen):
    unset = dict.fromkeys(["activation", "softmax", "logit_bias", "step_tag_id", "seq_pooling_type"])
    for given, expected in ((None, default), (chosen, chosen)):
        config = load_config(model(architecture), use_v1=False, **{name: given})
        assert vars(config.model_config.pooler_config) == {**unset, name: expected}


@pytest.mark.parametrize("architecture", ["LlamaBidirectionalModel", "LlamaBidirectionalForSequenceClassification"])
@pytest.mark.parametrize("pooling, expected", [("avg", "MEAN"), ("cls", "CLS"), ("last", "LAST")])
def test_bidirectional_llama(architecture, pooling, expected):
    config = load_config(model(architecture, pooling=pooling)).model_config
    assert (config.hf_config.is_causal, config.pooler_config.seq_pooling_type) == (False, expected)


@pytest.mark.parametrize(
    "outer, inner, expected", [(None, None, "MEAN"), (None, "last", "LAST"), ("cls", "last", "CLS")]
)
def test_nemotron_vl(outer, inner, expected):
    config = load_config({**NEMOTRON_VL, "pooling": outer, "llm_config": {**LLAMA, "pooling": inner}}).model_config
    assert (config.hf_config.is_causal, config.hf_config.llm_config.is_causal) == (False, False)
    assert (config.pooler_config.seq_pooling_type, config.hf_config.patch_size) == (expected, 14)


def test_other_embedding_models():
    for labels in ({"num_labels": 3}, {"id2label": dict.fromkeys("012", "x")}):
        voyage = hf(model("VoyageQwen3BidirectionalEmbedModel", **labels))
        assert (voyage.is_causal, voyage.embedding_size) == (False, 3)
    assert hf(model("JinaForRanking")).embedding_size == 512
    lfm = load_config(model("Lfm2BidirectionalModel", model_type="lfm2"))
    assert (lfm.model_config.hf_config.is_causal, lfm.cache_config.block_size, lfm.warnings) == (False, None, [])
    gemma = model("EmbeddingGemma2Model", max_position_embeddings=32768)
    assert hf(gemma).matryoshka_dimensions == [128, 256, 512, 768]
    assert "matryoshka_dimensions" not in hf({**gemma, "is_matryoshka": False})
    assert [load_config(gemma, max_model_len=n).model_config.max_model_len for n in (None, 9000)] == [8192, 9000]


@pytest.mark.parametrize("contract, causal", [("causal", True), ("bidirectional", False)])
def test_colqwen_is_a_hybrid_that_says_how_it_attends(contract, causal):
    config = load_config({**COLQWEN, "retrieval_attention_contract": contract})
    assert config.model_config.hf_config.is_causal is config.model_config.hf_text_config.is_causal is causal
    assert config.cache_config.block_size == 272


def test_new_names_of_old_rules():
    for gte in (GTE, SNOWFLAKE):
        assert hf({**gte, "architectures": ["GteForSequenceClassification"]}).rotary_kwargs == ROTARY
    assert hf({**JINA, "architectures": ["ColBERTJinaRobertaModel"]}).rotary_kwargs == {**ROTARY, "base": 300}
    text = hf({**RERANKER, "architectures": ["Qwen3VLForSequenceClassification"], "text_config": LLAMA}).text_config
    assert (text.method, text.classifier_from_token) == ("from_2_way_softmax", ["a", "b"])


def test_shield_gemma():
    text = hf(SHIELD).text_config
    assert (text.method, text.classifier_from_token, text.num_labels) == ("from_2_way_softmax", ["No", "Yes"], 1)
    assert load_config({**SHIELD, "model_type": "shieldgemma2", "dtype": "float32"}).model_config.dtype == "bfloat16"


def test_rankers():
    assert hf(model("JinaVLForRanking", num_labels=2)).num_labels == 1
    assert hf(RERANKER).method == "from_2_way_softmax"
    assert "method" not in hf(without(RERANKER, "is_original_qwen3_reranker"))


@pytest.mark.parametrize(
    "config, words",
    [
        (without(DEEPSEEK, "index_topk"), "index_topk is missing"),
        ({**GTE, "hidden_act": "relu"}, "hidden_act is 'relu'; expected 'gelu'"),
        ({**SNOWFLAKE, "hidden_act": "geglu"}, "hidden_act is 'geglu'; expected 'gelu'"),
        ({**GTE, "model_type": "gte"}, "model_type is 'gte' and auto_map.*NewConfig"),
        ({**SNOWFLAKE, "model_type": "new"}, "model_type is 'new' and auto_map.*GteConfig"),
        (without(JINA, "auto_map", "model_type"), "model_type.*auto_map.*XLMRobertaFlashConfig"),
        ({**NOMIC, "model_type": "bert"}, "model_type is 'bert' and auto_map.*NomicBertConfig"),
        ({**without(GTE, "rope_theta"), "rotary_emb_base": 5}, "rope_theta is missing"),
        (without(JINA, "rotary_emb_base"), "rope_theta is missing"),
        (without(NOMIC, "rotary_emb_base"), "rope_theta is missing"),
        (without(NOMIC, "n_inner"), "n_inner is missing"),
        ({**NOMIC, "activation_function": "relu"}, "activation_function is 'relu'; expected 'swiglu' or 'gelu'"),
        ({**NOMIC, "mlp_fc2_bias": True}, r"mlp_fc1_bias, mlp_fc2_bias, qkv_proj_bias are \[False, True, False\]"),
        ({**NOMIC, "rotary_emb_scale_base": 0}, "rotary_emb_scale_base is 0; expected null"),
        ({**NOMIC, "rotary_emb_interleaved": True}, "rotary_emb_interleaved is True; expected false"),
        ({**NOMIC, "rotary_emb_fraction": 0.01}, "rotary_emb_fraction is 0.01"),
        (model("LlamaBidirectionalModel"), "pooling is None; expected 'avg', 'cls' or 'last'"),
        ({**NEMOTRON_VL, "pooling": "max"}, "pooling is 'max'"),
        (model("VoyageQwen3BidirectionalEmbedModel"), "num_labels is missing"),
        (without(COLQWEN, "retrieval_attention_contract"), "retrieval_attention_contract is missing"),
        ({**COLQWEN, "text_config": {"retrieval_attention_contract": "bidirectional"}}, "'bidirectional' and 'causal'"),
        ({**SHIELD, "text_config": {"final_logit_softcapping": 30}}, "final_logit_softcapping is 30"),
        (without(RERANKER, "classifier_from_token"), "classifier_from_token"),
        ({**RERANKER, "classifier_from_token": ["a"]}, r"classifier_from_token is \['a'\]; expected two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_give_the_field_its_value_and_what_was_expected(config, words):
    with pytest.raises(ValueError, match=words):
        load_config(config)


def test_every_rule_has_the_base_class():
    assert all(issubclass(rule, VerifyAndUpdateConfig) for rule in MODELS_CONFIG_MAP.values())
    with pytest.raises(NotImplementedError):
        VerifyAndUpdateConfig.verify_and_update_config(load_config(LLAMA))


def test_a_rule_that_fails_halfway_changes_nothing():
    config = load_config(LLAMA)
    before = copy.deepcopy(config)
    with pytest.raises(ValueError, match="logit_bias.*generative"):
        JinaVLForSequenceClassificationConfig.verify_and_update_config(config)
    assert config == before


def test_a_rule_of_your_own(monkeypatch):
    class Mine(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(config):
            config.set("cache_config.block_size", 64, "my kernel")
            config.model_config.hf_config.vocab_size = 7

    monkeypatch.setitem(MODELS_CONFIG_MAP, "LlamaForCausalLM", Mine)
    config = load_config(LLAMA)
    assert config.changes == [
        Change("cache_config.block_size", None, 64, "my kernel", "Mine"),
        Change("model_config.hf_config.vocab_size", None, 7, "set by Mine", "Mine"),
    ]
    config.cache_config.block_size = 8
    apply_rules(config)
    assert (config.model_config.config_updated, config.cache_config.block_size) == (True, 8)
