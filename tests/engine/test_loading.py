"""Checkpoints as people have them: LoRAs, quantised weights, and models that generate no text."""

import json
import shutil
import sys
import warnings

import peft
import pytest
import torch
import transformers
from prelayer.engine import LLM
from prelayer.engine.model import kernels, loading
from prelayer.integrations.serving import Request, generate
from support.adapters import random_model, saved_adapter
from support.chats import noise, own_answer, own_completion, showing
from support.generation import alone, tokens_of
from support.small_tokenizers import byte_level, model_for

PROMPTS = ["tea or coffee", "a", "red red"]


def test_a_lora_s_folder_borrows_its_base_model_s_processor(llava, tmp_path):
    model, processor = llava
    plain = own_answer(model, processor, showing(noise(0)))
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=32, init_lora_weights=False)
    (tuned := peft.get_peft_model(model, config)).save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", max_new_tokens=6) as llm:
        assert (
            llm.generate([showing(noise(0))])[0].token_ids == own_answer(tuned, processor, showing(noise(0))) != plain
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_checkpoint_of_bitsandbytes(bits, tmp_path):
    tokenizer, plain = byte_level(), tmp_path / "plain"
    model = model_for(tokenizer)
    model.model.layers[0].input_layernorm.weight.data[:4] = 5  # outliers, which 8 bits treat by the batch
    model.save_pretrained(plain)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    type(model).from_pretrained(plain, quantization_config=config, device_map="cpu").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, device_map="cpu", dtype="float32")
    with LLM(tmp_path, device="cpu", max_new_tokens=12) as llm:
        answers = llm.generate({"prompt": prompt} for prompt in PROMPTS)
    assert [answer.token_ids for answer in answers] == [own_completion(model, tokenizer, p, 12) for p in PROMPTS]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("activations", [None, "token", "tensor"])
def test_a_checkpoint_of_compressed_tensors(activations, tmp_path):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = model_for(tokenizer := byte_level())
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
    scheme |= {"input_activations": {"num_bits": 8, "strategy": activations, "dynamic": True}} if activations else {}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.abs().amax(1, keepdim=True) / 127
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(tmp_path), compressor.update_config(tmp_path), tokenizer.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", max_new_tokens=12) as llm:
        answers = llm.generate({"prompt": prompt} for prompt in PROMPTS)
    assert [answer.token_ids for answer in answers] == [own_completion(model, tokenizer, p, 12) for p in PROMPTS]


@pytest.mark.parametrize(
    "architecture, modules, words",
    [
        ("BertModel", None, r"an embedding model \(BertModel\), which generates no text"),
        ("XLMRobertaForSequenceClassification", None, "a reranker, a classifier or a reward model"),
        ("LlavaForConditionalGeneration", [{"type": "sentence_transformers.models.Pooling"}], "an embedding model of"),
    ],
)
def test_a_model_that_generates_no_text_is_named_as_what_it_is(tiny_llava, tmp_path, architecture, modules, words):
    folder = shutil.copytree(tiny_llava, tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": [architecture]}))
    if modules:
        (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match=words):
        LLM(folder)


def test_a_loaded_model_without_a_head_and_a_soft_prompt_are_refused(tmp_path):
    with pytest.raises(ValueError, match="LlamaModel .* generates no text"):
        generate(random_model("cpu").model, [Request([1])])
    with pytest.raises(ValueError, match="it is a soft prompt: give its base model"):
        LLM(saved_adapter(tmp_path, 1, torch.ones(2, 8)).prompt_adapter_local_path)


@pytest.mark.parametrize(
    "capability, model_type, saved, dtype",
    [
        ((7, 5), "llama", "bfloat16", "float16"),
        ((7, 5), "gemma3", "bfloat16", "float32"),
        ((7, 5), "llama", "float32", "auto"),
        ((8, 0), "llama", "bfloat16", "auto"),
    ],
)
def test_a_gpu_without_bfloat16_is_not_given_it(capability, model_type, saved, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert loading._dtype_for("auto", {"model_type": model_type, "dtype": saved}, torch.device("cuda")) == dtype


@pytest.mark.gpu
def test_without_a_c_compiler_steps_run_on_torch_and_say_why(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *a, **k: fail())
    model, request = random_model("cuda"), Request([1, 2, 3])
    kernels.why_no_triton.cache_clear()
    try:
        with pytest.warns(UserWarning, match="without CUDA graphs.*Triton, which needs a C compiler"):
            assert tokens_of(generate(model, [request], max_new_tokens=6)) == [alone(model, request)]
    finally:
        kernels.why_no_triton.cache_clear()


OWN_CODE = """
import transformers


class Config(transformers.LlamaConfig):
    model_type = "own"


class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def forward(self, input_ids=None, past_key_values=None, **more):
        output = super().forward(input_ids=input_ids, past_key_values=past_key_values, **more)
        output.logits = -output.logits
        return output
"""


def test_a_model_s_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    tokenizer = byte_level()
    (stock := model_for(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(stock.config.to_dict() | own))
    with pytest.raises(ValueError, match="code of its own: if you trust it, pass --trust-remote-code"):
        LLM(tmp_path, device="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    with (
        warnings.catch_warnings(record=True) as caught,
        LLM(tmp_path, device="cpu", max_new_tokens=6, trust_remote_code=True) as llm,
    ):
        caught.clear()
        warnings.simplefilter("always")
        (answer,) = llm.generate([{"prompt": PROMPTS[0]}])
    assert (
        answer.token_ids == own_completion(model, tokenizer, PROMPTS[0]) != own_completion(stock, tokenizer, PROMPTS[0])
    )
    assert not [warning for warning in caught if " at 0x" in str(warning.message)]  # each would be shown anew
