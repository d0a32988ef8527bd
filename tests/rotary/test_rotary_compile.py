"""The rotary ops under opcheck, torch.compile, torch.export and CUDA graphs."""

import pytest
import torch
from prelayer import Rotary
from torch._inductor.utils import run_and_get_code

pytestmark = pytest.mark.compiles


class Attention(torch.nn.Module):
    """4 heads of q and 2 each of k and v, from one projection."""

    def __init__(self, how, device):
        super().__init__()
        self.how = how
        self.rope = Rotary(16, sections=[2, 3, 3], device=device)
        self.weight = torch.nn.Parameter(torch.randn(24, 8 * 16, device=device))
        self.norm = torch.nn.Parameter(torch.rand(16, device=device))

    def forward(self, positions, x):
        qkv = x @ self.weight
        q, k, v = qkv.split([64, 32, 32], dim=-1)
        if self.how == "new":
            return *self.rope(positions, q, k), v
        if self.how == "views":
            self.rope.rotate_(positions, q, k, self.norm, self.norm)
        else:
            self.rope.rotate_qkv_(positions, qkv, 4, 2, self.norm, self.norm)
        return (qkv,)


def inputs(n, device):
    return torch.randint(5000, (3, n), device=device), torch.randn(n, 24, device=device)


@pytest.mark.parametrize("name", ["apply_rope", "apply_rope without k", "apply_rope_", "apply_rope_qkv_"])
def test_opcheck(device, name):
    rope, positions = Rotary(16, sections=[2, 3, 3], device=device), torch.randint(99, (3, 2, 5), device=device)
    q, k = (torch.randn(2, 5, heads, 16, device=device).transpose(1, 2) for heads in (6, 2))
    layout, norm = (rope.inv_freq, rope.axes, 16, True, False, 0, 1.5, True), torch.rand(16, device=device)
    arguments = {
        "apply_rope": lambda: (q.requires_grad_(), k.requires_grad_(), *layout),
        "apply_rope without k": lambda: (q.requires_grad_(), None, *layout),
        "apply_rope_": lambda: (q, k, *layout, norm, None),
        "apply_rope_qkv_": lambda: (q, 4, 1, *layout, norm, norm),
    }[name]()
    results = torch.library.opcheck(getattr(torch.ops.prelayer, name.split()[0]).default, (positions, *arguments))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("how", ["new", "views", "qkv"])
@torch.no_grad()
def test_one_graph_serves_every_length_and_exports(device, how):
    model = Attention(how, device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    compiled(*inputs(9, device))
    n = torch.export.Dim("n")
    exported = torch.export.export(model, inputs(9, device), dynamic_shapes=({1: n}, {0: n})).module()
    for count in (9, 3, 64):
        arguments = inputs(count, device)
        for traced in (compiled, exported):
            with torch.compiler.set_stance("fail_on_recompile"):
                torch.testing.assert_close(traced(*arguments), model(*arguments), rtol=0, atol=0)


def test_compiled_gradients(device):
    model, arguments = Attention("new", device), inputs(9, device)
    eager, compiled = (
        torch.autograd.grad(sum(x.sin().sum() for x in forward(*arguments)), model.weight)
        for forward in (model, torch.compile(model, fullgraph=True))
    )
    torch.testing.assert_close(compiled, eager)


@pytest.mark.parametrize("how, newer", [("views", True), ("qkv", True), ("qkv", False)])
@torch.no_grad()
def test_views_of_qkv_are_rotated_where_they_lie(device, how, newer):
    model, arguments = Attention(how, device), inputs(9, device)
    with torch._inductor.config.patch(enable_auto_functionalized_v2=newer):
        (qkv,), (code,) = run_and_get_code(torch.compile(model, fullgraph=True), *arguments)
    assert torch.equal(qkv, model(*arguments)[0])
    assert torch.equal(qkv[:, 96:], (arguments[1] @ model.weight)[:, 96:])
    call = code.partition("def call(")[2].partition("return ")[0]
    assert call.count("empty_strided_") == 1  # the projection's output
    assert "_fused" not in call


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["new", "views", "qkv"])
@torch.no_grad()
def test_graph_replay_reads_new_positions(how):
    model, static = Attention(how, "cuda"), inputs(9, "cuda")
    model(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(*static)
    for tensor, new in zip(static, inputs(9, "cuda"), strict=True):
        tensor.copy_(new)
    graph.replay()
    torch.testing.assert_close(outputs, model(*static), rtol=0, atol=0)


@pytest.mark.gpu
def test_overlapped_launches_see_what_the_kernel_before_wrote():
    """Each launch starts before the last has ended, and depends on all that it wrote."""
    rope, positions = Rotary(128, device="cuda"), torch.arange(300, device="cuda")
    start = torch.randn(300, 32, 128, device="cuda")
    queued, stepwise = start.clone(), start.clone()
    for _ in range(200):
        rope.rotate_(positions, stepwise)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(200):
            rope.rotate_(positions, queued)
    graph.replay()
    assert torch.equal(queued, stepwise)
