"""Where a config comes from, and files as people save them."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from prelayer import Rotary
from prelayer.config import load_config, read_config
from support.config_samples import BAMBA, GTE, LLAMA, SENTENCE_BERT, without


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_a_folder_as_people_save_it(tmp_path, encoding, infinity):
    fields = {**without(BAMBA, "dtype"), "torch_dtype": "bfloat16", "name": "é", "limits": [0.0, infinity]}
    for name, content in (("config.json", fields), ("sentence_bert_config.json", SENTENCE_BERT)):
        (tmp_path / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    config = load_config(tmp_path)
    assert (config.model_config.dtype, config.model_config.max_model_len) == ("bfloat16", 3000)
    assert config == load_config(fields, SENTENCE_BERT)
    assert read_config(str(tmp_path)) == read_config(fields) == {**fields, "limits": [0.0, math.inf]}
    assert load_config(tmp_path / "config.json").model_config.max_model_len == 1000
    assert load_config(tmp_path, {}).model_config.max_model_len == 1000
    assert load_config(BAMBA, tmp_path / "sentence_bert_config.json").model_config.max_model_len == 3000


def test_a_transformers_config_and_its_saved_file(tmp_path):
    theirs = transformers.Mamba2Config(architectures=["Mamba2ForCausalLM"], time_step_limit=(-math.inf, math.inf))
    theirs.unknown = math.nan
    theirs.save_pretrained(tmp_path)
    for source in (theirs, tmp_path):
        config = load_config(source)
        assert read_config(config)["time_step_limit"] == [-math.inf, math.inf]
        assert math.isnan(read_config(source)["unknown"])
        assert config.cache_config.mamba_block_size == 2048


def test_the_reader_gives_a_result_s_own_fields():
    config = load_config({**GTE, "text_config": {"head_dim": 4}}, hf_overrides={"rope_theta": 7})
    fields = read_config(config)
    assert fields is read_config(config)
    assert (type(fields), fields["rotary_kwargs"]["base"]) == (dict, 7)
    assert config.model_config.hf_config.text_config is config.model_config.hf_text_config
    config.model_config.hf_text_config.head_dim = 8
    assert (type(fields["text_config"]), fields["text_config"]) == (dict, {"head_dim": 8})


def test_no_remote_code_is_run(tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('imported')")
    fields = {**without(GTE, "model_type"), "auto_map": {"AutoConfig": "custom.NewConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert load_config(tmp_path).model_config.hf_config.hidden_act == "geglu"


@pytest.mark.parametrize("name", ["config.json", "sentence_bert_config.json"])
@pytest.mark.parametrize(
    "content, words",
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{\n"a": 1,\n}', "line [23]"),
        (b'{\n// note\n"a": 1}', "line 2"),
        (b"```json\n{}\n```", "line 1"),
        (b"{\n'a': 1}", "line 2"),
        (b'{\n"a": True}', "line 2"),
        (b'{\n"a": 1', "line 2"),
        (b'\xef\xbb\xbf{\n"\xe9": 1}', "byte 0xe9.*UTF-8"),
        (b'{"max_seq_length": "5", "do_lower_case": true}', "max_seq_length must be an integer, got '5'"),
    ],
)
def test_broken_files(tmp_path, name, content, words):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_bytes(content)
    with pytest.raises((TypeError, ValueError), match=f"[/\\\\]{name}.*{words}"):
        load_config(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, with one model. `status` is its answer for any other file."""
    state = SimpleNamespace(asked=[], status=404, folder=tmp_path / "served")
    state.folder.mkdir()
    (state.folder / "config.json").write_text(json.dumps(LLAMA))

    def download(repo, name):
        state.asked.append(name)
        if repo == "owner/model" and (state.folder / name).exists():
            return str(state.folder / name)
        error = OSError(f"status {state.status}")
        error.response = SimpleNamespace(status_code=state.status)
        raise error

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    monkeypatch.chdir(tmp_path)
    return state


def test_a_hub_id(hub):
    assert load_config("owner/model") == load_config(LLAMA)
    assert hub.asked == ["config.json", "sentence_bert_config.json"]
    hub.status = 503
    assert "could not tell" in load_config("owner/model").warnings[0]
    (hub.folder / "sentence_bert_config.json").write_text(json.dumps(SENTENCE_BERT))
    assert load_config("owner/model").model_config.max_model_len == 3000
    hub.status = 404
    with pytest.raises(FileNotFoundError, match="no such file or folder, and the Hugging Face Hub.*owner/other"):
        read_config("owner/other")


@pytest.mark.parametrize(
    "name", ["model", "./owner/model", "served/model", "a/config.json", "a/b/c", Path("owner/model")]
)
def test_a_missing_path_is_not_taken_for_a_hub_id(hub, name):
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        read_config(name)
    assert hub.asked == []


def test_a_hub_id_without_the_client(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="owner/model is not a local path.*install huggingface_hub"):
        read_config("owner/model")


@pytest.mark.weights
def test_the_real_hub():
    model = load_config("HuggingFaceTB/SmolLM2-135M-Instruct").model_config
    assert (model.architecture, model.max_model_len, model.dtype) == ("LlamaForCausalLM", 8192, "bfloat16")


def test_whole_numbers_written_with_a_point(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "qwen2_vl", "hidden_size": 64.0, "num_attention_heads": 4.0, "max_position_embeddings": 99.0,'
        ' "rope_scaling": {"type": "mrope", "mrope_section": [2.0, 3.0, 3.0]}}'
    )
    rope = Rotary.from_config(tmp_path)
    assert (rope.head_size, rope.axes.tolist()) == (16, [[0, 0, 1, 1, 1, 2, 2, 2]])
