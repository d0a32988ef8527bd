"""Recurrent layers in ragged steps, against `model.generate` on each request alone."""

import math

import prelayer
import pytest
import torch
import transformers
from prelayer.config import state_shapes
from prelayer.engine import delta_rule
from prelayer.engine.model import mixers
from prelayer.engine.model.probe import examine
from prelayer.integrations.continuous_batching import InputHook
from prelayer.integrations.serving import Request, generate
from support.generation import IS_INTERPRETED, alone, assert_passes_interpreted, surprise, tokens_of
from support.hybrids import tiny_fields
from support.vision_models import asking, vision_model, vision_request

TYPES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe", "bamba", "granitemoehybrid", "falcon_h1"]
TYPES += ["nemotron_h", "zamba2", "olmo_hybrid"]
CRAMPED = {"max_batch_tokens": 7, "page_size": 4, "max_cache_tokens": 72}


def hybrid(model_type, device="cpu"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**tiny_fields(model_type)))
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.2)
        elif name.endswith(("A_log", "dt_bias")):  # so that a state is remembered for many tokens
            torch.nn.init.normal_(weight, -1.5, 0.5)
    model.generation_config = transformers.GenerationConfig()
    return model.eval().to(device)


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
@pytest.mark.parametrize("model_type", TYPES)
def test_chunks_decodes_and_preempted_requests_share_steps(model_type, device, admissions):
    if device.type == "cuda" and model_type not in ("qwen3_next", "lfm2", "bamba"):
        pytest.skip("the others take the same way")
    model = hybrid(model_type, device)
    requests = [Request(list(range(1, 1 + length))) for length in (30, 1, 13, 2, 29)]
    requests.append(Request([3], soft_prompt=torch.randn(9, 48)))
    expected = [alone(model, request, 14) for request in requests]
    for options in ({}, CRAMPED):
        assert tokens_of(generate(model, requests * 2, max_new_tokens=14, **options)) == expected * 2
    assert len(admissions) > 4 * len(requests) + 1  # some were preempted


@pytest.mark.filterwarnings("error:.*without CUDA graphs", "error:.*fla-core")
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_in_chunks_that_cut_through_images_and_video(model_type, device, admissions, full_float32):
    model = vision_model(model_type)
    first = vision_request(model, 3, (1, 4, 5), 4)
    requests = [first, asking(first, 7), vision_request(model, 2, (3, 2, 2), 3, (1, 2, 3), 1), vision_request(model, 9)]
    expected = [alone(model, request, 16) for request in requests]  # on the CPU, with the model's own torch code
    if model_type.endswith("moe"):
        model.set_experts_implementation("batched_mm")  # in float32, the only one that a CUDA graph can hold
    for options in ({}, CRAMPED):
        assert tokens_of(generate(model.to(device), requests * 2, max_new_tokens=16, **options)) == expected * 2
    assert len(admissions) > 4 * len(requests) + 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*without CUDA graphs", "error:.*fla-core")
def test_qwen3_5_s_experts_in_16_bits_decode_under_graphs():
    model = vision_model("qwen3_5_moe")
    for module in model.modules():
        if hasattr(module, "top_k"):  # with every expert taken, rounding cannot pick another
            module.top_k = module.num_experts
    requests = [vision_request(model, 2 + i, (1, 9 + i, 9), 3) for i in range(4)]
    answers = tokens_of(generate(model.to("cuda", torch.bfloat16), requests, max_new_tokens=24, max_batch_tokens=70))
    model.to("cpu", torch.float32)
    assert max(surprise(model, *pair) for pair in zip(requests, answers, strict=True)) < 0.6


@pytest.mark.parametrize("model_type", TYPES[:3])
def test_gated_delta_nets_are_known_to_fit_the_kernels(model_type):
    model = hybrid(model_type)
    assert {delta_rule.fits(model.get_submodule(name)) for name in examine(model).mixers.names} == {True}


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2", "bamba", "nemotron_h"])
def test_a_slot_has_the_size_that_state_shapes_gives(model_type):
    """But for the newest input of a convolution, which transformers keeps too."""
    model = hybrid(model_type)
    fields = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float32"}
    (window, width), *recurrent = (state.shape for state in state_shapes(prelayer.load_config(fields)))
    sizes = {math.prod(spec.shape) for spec in examine(model).mixers.states.values()}
    assert sizes == {(window + 1) * width, *map(math.prod, recurrent)}


def test_a_layer_that_begins_each_chunk_anew_is_found_in_16_bits_too():
    with pytest.warns(UserWarning, match="model.generate.*cannot go on from a state"):
        generate(hybrid("jamba").bfloat16(), [Request([1])], max_new_tokens=1)


def test_no_prefix_is_shared_without_its_state(step_sizes):
    model, requests = hybrid("qwen3_5_text"), [Request(list(range(1, 41)))] * 2
    generate(model, requests, max_new_tokens=1, page_size=4)
    assert step_sizes[-1] == 80


def test_transformers_own_engine_is_not_given_a_hybrid():
    with pytest.raises(ValueError, match="meet outside attention"):
        InputHook(hybrid("lfm2"), max_batch_tokens=8)


@pytest.mark.skipif(IS_INTERPRETED, reason="it would start itself")
def test_the_kernels_under_the_interpreter():
    assert_passes_interpreted(f"{__file__}::test_interpreted")


@pytest.mark.skipif(not IS_INTERPRETED, reason="the test above runs it")
def test_interpreted(monkeypatch):
    model, requests = hybrid("qwen3_5_text"), [Request(list(range(1, 12))), Request([7, 3])]
    expected = [alone(model, request, 3) for request in requests]
    ragged, calls, run = mixers.ragged_forwards, [], delta_rule.run
    monkeypatch.setattr(mixers, "ragged_forwards", lambda model, found, _: ragged(model, found, True))
    monkeypatch.setattr(delta_rule, "run", lambda *arguments: (calls.append(1), run(*arguments))[1])
    assert tokens_of(generate(model, requests, max_new_tokens=3, max_batch_tokens=7)) == expected
    assert calls
