"""A model whose modules, hooks or classes change after `patch` does what its unpatched copy does."""

import abc
import contextlib
import copy
import pickle

import peft
import prelayer
import pytest
import torch
from prelayer.integrations.transformers import is_patched, patch, unpatch
from support.patching import Ops, assert_close, gradients, pair
from tiny_models import tiny_prompt
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

IDS = torch.arange(1, 8)[None]


def attention_of(model):
    return model.get_decoder().layers[0].self_attn


def grads(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def loss(model):
    return model.train()(IDS, labels=IDS, use_cache=False).loss


class _HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class _Around(nn.Module):
    def __init__(self, norm, run):
        super().__init__()
        self.norm, self.run = norm, run

    def forward(self, x):
        return self.run(self.norm, x)


USES = {
    "function": lambda norm, x: _HalfGradient.apply(norm(x)),
    "no_grad": torch.no_grad()(lambda norm, x: norm(x)),
    "comparison": lambda norm, x: x * (norm(x) > 0),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("caller", ["wrapper", "wrapper of the other norm", "hook"])
def test_other_code_that_calls_a_norm_gets_a_tensor(caller, use):
    models = pair("qwen3")
    for model in models:
        attention = attention_of(model)
        if caller == "hook":
            attention.v_proj.register_forward_hook(
                lambda _, __, v, a=attention: USES[use](a.q_norm, v.unflatten(-1, (-1, a.head_dim))).flatten(-2)
            )
        else:
            attention.k_norm = _Around(attention.k_norm if caller == "wrapper" else attention.q_norm, USES[use])
        loss(model).backward()
    assert_close(grads(models[1]), grads(models[0]))


def test_hooks_on_a_norm_that_peft_saves():
    results = []
    for model in pair("qwen3"):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["k_proj"], modules_to_save=["k_norm"], init_lora_weights=False)
        wrapped, seen = peft.get_peft_model(model, config), []
        norm = attention_of(model).k_norm
        norm.register_forward_hook(lambda _, __, k: _HalfGradient.apply(k))
        norm.register_full_backward_hook(lambda _, __, grad, seen=seen: seen.append(grad[0]))
        loss(wrapped).backward()
        results.append(grads(wrapped) | {"seen": torch.stack(seen)})
    assert_close(results[1], results[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("watched_pass", [0, 1])
@pytest.mark.parametrize("watcher", ["hook", "flops", "hook, with edited tables"])
def test_checkpointing_with_a_hook_in_one_pass(watcher, watched_pass, use_reentrant):
    def watching(model, number):
        if number != watched_pass:
            return contextlib.nullcontext()
        if watcher == "flops":
            return FlopCounterMode(display=False)
        return attention_of(model).q_norm.register_forward_hook(lambda *_: None)

    models = pair("qwen3")
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        if "edited" in watcher:
            model.model.rotary_emb.register_forward_hook(lambda _, __, tables: (tables[0] * 2, tables[1]))
        with watching(model, 0):
            first = loss(model)
        second = loss(model)
        with watching(model, 1):
            (first + second).backward()
    assert_close(grads(models[1]), grads(models[0]))


def test_a_hook_counts_in_a_later_pass_over_the_same_tables():
    results = []
    for model in pair("qwen3"):
        layer, hidden = model.model.layers[0], model.model.embed_tokens(IDS)
        tables = model.model.rotary_emb(hidden, IDS)
        layer(hidden, position_embeddings=tables)
        layer.self_attn.q_norm.register_forward_hook(lambda _, __, q: -3 * q)
        results.append(layer(hidden, position_embeddings=tables))
    assert_close(results[1], results[0])


def test_per_sample_gradients_of_images_without_positions():
    plain, patched = pair("qwen3_vl")
    inputs = tiny_prompt(plain, 3, (1, 2, 2), 3) | {"use_cache": False}
    images, results = torch.randn(2, *inputs.pop("pixel_values").shape), []
    for model in (plain, patched):

        def of_image(parameters, image, model=model):
            return torch.func.functional_call(model, parameters, (), inputs | {"pixel_values": image}).logits.mean()

        results.append(torch.func.vmap(torch.func.grad(of_image), (None, 0))(dict(model.named_parameters()), images))
    assert_close(results[1], results[0])


def test_position_ids_under_a_transform_is_right_or_says_why_not():
    plain, _ = pair("qwen3_vl")
    inputs = tiny_prompt(plain, 3, (1, 2, 2), 3)
    expected, ids = plain.model.get_rope_index(**inputs)[0], inputs.pop("input_ids")

    def scaled(x, ids=ids):
        return x * prelayer.position_ids(plain.config, ids, **inputs)[0]

    assert torch.equal(torch.func.vmap(scaled)(torch.ones(2))[1], expected)
    for transformed in (
        torch.func.grad(lambda x: scaled(x).sum()),
        torch.func.functionalize(scaled),
        lambda x: torch.func.vmap(scaled, (None, 0))(x, ids[None]),
    ):
        with pytest.raises(RuntimeError, match="position_ids cannot run inside this torch.func transform"):
            transformed(torch.ones(()))


@torch.no_grad()
def test_a_new_embedding_of_the_patched_class():
    models = pair("qwen3")
    for model in models:
        model.config.rope_parameters["rope_theta"] = 50.0
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).float()
    assert_close(models[1](IDS).logits, models[0](IDS).logits)


@pytest.mark.parametrize("part", ["attention", "norm", "model"])
@torch.no_grad()
def test_a_method_that_is_set_on_our_subclass_is_neither_lost_nor_passed_on(part):
    plain, patched = pair("qwen3")
    attention, calls = attention_of(patched), []
    cls = type({"attention": attention, "norm": attention.q_norm, "model": patched}[part])
    own = cls.forward
    cls.forward = lambda *args, **kwargs: calls.append(1) or own(*args, **kwargs)
    try:
        later = patch(copy.deepcopy(plain))
        assert_close(later(IDS).logits, plain(IDS).logits)
        assert not calls
        with pytest.raises(ValueError, match=f"{cls.__name__}.forward was set on the subclass"):
            unpatch(patched)
        assert_close(patched(IDS).logits, plain(IDS).logits)
        assert calls
    finally:
        cls.forward = own
    assert torch.equal(unpatch(patched)(IDS).logits, plain(IDS).logits)


def test_classes_are_pickled_plain_and_mix_with_abstract_ones():
    plain, patched = pair("qwen3_vl")
    data = pickle.dumps([type(module) for module in patched.modules()])
    assert pickle.loads(data) == [type(module) for module in plain.modules()]
    assert b"prelayer" not in data
    assert issubclass(type("Mixed", (type(patched), abc.ABC), {}), type(plain))


@pytest.mark.parametrize("part", ["norm", "convolution"])
def test_a_parametrized_model_is_copied_unpatched_and_patched_again(part):
    def part_of(model):
        return attention_of(model).q_norm if part == "norm" else model.model.visual.patch_embed.proj

    plain, patched = pair("qwen3_vl")
    inputs = tiny_prompt(plain, 3, (1, 2, 2), 3)
    for model in (plain, patched):
        parametrize.register_parametrization(part_of(model), "weight", nn.Tanh())
    twin, restored = copy.deepcopy(patched), unpatch(copy.deepcopy(patched))
    assert not is_patched(restored)
    expected = gradients(copy.deepcopy(plain), inputs)
    for model in (twin, copy.deepcopy(restored), patch(patched)):
        with Ops() as ops:
            assert_close(gradients(model, inputs), expected)
        assert bool(ops.rotations) == is_patched(model)
    parametrize.remove_parametrizations(part_of(restored), "weight")
    assert type(part_of(restored)) is type(part_of(plain)).__base__
