"""An adapter with an image gives what PEFT gives, which numbers every token as text."""

import dataclasses

import peft
import pytest
import torch
from prelayer import PromptAdapterMapping, PromptAdapterRequest, WorkerPromptAdapterManager, load_soft_prompt
from prelayer.integrations.serving import generate
from support.adapters import manager_of
from support.generation import alone, request_of, tokens_of
from support.multimodal_models import tiny_multimodal
from support.vision_models import WITH_GRIDS, vision_model, vision_request
from tiny_models import tiny_prompt
from transformers import DynamicCache

NUM_ROWS = 5
# With WITH_GRIDS, the families whose towers take the patches of `tiny_prompt`.
OTHERS = "cosmos3_omni qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp cohere_compass glm4v_moe glm46v glmga glm_ocr"


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def trained(model, folder):
    width = model.get_input_embeddings().embedding_dim
    sizes = {"num_virtual_tokens": NUM_ROWS, "token_dim": width, "num_layers": 1, "num_attention_heads": 1}
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", **sizes))
    tuned.save_pretrained(folder)
    return tuned.eval(), PromptAdapterRequest.from_path(folder, 1)


def pefts_tokens(tuned, request, count):
    inputs = {"input_ids": torch.tensor([request.token_ids]), **request.media}
    mask = torch.ones_like(inputs["input_ids"])
    return tuned.generate(**inputs, attention_mask=mask, max_new_tokens=count, do_sample=False)[0, -count:].tolist()


def behind_placeholders(inputs):
    names = "input_ids", "mm_token_type_ids"
    return inputs | {name: torch.nn.functional.pad(inputs[name], (NUM_ROWS, 0)) for name in names}


@pytest.mark.parametrize("model_type", [*WITH_GRIDS, "llava"])
def test_generate_serves_an_adapter_as_peft_does_and_raw_rows_under_mrope(model_type, tmp_path):
    model = vision_model(model_type)
    tuned, adapter = trained(model, tmp_path)
    plain = [vision_request(model, 3, (1, 4, 5), 4)]
    if model_type.startswith("qwen"):  # PEFT cannot find GLM's video tokens
        plain.append(vision_request(model, 2, (3, 2, 2), 3))
    raw = [dataclasses.replace(request, soft_prompt=load_soft_prompt(tmp_path)) for request in plain]
    expected = [pefts_tokens(tuned, request, 12) for request in plain] + [alone(model, request, 12) for request in raw]
    assert (expected[0] == expected[len(plain)]) == (model_type == "llava")
    requests = [*(dataclasses.replace(request, adapter=adapter) for request in plain), *raw]
    results = generate(model, requests * 2, max_new_tokens=12, max_batch_tokens=16, page_size=4)
    assert tokens_of(results) == expected * 2  # the same rows and pixels, which must not share blocks


@pytest.mark.parametrize("model_type", [*WITH_GRIDS, *OTHERS.split()])
def test_a_wrapped_model_gives_pefts_logits(model_type, tmp_path):
    model = vision_model(model_type) if model_type in WITH_GRIDS else tiny_multimodal(model_type)
    tuned, adapter = trained(model, tmp_path)
    inputs = tiny_prompt(model, 3, (1, 3, 4), 4)
    expected, inputs = tuned(**inputs).logits, behind_placeholders(inputs)
    manager = manager_of(WorkerPromptAdapterManager)
    manager.create_prompt_adapter_manager(model)
    manager.set_active_adapters([adapter], PromptAdapterMapping([1] * NUM_ROWS, [1]))
    torch.testing.assert_close(model(**inputs).logits, expected)


def test_a_wrapped_model_keeps_mrope_for_other_sequences_and_decodes_both(tmp_path):
    model = vision_model("qwen2_5_vl")
    tuned, adapter = trained(model, tmp_path)
    first, second = tiny_prompt(model, 3, (1, 3, 4), 4), tiny_prompt(model, 3 + NUM_ROWS, (1, 4, 3), 4)
    expected = [pefts_tokens(tuned, request_of(first), 8), alone(model, request_of(second), 8)]
    inputs = {name: torch.cat([value, second[name]]) for name, value in behind_placeholders(first).items()}
    manager = manager_of(WorkerPromptAdapterManager)
    manager.create_prompt_adapter_manager(model)
    manager.set_active_adapters([adapter], PromptAdapterMapping([1] * NUM_ROWS, [1, 0]))
    cache, tokens = DynamicCache(), []
    for _ in range(8):
        tokens.append(model(**inputs, cache=cache).logits[:, -1:].argmax(-1))
        inputs = {"input_ids": tokens[-1]}
        manager.set_active_adapters([], None)
    assert torch.cat(tokens, 1).tolist() == expected


def test_transformers_generate_from_a_wrapped_models_embeddings(tmp_path):
    model = vision_model("qwen2_5_vl")
    tuned, adapter = trained(model, tmp_path)
    inputs = tiny_prompt(model, 3, (1, 3, 4), 4)
    expected, inputs = pefts_tokens(tuned, request_of(inputs), 8), behind_placeholders(inputs)
    manager = manager_of(WorkerPromptAdapterManager)
    manager.create_prompt_adapter_manager(model)
    manager.set_active_adapters([adapter], PromptAdapterMapping([1] * NUM_ROWS, [1]))
    embeds = model.get_input_embeddings()(inputs.pop("input_ids"))
    manager.set_active_adapters([], None)
    assert model.generate(inputs_embeds=embeds, **inputs, max_new_tokens=8, do_sample=False)[0].tolist() == expected
