"""A patched model beside other code that reads or changes it, before or after `patch`."""

import copy
import functools
import inspect

import peft
import pytest
import torch
import transformers
from prelayer.integrations.transformers import is_patched, patch
from support.causal_models import tiny_causal
from support.patching import Ops, assert_close, gradients, pair
from tiny_models import tiny_model, tiny_prompt

IDS = torch.arange(1, 8)[None]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def attention_of(model):
    return model.get_decoder().layers[0].self_attn


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2_5_vl"])
def test_the_rotary_embedding_still_gives_cos_and_sin(model_type):
    positions = torch.randint(99, (3, 1, 5) if model_type.endswith("vl") else (1, 5))
    plain, patched = (model.get_decoder().rotary_emb(torch.zeros(1), positions) for model in pair(model_type))
    assert type(patched) is tuple
    torch.testing.assert_close(patched, plain, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["attention", "norm", "embedding", "model"])
def test_a_forward_that_is_replaced_on_the_class_after_patch_runs(monkeypatch, part):
    plain, patched = pair("qwen3_vl")
    inputs = tiny_prompt(plain, 2, (1, 2, 2), 3)
    before, attention = plain(**inputs).logits, attention_of(plain)
    parts = {"attention": attention, "norm": attention.q_norm, "embedding": plain.get_decoder().rotary_emb}
    cls = type(parts.get(part, plain.model))
    own = cls.forward

    def forward(self, *args, **kwargs):
        if part == "model":
            return own(self, *args, **{**kwargs, "pixel_values": -kwargs["pixel_values"]})
        output = own(self, *args, **kwargs)
        return 2 * output if part == "norm" else (2 * output[0], output[1])

    monkeypatch.setattr(cls, "forward", forward)
    expected = plain(**inputs).logits
    assert not torch.allclose(expected, before, atol=1e-2)
    assert_close(patched(**inputs).logits, expected)


def test_a_model_that_is_patched_later_sees_the_replaced_forward(monkeypatch):
    plain, _ = pair("llama")
    cls = type(attention_of(plain))
    own = cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: own(*args, **kwargs))
    with pytest.raises(ValueError, match="'llama'.*other code may have replaced"):
        patch(plain)
    assert not is_patched(plain)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "eager_attention_forward"])
def test_a_function_that_is_replaced_after_patch_runs(monkeypatch, name):
    plain, patched = pair("qwen3")
    for model in (plain, patched):
        model.set_attn_implementation("eager")
    home, before = inspect.getmodule(type(plain)), plain(IDS).logits
    own = getattr(home, name)

    @functools.wraps(own)
    def doubled(*args, **kwargs):
        first, second = own(*args, **kwargs)
        return 2 * first, second

    monkeypatch.setattr(home, name, doubled)
    assert not torch.allclose(plain(IDS).logits, before, atol=1e-2)
    assert_close(patched(IDS).logits, plain(IDS).logits)


def test_a_rotation_that_was_replaced_before_patch_stays_with_a_warning(monkeypatch):
    plain = tiny_model("qwen3")
    monkeypatch.setattr(inspect.getmodule(type(plain)), "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    with pytest.warns(UserWarning, match="other code has replaced .*apply_rotary_pos_emb"):
        patched = patch(copy.deepcopy(plain))
    assert_close(patched(IDS).logits, plain(IDS).logits)


EDITS = {
    "swapped": lambda cos, sin: (sin, cos),
    "new sin": lambda cos, sin: (cos, -sin),
    "in place": lambda cos, sin: (cos, sin.neg_()),
    "one position": lambda cos, sin: (cos[:, 3:4], sin[:, 3:4]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_cos_and_sin_that_a_hook_changes_count(edit, mode):
    models = pair("qwen3")
    for model in models:
        model.model.rotary_emb.register_forward_hook(lambda module, _, output: EDITS[edit](*output))
    with mode():
        assert_close(*(model(IDS).logits for model in models))


@pytest.mark.parametrize("change", [lambda e: e.inv_freq.mul_(2), lambda e: setattr(e, "attention_scaling", 1.3)])
def test_frequencies_and_scale_are_the_models_own_at_each_call(change):
    plain, patched = pair("llama")
    patched(IDS)
    for model in (plain, patched):
        change(model.model.rotary_emb)
    with Ops() as ops:
        assert_close(patched(IDS).logits, plain(IDS).logits)
    assert ops.rotations == 2


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "gemma4_text", "qwen3_5_text"])
def test_the_norms_of_q_and_k_share_the_launch(device, model_type):
    plain, ids, counts = tiny_causal(model_type).to(device), IDS.to(device), []
    patched = patch(copy.deepcopy(plain))
    for model in (plain, patched):
        with Ops() as ops:
            model(ids)
        counts.append(ops.names.count("mean"))
    assert counts[0] - counts[1] == sum(name.endswith(("q_norm", "k_norm")) for name, _ in plain.named_modules())
    assert_close(patched(ids).logits, plain(ids).logits)


USES = {
    "cached": lambda normed: torch.cat([normed, normed], 2),
    "scaled": lambda normed: 2 * normed - normed / 3,
    "sliced": lambda normed: normed.transpose(1, 2)[..., :4],
    "channels first": lambda normed: normed.transpose(1, 3).contiguous(),
}


@pytest.mark.parametrize("use", USES)
def test_a_norm_whose_result_goes_elsewhere_than_to_the_rotation_runs(use):
    results, x = [], torch.randn(1, 7, 4, 32)
    for attention in map(attention_of, pair("qwen3")):
        attention.v_proj.register_forward_hook(lambda *_, a=attention: results.append(USES[use](a.q_norm(x))))
        attention(torch.zeros(1, 7, 64), (torch.ones(1, 7, 32),) * 2, None)
    assert type(results[1]) is torch.Tensor
    assert torch.equal(*results)


def test_a_layer_that_is_told_after_patch_not_to_rotate_still_norms():
    plain = tiny_causal("exaone4", sliding_window=None, layer_types=["full_attention"] * 4)
    patched, before = patch(copy.deepcopy(plain)), plain(IDS).logits
    for model in (plain, patched):
        attention_of(model).sliding_window = 100
    assert not torch.allclose(plain(IDS).logits, before, atol=1e-2)
    assert_close(patched(IDS).logits, plain(IDS).logits)


@torch.enable_grad()
def test_a_backward_hook_on_a_norm_runs():
    seen = []
    for model in pair("qwen3"):
        attention_of(model).k_norm.register_full_backward_hook(lambda module, _, grads: seen.append(grads[0]))
        model(IDS).logits.sum().backward()
    assert_close(*seen)


def test_another_models_rotation_that_is_set_after_patch_runs(monkeypatch):
    plain, patched = pair("llama")
    before, other = plain(IDS).logits, transformers.models.cohere.modeling_cohere.apply_rotary_pos_emb
    monkeypatch.setattr(inspect.getmodule(type(plain)), "apply_rotary_pos_emb", other)
    assert not torch.allclose(plain(IDS).logits, before, atol=1e-2)
    assert_close(patched(IDS).logits, plain(IDS).logits)


def test_positions_that_are_advanced_before_attention_do_not_count():
    models = pair("qwen3")
    for model in models:
        model.model.rotary_emb.register_forward_hook(
            lambda _, args, kwargs, out: (args[1].mul_(3), out)[1], with_kwargs=True
        )
    assert_close(*(model(IDS, position_ids=IDS.clone(), use_cache=True).logits for model in models))


def test_a_language_model_that_peft_wraps_after_patch_gets_its_media():
    plain, patched = pair("qwen3_vl")
    inputs = tiny_prompt(plain, 2, (1, 2, 2), 3)
    patched.model.language_model = peft.get_peft_model(
        patched.get_decoder(), peft.LoraConfig(target_modules=["q_proj"])
    )
    assert_close(patched(**inputs).logits, plain(**inputs).logits)


def test_a_key_that_is_also_the_value_is_not_overwritten():
    plain = tiny_causal("gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=2)
    assert any(layer.self_attn.v_proj is None for layer in plain.model.layers)
    assert_close(patch(copy.deepcopy(plain))(IDS).logits, plain(IDS).logits)


def test_norms_with_different_eps():
    models = pair("qwen3")
    for model in models:
        attention_of(model).k_norm.variance_epsilon = 2.0
    assert_close(*(model(IDS).logits for model in models))


@torch.enable_grad()
def test_training_after_inference_mode_and_under_autocast(device):
    with torch.inference_mode():
        patch(tiny_model("qwen3_vl").to(device))
    plain, patched = pair("qwen3_vl", device)
    inputs = tiny_prompt(plain, 2, (1, 2, 2), 3)
    exact = gradients(copy.deepcopy(plain), inputs)
    with torch.autocast(device.type, torch.bfloat16):
        theirs, ours = (gradients(model, inputs) for model in (plain, patched))
    errors = [sum((grads[name] - exact[name]).square().sum() for name in exact).sqrt() for grads in (theirs, ours)]
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.compiles
def test_layers_compile_alone_and_across_a_graph_break():
    plain, patched = pair("qwen3")
    attention_of(patched).q_proj.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    for layer in patched.model.layers:
        layer.compile(backend="eager")
    assert_close(patched(IDS).logits, plain(IDS).logits)


def test_a_forward_on_the_instance_is_refused():
    model = tiny_model("llama")
    attention_of(model).forward = print
    with pytest.raises(ValueError, match=r"LlamaAttention whose forward.*print"):
        patch(model)
    assert not is_patched(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_torchs_default_dtype_does_not_matter(dtype):
    plain = tiny_model("qwen3_vl")
    torch.set_default_dtype(dtype)
    try:
        patched = patch(copy.deepcopy(plain))
    finally:
        torch.set_default_dtype(torch.float32)
    with Ops() as ops:
        assert_close(patched(IDS).logits, plain(IDS).logits)
    assert ops.rotations == 2


def test_a_function_that_is_registered_as_sdpa_runs_in_the_tower(monkeypatch):
    plain, patched = pair("qwen2_5_vl")
    functions, inputs = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, tiny_prompt(plain, 2, (1, 3, 2), 1)
    own = functions["sdpa"]
    monkeypatch.setitem(functions, "sdpa", lambda module, q, *args, **kwargs: own(module, 3 * q, *args, **kwargs))
    assert_close(patched(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("helper", ["rotate_half", "_norm"])
def test_a_helper_that_is_replaced_runs(monkeypatch, helper):
    plain = tiny_causal("gemma3_text")
    patched, norm = patch(copy.deepcopy(plain)), type(attention_of(plain).q_norm)
    owner = norm if helper == "_norm" else inspect.getmodule(norm)
    own = getattr(owner, helper)
    monkeypatch.setattr(owner, helper, lambda *args: 0.5 * own(*args))
    assert_close(patched(IDS).logits, plain(IDS).logits)


def test_sections_that_are_edited_count():
    models, positions = pair("qwen2_5_vl"), torch.randint(50, (3, 1, 7))
    for model in models:
        model.get_decoder().rotary_emb.mrope_section[:] = [4, 3, 1]
    assert_close(*(model(IDS, position_ids=positions).logits for model in models))


def test_a_hook_inside_a_projection_keeps_what_it_saw():
    plain, kept = tiny_causal("moshi"), []
    for model in (plain, patch(copy.deepcopy(plain))):
        with attention_of(model).q_proj.linear.register_forward_hook(lambda module, _, output: kept.append(output)):
            model(IDS)
    assert torch.equal(*kept)


def test_cos_and_sin_are_saved_and_differentiated_as_any_tensor(tmp_path):
    tables = []
    for model in pair("llama"):
        torch.save(model.model.rotary_emb(torch.zeros(1), IDS), tmp_path / "tables.pt")
        assert len(torch.load(tmp_path / "tables.pt")) == 2
        model.model.rotary_emb.register_forward_hook(lambda module, _, out: tables.append(out[0].requires_grad_()))
        with torch.enable_grad():
            model(IDS).logits.sum().backward()
    assert_close(tables[1].grad, tables[0].grad)


def test_one_position_for_all_tokens():
    assert_close(*(model(IDS, position_ids=torch.tensor([[3]]), use_cache=True).logits for model in pair("qwen3")))


def test_fixed_frequencies_follow_the_model_to_its_device(device):
    model = patch(tiny_model("llama", rope_type="dynamic", factor=2.0), max_model_len=9000).to(device, torch.bfloat16)
    frequencies = model.model.rotary_emb.prelayer_measured.fixed.inv_freq
    assert (frequencies.device.type, frequencies.dtype) == (device.type, torch.float32)
