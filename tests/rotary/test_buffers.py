"""A Rotary's frequencies through assignments and moves, on the meta device and under FakeTensorMode."""

import copy

import pytest
import torch
from prelayer import InputState, PromptEmbedsState, RopeState, Rotary
from rotary.test_rotary import inputs
from torch import nn
from torch._subclasses import FakeTensorMode

pytestmark = pytest.mark.one_way
LINEAR = {"rope_type": "linear", "factor": 4}


def assert_acts_as(rope, expected, device):
    arguments = inputs(expected, device)
    torch.testing.assert_close(rope(*arguments), expected.to(device)(*arguments), rtol=0, atol=0)


def model(**options):
    return nn.Sequential(nn.Linear(2, 2), Rotary(16, **options))


@pytest.mark.parametrize(
    "change",
    [
        lambda rope: setattr(rope, "inv_freq", rope.inv_freq / 4),
        lambda rope: setattr(rope, "inv_freq", rope.inv_freq.double() / 4),
        lambda rope: rope.inv_freq.div_(4),
    ],
)
def test_changed_frequencies_last(device, change):
    rope = Rotary(16)
    change(rope)
    for move in (
        lambda: rope.to(device, torch.bfloat16),
        lambda: rope.type(torch.half).to(device),
        lambda: copy.deepcopy(rope).cpu().to(device),
        lambda: rope.to("meta").to_empty(device=device),
    ):
        assert_acts_as(move(), Rotary(16, rope_scaling=LINEAR), device)


def test_frequencies_assigned_on_the_meta_device_last(device):
    rope = Rotary(16, device="meta")
    with pytest.raises(ValueError, match="inv_freq cannot be set to a meta tensor"):
        rope.inv_freq /= 4
    with pytest.raises(ValueError, match="inv_freq was written on the meta device"):
        rope.to_empty(device=device)
    rope.inv_freq = Rotary(16).inv_freq / 4
    loaded = copy.deepcopy(rope)
    for name, buffer in list(loaded.named_buffers()):  # as transformers' from_pretrained does
        setattr(loaded, name, torch.zeros_like(buffer, device=device))
    for each in (loaded, rope.to_empty(device=device)):
        assert_acts_as(each, Rotary(16, rope_scaling=LINEAR), device)


def test_a_traced_first_call_leaves_nothing_behind():
    rope = Rotary(16, device="meta")
    with FakeTensorMode():
        rope(torch.arange(3), torch.empty(3, 16))
    torch.func.grad(lambda q: rope(torch.arange(3), q)[0].sum())(torch.ones(3, 16))
    assert_acts_as(copy.deepcopy(rope), Rotary(16), torch.device("cpu"))


@pytest.mark.parametrize(
    "value, words",
    [(torch.ones(7), r"shape \[8\], got \[7\]"), (nn.Parameter(torch.ones(8)), "no Parameter"), ([1.0] * 8, "tensor")],
)
def test_bad_frequencies(value, words):
    with pytest.raises((TypeError, ValueError), match=f"inv_freq.*{words}"):
        Rotary(16).inv_freq = value


@pytest.mark.parametrize("then", ["call", "move", pytest.param("compile", marks=pytest.mark.compiles)])
def test_a_meta_model_that_is_assigned_its_weights(device, then):
    with torch.device("meta"):
        empty = model(sections=[2, 3, 3]).bfloat16()
        assert empty[1](torch.arange(3), torch.empty(3, 2, 16))[0].is_meta
    real = model(sections=[2, 3, 3]).to(device)
    empty.load_state_dict(real.state_dict(), assign=True)
    rope = empty.to(device)[1] if then == "move" else empty[1]
    assert_acts_as(torch.compile(rope, fullgraph=True) if then == "compile" else rope, real[1], device)


def test_a_module_is_built_and_called_under_fake_tensor_mode():
    config = {"model_type": "qwen3_vl"}
    with FakeTensorMode():
        for rope in (
            Rotary.from_config(config),
            Rotary(128, max_position=64, rope_scaling={"type": "yarn", "factor": 4}),
        ):
            q = torch.empty(3, 2, 128, requires_grad=True)
            new, _ = rope.bfloat16()(torch.arange(3), q, q_norm=torch.empty(128))
            assert torch.autograd.grad(new.sum(), q)[0].shape == q.shape


def test_a_state_needs_real_memory():
    weight, state = torch.ones(4, 8), InputState(torch.ones(4, 8), 4, 16)
    with FakeTensorMode():
        fake = torch.randn(100, 8)
        for make in (
            lambda: InputState(fake, 4, 16),
            lambda: InputState(weight, 4, 16),
            lambda: RopeState(3, 4, 16, 32, "cpu"),
            lambda: PromptEmbedsState(4, 8, torch.float32, "cpu"),
            lambda: state.add_request(0, rows=[(0, weight)]),
        ):
            with pytest.raises((ValueError, RuntimeError), match="a state holds addresses of real memory"):
                make()
    for tensor in (fake, weight.to("meta")):
        with pytest.raises(ValueError, match=r"embedding_weight is (a fake tensor|on device 'meta')"):
            InputState(tensor, 4, 16)
        with pytest.raises(TypeError, match=r"rows\[0\] must"):
            state.add_request(0, rows=[(0, tensor)])
    with pytest.raises(ValueError, match="device must be a CPU or CUDA device, got 'meta'"):
        RopeState(3, 4, 16, 32, "meta")
    with torch.device("meta"):
        assert InputState(weight, 4, 16).embeds.is_cpu
