"""Eager calls skip the dispatcher, unless something needs to see the op."""

import pytest
import torch
from prelayer import Rotary
from prelayer.ops import backend, direct
from support import served
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def test_plain_calls_never_reach_the_dispatcher(device, monkeypatch):
    if device.type == "cuda" and backend.CHOICE.name == "triton":
        pytest.skip("only the C++ back ends have direct calls")
    op = torch.ops.prelayer.apply_rope_.default
    rope, positions, q = Rotary(8, device=device), torch.arange(3, device=device), torch.randn(3, 2, 8, device=device)
    expected, version = rope(positions, q)[0], q._version
    monkeypatch.setattr(op, "_op", pytest.fail)
    rope.rotate_(positions, q)
    assert torch.equal(q, expected)
    assert q._version > version


def test_a_call_that_leaves_out_arguments_gets_their_defaults(device):
    rope, positions, q = Rotary(8, device=device), torch.arange(3, device=device), torch.randn(3, 2, 8, device=device)
    expected = rope(positions, q)[0]
    direct.fastest("apply_rope_")(positions, q, None, rope.inv_freq, rope.axes, 8)
    assert torch.equal(q, expected)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_op(device, base):
    seen = []

    class Spy(base):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

        __torch_function__ = __torch_dispatch__

    case = served(device)
    with Spy():
        result = case.state.prepare(*case.arguments)
    assert torch.ops.prelayer.prepare_inputs.default in seen
    case.assert_matches(result)


def test_a_subclass_sees_the_op():
    class Refuses(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.prelayer.apply_rope_.default:
                raise NotImplementedError("seen")
            return super().__torch_function__(func, types, args, kwargs)

    with pytest.raises(NotImplementedError, match="seen"):
        Rotary(8).rotate_(torch.arange(3), torch.randn(3, 8).as_subclass(Refuses))


def test_a_trace_does_not_take_kept_views_for_constants():
    case = served("cpu")
    case.state.prepare(*case.arguments)
    graph = make_fx(lambda *arguments: [t.clone() for t in case.state.prepare(*arguments)])(*case.arguments)
    case.state.embeds.zero_()
    assert "prepare_inputs" in graph.code
    case.assert_matches(graph(*case.arguments))


def test_reshaping_a_result_in_place_does_not_change_the_next(device):
    case = served(device)
    for which in (0, 1):
        case.state.prepare(*case.arguments)[which].unsqueeze_(0)
        case.assert_unchanged()
