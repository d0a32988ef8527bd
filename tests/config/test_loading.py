"""Options, overrides, rope fields, dtype and maximum length."""

import logging
import subprocess
import sys

import pytest
import torch
from prelayer.config import load_config, read_config
from support import read_cases
from support.config_samples import BAMBA, GTE, LLAMA, SENTENCE_BERT, YARN, hf, model, without


def test_defaults():
    config = load_config(LLAMA)
    assert config.model_config.hf_text_config is config.model_config.hf_config
    assert (config.model_config.architecture, config.model_config.pooler_config) == ("LlamaForCausalLM", None)
    assert (config.scheduler_config.cuda_graph_sizes, config.cache_config.block_size) == ([256], None)
    assert (config.changes, config.warnings, read_config(config)) == ([], [], LLAMA)


def test_overrides_replace_whole_keys():
    config = load_config({**LLAMA, "rope_scaling": YARN}, hf_overrides={"rope_scaling": {"rope_type": "linear"}})
    assert read_config(config)["rope_scaling"] == {"rope_type": "linear"}
    assert [(change.old, change.new) for change in config.changes] == [(YARN, {"rope_type": "linear"})]


def test_callable_overrides():
    def edit(config):
        config.update({"architectures": ["GteNewModel"]})
        config.rope_theta *= 2
        return config

    assert hf({**GTE, "architectures": ["NewModel"]}, hf_overrides=edit).rotary_kwargs["base"] == 1000
    assert hf(LLAMA, hf_overrides=lambda _: GTE).hidden_act == "geglu"


def test_a_result_is_loaded_again_with_more_options():
    again = load_config(load_config(BAMBA, SENTENCE_BERT, dtype="float32"), tensor_parallel_size=2)
    assert again == load_config(BAMBA, SENTENCE_BERT, dtype="float32", tensor_parallel_size=2)


SECTION = {"mrope_section": [2, 3, 3]}


@pytest.mark.parametrize("nest", [dict, lambda f: {"text_config": f}, lambda f: {"thinker_config": {"text_config": f}}])
@pytest.mark.parametrize(
    "fields, scaling",
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 9}}, None),
        ({"rope_theta": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 9}}, None),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 9, **SECTION}},
            {"rope_type": "default", **SECTION},
        ),
        ({"rope_scaling": None, "rope_parameters": {"rope_theta": 9, **YARN, **SECTION}}, {**YARN, **SECTION}),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "linear", "rope_theta": 9}}, YARN),
        ({"rope_theta": 9, "rope_scaling": {"type": "su"}}, {"type": "su", "rope_type": "longrope"}),
        (
            {"rope_theta": 9, "rope_scaling": {"type": "mrope", **SECTION}},
            {"type": "mrope", "rope_type": "default", **SECTION},
        ),
    ],
)
def test_rope_fields(nest, fields, scaling):
    config = load_config(nest(fields))
    text = config.model_config.hf_text_config
    assert (text.rope_theta, text.get("rope_scaling")) == (9, scaling)
    parameters = fields.get("rope_parameters")
    assert text.get("rope_parameters") == (parameters and {**parameters, "rope_theta": 9})
    assert load_config(read_config(config)).model_config == config.model_config


def test_minimal_configs_lose_nothing():
    def within(part, whole):
        return all(within(value, whole[key]) for key, value in part.items()) if type(part) is dict else part == whole

    by_layer = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5.0}}}
    for fields in [by_layer, *({**c["config"], "model_type": c["model_type"]} for c in read_cases("positions.jsonl"))]:
        assert within(fields, read_config(load_config(fields)))


@pytest.mark.parametrize(
    "fields, option, expected",
    [
        (LLAMA, "half", "float16"),
        (LLAMA, "float", "float32"),
        (LLAMA, torch.float16, "float16"),
        ({**LLAMA, "dtype": "float32"}, "auto", "bfloat16"),
        ({**LLAMA, "dtype": None, "torch_dtype": torch.float16}, "auto", "float16"),
        (model("BertModel", dtype="float32"), "auto", "float16"),
        (model("BertModel", dtype=None), "auto", "float16"),
        (model("BertModel", dtype=None, text_config={"torch_dtype": "bfloat16"}), "auto", "bfloat16"),
        (model("Gemma2ForCausalLM", dtype="float16", model_type="gemma2"), "auto", "bfloat16"),
        (model("Gemma3TextModel", dtype="float32", model_type="gemma3_text"), "auto", "bfloat16"),
    ],
)
def test_dtype(fields, option, expected):
    assert load_config(fields, dtype=option).model_config.dtype == expected


@pytest.mark.parametrize(
    "fields, sentence_bert, limit",
    [
        ({"seq_length": 900, "n_positions": None, "max_seq_len": 950.0}, None, 900),
        ({"model_max_length": 5000}, None, 5000),
        ({"model_max_length": 0}, None, 1000),
        ({"rope_scaling": YARN}, None, 2000),
        ({"rope_scaling": {"type": "linear", "factor": 1.5555}}, None, 1555),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, None, 1000),
        ({"rope_scaling": {"type": "su", "factor": 8}}, None, 1000),
        ({"rope_scaling": YARN, "model_type": "gemma3_text"}, None, 1000),
        ({"text_config": {"max_position_embeddings": 70}}, None, 70),
        ({"rope_scaling": YARN}, SENTENCE_BERT, 3000),
        ({}, {"max_seq_length": 3000}, 1000),
    ],
)
def test_length(fields, sentence_bert, limit):
    fields = {**LLAMA, **fields}
    for requested, expected in ((None, limit), (limit, limit), (5, 5)):
        config = load_config(fields, sentence_bert, max_model_len=requested)
        assert config.model_config.max_model_len == config.scheduler_config.max_model_len == expected
    with pytest.raises(ValueError, match=f"max_model_len is {limit + 1}"):
        load_config(fields, sentence_bert, max_model_len=limit + 1)


def test_requests_above_the_limit_that_are_granted():
    unlimited = without(LLAMA, "max_position_embeddings", "model_type")
    assert load_config(unlimited).model_config.max_model_len == 2048
    assert load_config(unlimited, max_model_len=10**7).model_config.max_model_len == 10**7
    declared = {**LLAMA, "model_max_length": 5000}
    assert load_config(declared, SENTENCE_BERT, max_model_len=5000).model_config.max_model_len == 5000


@pytest.mark.parametrize(
    "fields, options, error, words",
    [
        ({}, {"blocksize": 1}, TypeError, "unknown option 'blocksize'; the options are .*block_size"),
        ({}, {"block_size": "16"}, TypeError, "block_size must be an integer, got '16'"),
        ({}, {"tensor_parallel_size": 0}, ValueError, "tensor_parallel_size must be from 1"),
        ({}, {"use_v1": "no"}, TypeError, "use_v1 must be True or False, got 'no'"),
        ({}, {"cuda_graph_sizes": [1, True]}, TypeError, r"cuda_graph_sizes\[1\]"),
        ({}, {"logit_bias": float("nan")}, ValueError, "logit_bias must be finite"),
        ({}, {"cache_dtype": torch.int8}, ValueError, "cache_dtype must be one of .* got 'int8'"),
        ({}, {"hf_overrides": "{}"}, TypeError, "hf_overrides must be a dict"),
        ({}, {"hf_overrides": lambda _: None}, TypeError, "hf_overrides must return"),
        ({}, {"sentence_bert_config": 5}, TypeError, "sentence_bert_config must be"),
        ({"model_type": "glm4"}, {"dtype": "half"}, ValueError, "float16"),
        ({"dtype": "int4"}, {}, ValueError, "dtype is 'int4'"),
        ({"architectures": "Llama"}, {}, TypeError, "architectures must be a list"),
        ({"text_config": {"hidden_size": "64"}}, {}, TypeError, "text_config.hidden_size must be an integer"),
        ({"rope_scaling": {"factor": 2}}, {}, ValueError, "rope_type is missing"),
        ({"rope_scaling": {**YARN, "type": "linear"}}, {}, ValueError, "rope_type is 'yarn'.*'linear'"),
        ({"rope_scaling": {"type": "mrope"}}, {}, ValueError, "mrope_section is missing"),
    ],
)
def test_errors(fields, options, error, words):
    with pytest.raises(error, match=words):
        load_config({**LLAMA, **fields}, **options)


@pytest.mark.parametrize(
    "fields, options, words",
    [
        ({}, {"softmax": True}, "ignores softmax"),
        ({"torch_dtype": "float16"}, {}, "torch_dtype 'float16' is ignored"),
        ({"rope_scaling": {"type": "YaRN"}}, {}, "'YaRN', an unknown scaling"),
    ],
)
def test_what_has_no_effect_gets_a_warning(fields, options, words):
    (warning,) = load_config({**LLAMA, **fields}, **options).warnings
    assert words in warning


def test_it_logs_and_does_not_print(capfd, monkeypatch):
    load_config(BAMBA, enable_prefix_caching=True)
    assert capfd.readouterr() == ("", "")
    logger, handler, messages = logging.getLogger("prelayer.config"), logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    try:
        load_config(BAMBA, enable_prefix_caching=True)
    finally:
        logger.setLevel(logging.NOTSET)
    assert "experimental" in messages[0]
    assert any(message.startswith("cache_config.block_size: None -> 100") for message in messages)


@pytest.mark.parametrize("sections", ["2,3,3", 8, [], ["a", "b"], [2, -1]], ids=str)
def test_a_broken_mrope_section(sections):
    with pytest.raises((TypeError, ValueError), match=r"^config: .*mrope_section must"):
        load_config({**LLAMA, "rope_scaling": {"rope_type": "default", "mrope_section": sections}})


@pytest.mark.parametrize(
    "fields, options, words",
    [
        ({**LLAMA, "rope_scaling": {"rope_type": "yran", "factor": 4}}, {}, "'yran', an unknown scaling"),
        ({**LLAMA, "rope_parameters": YARN}, {"hf_overrides": {"rope_scaling": None}}, "supplies it again"),
        (
            {"model_type": "llava", "text_config": LLAMA},
            {"hf_overrides": {"max_position_embeddings": 9}},
            "is in text_config",
        ),
        ({"model_type": "new"}, {}, "is missing, so max_model_len is an unchecked 2048"),
        (BAMBA, {"enable_prefix_caching": True, "block_alignment": 32}, "100 is not a multiple of block_alignment 32"),
    ],
)
def test_a_surprise_gets_a_warning(fields, options, words):
    assert words in load_config(fields, **options).warnings[-1]


@pytest.mark.parametrize("suffix", ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel", "Model"])
def test_which_models_pool(suffix):
    assert (load_config(model(f"Any{suffix}")).model_config.pooler_config is not None) == (suffix == "Model")


@pytest.mark.parametrize("fields", [{"bos_token_id": 1, "do_sample": True}, {"peft_type": "PROMPT_TUNING"}])
def test_json_that_is_no_model_config(fields):
    config = load_config(fields)
    assert "neither architectures nor model_type" in config.warnings[0]
    assert config.model_config.pooler_config is None


@pytest.mark.parametrize("model_type, pools", [("llama", False), ("qwen3_vl", False), ("bart", False), ("bert", True)])
def test_without_architectures_the_model_type_tells_whether_it_pools(model_type, pools):
    assert (load_config({"model_type": model_type}).model_config.pooler_config is not None) == pools


def test_it_imports_neither_transformers_nor_vllm():
    code = (
        "import sys, prelayer; prelayer.load_config({'model_type': 'qwen3_5'});"
        "print(sys.modules.keys() & {'transformers', 'vllm', 'huggingface_hub'})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
