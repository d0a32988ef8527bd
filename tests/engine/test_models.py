"""Every causal model type is served as `model.generate` would, or refused by name."""

import re

import pytest
import torch
from prelayer.integrations.continuous_batching import InputHook
from prelayer.integrations.serving import Request, generate
from prelayer.ops import attention as kernels
from prelayer.patching import cache
from support.adapters import random_model
from support.causal_models import CAUSAL_TYPES, HIDDEN, WINDOW, tiny_causal
from support.generation import alone, tokens_of
from support.verdicts import CAUSAL_VERDICTS

# Between them, these have every kind of attention that is served.
SERVED = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "mistral",
    "mixtral",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "phi3",
    "deepseek_v3",
]
TEXT_ONLY = ["gemma3n_text", "gemma4_text"]


def requests():
    """Longer than the sliding windows, and with a prefix in common."""
    plain = [Request(list(range(20, 41))), Request([5]), Request([*range(20, 35), 3])]
    return [*plain, Request([7, 8], soft_prompt=torch.randn(5, HIDDEN))]


def serve(model, wanted):
    return tokens_of(generate(model, wanted, max_new_tokens=4, max_batch_tokens=8, page_size=4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_each_model_type_gets_its_verdict(model_type):
    wanted, verdict = requests(), CAUSAL_VERDICTS[model_type]
    try:
        model = tiny_causal(model_type)
        alone(model, wanted[1], 2)
    except Exception as error:
        assert verdict == "unbuilt"
        pytest.skip(f"cannot be built tiny: {error!r:.100}")
    errors = {
        "served": [None] * 4,
        "text only": [None, None, None, "cannot take soft_prompt"],
        "short prompts only": ["its masks do not", None, "its masks do not", "its masks do not"],
    }
    if verdict not in errors:
        name = f"{type(model).__name__} (model_type {model.config.model_type!r})"
        with pytest.raises(ValueError, match=f"{re.escape(name)} cannot be served exactly: .*{verdict}"):
            serve(model, wanted)
        return
    for request, answer, error in zip(wanted, serve(model, wanted), errors[verdict], strict=True):
        assert error in answer if error else answer == alone(model, request, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", SERVED)
def test_each_kind_of_attention_on_a_gpu(model_type, recwarn):
    model, wanted = tiny_causal(model_type).cuda(), requests()
    assert serve(model, wanted) == [alone(model, request, 4) for request in wanted]
    is_slow = any("without CUDA graphs" in str(warning.message) for warning in recwarn)
    if model_type not in ("qwen3_moe", "mixtral", "gpt_oss"):  # in float32, it is up to their experts' kernels
        assert is_slow == (model_type == "deepseek_v3")  # it caches latents


@pytest.mark.parametrize("model_type", TEXT_ONLY)
def test_per_layer_embeddings_serve_text_and_refuse_rows(model_type):
    """With layers that read an earlier one's keys, as the published models have."""
    model, wanted = tiny_causal(model_type, num_kv_shared_layers=2), requests()
    *plain, soft = serve(model, wanted)
    assert plain == [alone(model, request, 4) for request in wanted[:-1]]
    assert "per-layer embeddings" in soft
    with pytest.raises(ValueError, match="cannot take rows"):
        InputHook(model, max_batch_tokens=8).admit([0], [(0, torch.ones(1, HIDDEN))])


def test_longrope_serves_what_lies_within_the_trained_length():
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 3.0, 4.0, 8.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = tiny_causal("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    wanted = [Request(list(range(3, 3 + length))) for length in (9, 28, 29, 60)]
    short, longest, crossing, long = serve(model, wanted)
    assert [short, longest] == [alone(model, request, 4) for request in wanted[:2]]
    assert "exceed the 32 past which this model's rotary frequencies (longrope) change" in crossing
    assert "longrope" in long
    with pytest.raises(ValueError, match="the 33 token_ids exceed the 32"):
        InputHook(model, max_batch_tokens=8).admit([1] * 33)


def test_a_window_that_only_the_cache_heeds_limits_the_length():
    model, short = tiny_causal("moshi"), Request([5, 6])
    assert serve(model, [short, Request([5, 6, 7])])[0] == alone(model, short, 4)
    assert f"sliding_window of {WINDOW}" in serve(model, [Request([5, 6, 7])])[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_is_probed_again_once_it_has_changed(dtype):
    """The slightest leak between tokens shows, also in 16 bits."""
    model = random_model("cpu", dtype=dtype)
    assert generate(model, [Request([1])], max_new_tokens=1)[0].error is None
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out + 1e-9 * out.roll(1, 1).cumsum(1))
    with pytest.raises(ValueError, match="meet outside attention"):
        generate(model, [Request([1])])
    with pytest.raises(ValueError, match="meet outside attention"):
        InputHook(model, max_batch_tokens=8)


def test_convolutional_layers_are_refused():
    with pytest.raises(ValueError, match="meet outside attention"):
        generate(tiny_causal("lfm2", layer_types=["conv", "full_attention"] * 2), [Request([1])])


def test_two_way_attention_is_refused():
    with pytest.raises(ValueError, match="neither causal"):
        generate(tiny_causal("bert", is_decoder=False), [Request([1])])


def test_a_kernel_that_computes_something_else_is_caught_before_the_first_step(monkeypatch):
    last_tokens = kernels.last_tokens
    monkeypatch.setattr(kernels, "last_tokens", lambda q, *arguments, **more: last_tokens(1.1 * q, *arguments, **more))
    with pytest.raises(ValueError, match="logits through a paged cache differ"):
        generate(random_model("cpu"), [Request([1])])


def test_an_embedding_that_changes_one_id_is_not_bypassed():
    model, request = random_model("cpu"), Request([3, 151, 4])
    before = alone(model, request, 4)
    model.get_input_embeddings().register_forward_hook(lambda module, args, rows: rows + (args[0] == 151)[..., None])
    assert serve(model, [request]) == [alone(model, request, 4)] != [before]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_a_prompt_is_normed_rotated_and_stored_in_one_launch(monkeypatch, model_type):
    model, request, tokens = tiny_causal(model_type), Request(list(range(1, 31))), []
    own = cache._apply_rope_and_cache_
    monkeypatch.setattr(cache, "_apply_rope_and_cache_", lambda *a: (tokens.append(a[1].size(2)), own(*a)))
    results = generate(model, [request], max_new_tokens=6, max_batch_tokens=17)
    assert tokens_of(results) == [alone(model, request)]
    assert tokens.count(17) == tokens.count(13) == model.config.num_hidden_layers
