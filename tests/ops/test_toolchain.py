"""The ops under torch.func, forward mode, float64, autocast, unbacked sizes, torch.export and the ONNX exporter."""

import functools
import io
from typing import NamedTuple

import pytest
import torch
from prelayer import InputState, Layout, PromptEmbedsState, RopeState, Rotary, merge_embeds
from rotary.test_rotary import LAYOUTS, assert_rounded, inputs, reference
from support import P_DELTA, P, admit, assert_same_bits, batch_of, new_request, served
from torch import func, nn
from torch._dynamo.decorators import mark_unbacked
from torch.autograd import forward_ad

pytestmark = pytest.mark.one_way


def pair(kind, device):
    """Our function, its definition, and the tensors in which both are differentiable."""
    if "merge" in kind:
        ours = torch.ops.prelayer.merge_embeds if "op" in kind else merge_embeds
        index, tensors = torch.tensor([4, 0], device=device), [torch.randn(n, 6, device=device) for n in (5, 2)]
        return lambda *x: ours(*x, index), lambda embeds, rows: embeds.index_copy(0, index, rows), tensors
    rope = Rotary(**LAYOUTS["odd" if "op" in kind else "odd tail"], device=device)
    positions, q, _ = inputs(rope, device)

    def ours(q, norm):
        if "op" in kind:
            return torch.ops.prelayer.apply_rope(positions, q, None, rope.inv_freq, rope.axes, 23, q_norm=norm)[0]
        return rope(positions, q, q_norm=norm)[0]

    return ours, lambda q, norm: reference(rope, positions, q, norm).to(q.dtype), [q, torch.rand(23, device=device)]


def loss(function):
    return lambda *x: function(*x).sin().sum()


def dual(function, *x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(x[0], forward_ad.make_dual(x[1], x[1].cos()))).tangent


def stacked(x):
    return torch.stack([x, x.cos(), x * 2])


TRANSFORMS = {
    "grad": lambda f, *x: func.grad(loss(f), (0, 1))(*x),
    "jvp": lambda f, *x: func.jvp(f, x, tuple(each.cos() for each in x)),
    "forward mode": dual,
    "vmap": lambda f, a, b: func.vmap(f, (1, None))(stacked(a).movedim(0, 1), b),
    "vmap of the second": lambda f, a, b: func.vmap(f, (None, 0))(a, stacked(b)),
    "per-sample gradients": lambda f, a, b: func.vmap(func.grad(loss(f), 1), (0, None))(stacked(a), b),
    "hessian": lambda f, *x: func.hessian(loss(f), 1)(*x),
    "batched backward": lambda f, *x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "backward through vmap": lambda f, a, b: torch.autograd.grad(
        loss(func.vmap(f, (0, None)))(stacked(a), b.requires_grad_()), b
    ),
}
KINDS = ["rotation", "the op apply_rope", "merge_embeds", "the op merge_embeds"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_equal_those_of_the_definition(device, kind, transform):
    ours, definition, tensors = pair(kind, device)
    got, expected = (TRANSFORMS[transform](f, *tensors) for f in (ours, definition))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.compiles
@pytest.mark.parametrize("kind", ["rotation", "merge_embeds"])
def test_compiled_per_sample_gradients(device, kind):
    ours, definition, tensors = pair(kind, device)
    transform = TRANSFORMS["per-sample gradients"]
    got = torch.compile(functools.partial(transform, ours), fullgraph=True, backend="aot_eager")(*tensors)
    torch.testing.assert_close(got, transform(definition, *tensors), rtol=1e-4, atol=1e-4)


def test_vmap_over_positions_indices_and_writes(device):
    rope = Rotary(**LAYOUTS["chunked"], device=device)
    positions, q, k = (torch.stack(each) for each in zip(*(inputs(rope, device) for _ in range(2)), strict=True))
    expected = torch.stack([reference(rope, *each) for each in zip(positions, q, strict=True)])
    qkv = torch.cat([q, k, k], 2)
    assert_rounded(func.vmap(rope)(positions, q, k)[0], expected)
    func.vmap(rope.rotate_, out_dims=None)(positions, q, k.clone())
    func.vmap(rope.rotate_qkv_, out_dims=None)(positions, qkv, num_heads=3, num_kv_heads=2)
    assert_rounded(q, expected)
    assert_rounded(qkv[:, :, :3], expected)
    assert_same_bits(qkv[:, :, 5:], k)

    embeds, rows, index = (
        torch.randn(3, 4, device=device),
        torch.randn(1, 4, device=device),
        torch.tensor([[2], [0]], device=device),
    )
    merged = func.vmap(merge_embeds, (None, None, 0))(embeds, rows, index)
    assert_same_bits(merged, torch.stack([embeds.index_copy(0, each, rows) for each in index]))


@pytest.mark.parametrize("transform", ["jvp", "vmap", "per-sample gradients"])
@pytest.mark.parametrize("bad", [5, -1, 0])
def test_a_bad_index_raises_under_transforms_too(transform, bad):
    with pytest.raises(IndexError, match="index"):
        TRANSFORMS[transform](lambda *x: merge_embeds(*x, torch.tensor([0, bad])), torch.ones(5, 6), torch.ones(2, 6))


@pytest.mark.parametrize("name", LAYOUTS)
def test_float64(device, name):
    rope = Rotary(**LAYOUTS[name], device=device)
    positions, q, k = inputs(rope, device, torch.float64)
    norm = torch.rand(rope.head_size).to(q)
    expected = reference(rope, positions, q, norm), reference(rope, positions, k)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(rope(positions, q, k, q_norm=norm), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", ["rotation", "the op apply_rope", "merge_embeds"])
def test_gradcheck(device, kind):
    ours, _, tensors = pair(kind, device)
    tensors = [x.double().requires_grad_() for x in tensors]
    assert torch.autograd.gradcheck(ours, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
@pytest.mark.parametrize("name", ["q", "q_norm", "embeds", "embedding_weight"])
def test_an_in_place_op_refuses_what_needs_a_derivative(device, name, compiled):
    rope, case = Rotary(8, device=device), served(device)
    state, w = case.state, torch.ones(8, device=device)

    def write(w):
        q, norm, embeds, weight = (
            x * w if each == name else x.clone()
            for each, x in zip(
                ["q", "q_norm", "embeds", "embedding_weight"],
                [state.embeds + 1, w.detach(), state.embeds, state.embedding_weight],
                strict=True,
            )
        )
        torch.ops.prelayer.apply_rope_(
            torch.arange(16, device=device), q, None, rope.inv_freq, rope.axes, 8, q_norm=norm
        )
        torch.ops.prelayer.prepare_inputs(
            embeds, state.positions, state.row_table, state.position_table, weight, *case.arguments
        )
        return q + embeds

    if compiled:
        write = torch.compile(write, backend="aot_eager")
    else:
        with pytest.raises(ValueError, match=f"{name} has a forward-mode tangent"):
            func.jvp(write, (w,), (w,))
        with forward_ad.dual_level(), pytest.raises(ValueError, match="q has a forward-mode tangent"):
            rope.rotate_(torch.arange(1, device=device), forward_ad.make_dual(w[None], w[None] + 1))
    with pytest.raises(Exception, match=f"{name} needs gradients"):
        write(w.clone().requires_grad_())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_autocast_promotes(device, compiled):
    rope = Rotary(8, device=device)
    positions, q, k = inputs(rope, device)
    embeds, rows = torch.randn(4, 8, device=device), torch.randn(2, 8, device=device).bfloat16().requires_grad_()
    index, k = torch.tensor([3, 1], device=device), k.bfloat16()

    def both():
        return merge_embeds(embeds, rows, index), rope(positions, q, k)[1]

    with torch.autocast(device.type, torch.bfloat16):
        merged, new_k = (torch.compile(both, fullgraph=True, backend="aot_eager") if compiled else both)()
    assert_same_bits(merged.detach(), embeds.index_copy(0, index, rows.detach().float()))
    assert_same_bits(torch.autograd.grad(merged.sum(), rows)[0], torch.ones_like(rows))
    assert_same_bits(new_k, rope(positions, k.float())[0])


class InputBatch(NamedTuple):
    num_reqs: int
    idx_mapping: torch.Tensor
    query_start_loc: torch.Tensor


def check_unbacked(step, make):
    """`make(n)` gives (tensor, its axes of unknown size) for each argument. One graph serves even a size of 1."""
    compiled = torch.compile(step, fullgraph=True)
    for n in (5, 1, 4, 2):
        given = make(n)
        eager = [x.clone() for x, _ in given]
        for x, axes in given:
            for axis in axes:
                mark_unbacked(x, axis)
        ours = [x for x, _ in given]
        torch.testing.assert_close([compiled(*ours), ours], [step(*eager), eager], rtol=0, atol=0)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.compiles
@pytest.mark.parametrize("shape, token", [((-1, 4, 16), 0), ((-1, 64), 0), ((2, 4, -1, 16), 2), ((2, -1, 64), 1)])
@torch.no_grad()
def test_unbacked_tokens_in_a_rotation(device, shape, token):
    rope = Rotary(16, sections=[2, 3, 3], device=device)
    options = {"heads_first": True} if len(shape) == 4 else {}  # eager code cannot tell at 4 tokens

    def step(positions, q, k):
        rope.rotate_(positions, k, **options)
        return rope(positions, q, k, heads_first=None if torch.compiler.is_compiling() else options.get("heads_first"))

    def make(n):
        sizes = [n if size < 0 else size for size in shape]
        positions = torch.randint(99, (3, n) if token == 0 else (3, 2, n), device=device)
        return (positions, [positions.dim() - 1]), *((torch.randn(sizes, device=device), [token]) for _ in "qk")

    check_unbacked(step, make)


@pytest.mark.compiles
@torch.no_grad()
def test_unbacked_tokens_and_requests_in_a_step(device):
    state, rope = served(device).state, Rotary(8, sections=[1, 1, 2], device=device)
    ropes, overlay = RopeState(3, 4, 16, 32, device), PromptEmbedsState(4, 8, torch.float32, device)
    admit(ropes, 2, P, P_DELTA), overlay.add_request(2, new_request(0, torch.randn(3, 8)))
    lens = torch.full((4,), 10, device=device)

    def step(ids, slots, starts, computed, cache):
        embeds, positions = state.prepare(ids, slots, starts, computed)
        ropes.prepare_positions(slots, starts, lens, computed)
        merged = merge_embeds(embeds, embeds * 2, ids)
        overlay.apply(InputBatch(slots.size(0), slots, starts), computed, merged)
        rope.rotate_and_cache_(positions, merged, embeds + 1, embeds + 2, *cache, ids)
        return merged, ropes.get_positions(ids.size(0)) + positions

    def make(n):
        slots, starts, computed = batch_of([(2, 1, n), (0, 0, 0)][: 1 + n % 2], device)
        cache = torch.zeros(2, 8, 1, 8, device=device)
        return (torch.arange(n, device=device), [0]), (slots, [0]), (starts, [0]), (computed, []), (cache, [])

    check_unbacked(step, make)


class Step(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.embedding, self.rope = nn.Embedding(20, 8, device=device), Rotary(8, sections=[1, 1, 2], device=device)
        self.state = InputState(self.embedding.weight, 4, 16, num_dims=3)

    def forward(self, *batch):
        embeds, positions = self.state.prepare(*batch)
        return self.rope(positions, embeds)[0], positions + 0


@pytest.mark.compiles
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("then", ["run", "decompose", "compile"])
def test_an_exported_step_follows_its_state(device, strict, then):
    step, example = Step(device), served(device).arguments
    auto = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(step, example, dynamic_shapes=((auto, auto, auto, None),), strict=strict)
    exported = (program.run_decompositions() if then == "decompose" else program).module()
    exported = torch.compile(exported, fullgraph=True) if then == "compile" else exported
    for i, chunks in enumerate([[(2, 0, 10), (0, 4, 3)], [(1, 0, 2), (2, 5, 3), (3, 9, 1)]]):
        step.state.add_request(2, Layout.from_dense(P + i), [(i, torch.randn(7, 8))])
        batch = torch.randint(20, (sum(count for *_, count in chunks),), device=device), *batch_of(chunks, device)
        with torch.no_grad():
            torch.testing.assert_close(exported(*batch), step(*batch), rtol=0, atol=0)


def test_the_older_onnx_exporter_refuses_a_write():
    pytest.importorskip("onnx")
    example = torch.arange(2), torch.ones(2, 128), torch.ones(1, 128), torch.tensor([0])
    with pytest.raises(RuntimeError, match="apply_rope_ works in place, so it cannot be exported to ONNX"):
        torch.onnx.export(Portable("plain", True), example, io.BytesIO(), dynamo=False)


class Portable(nn.Module):
    def __init__(self, name, in_place):
        super().__init__()
        self.rope, self.in_place = Rotary(**LAYOUTS[name]), in_place
        self.norm = nn.Parameter(torch.rand(self.rope.head_size), requires_grad=False)

    def forward(self, positions, embeds, rows, index):
        q = merge_embeds(embeds, rows, index)
        k = q + 1
        if self.in_place:
            self.rope.rotate_(positions, k)
        return *self.rope(positions, q, k, q_norm=self.norm), q


@pytest.mark.compiles
@pytest.mark.parametrize(
    "name, source", [("chunked", "module"), ("odd tail", "module"), ("odd", "program"), ("channels", "tracer")]
)
def test_onnx(name, source):
    runtime = pytest.importorskip("onnxruntime")
    model = Portable(name, source != "tracer").eval()

    def make(n, index):
        embeds, rows = (torch.randn(count, 2 * model.rope.head_size) for count in (n, len(index)))
        return torch.randint(5000, (model.rope.num_dims, n)), embeds, rows, torch.tensor(index)

    example, names = make(5, [3, 0]), ["positions", "embeds", "rows", "index"]
    axes = [{1: torch.export.Dim.DYNAMIC}, *[{0: torch.export.Dim.DYNAMIC}] * 3]
    if source == "tracer":
        torch.onnx.export(model, example, file := io.BytesIO(), dynamo=False, opset_version=18, input_names=names)
        saved, given = file.getvalue(), make(5, [1, 4])
    else:
        given = torch.export.export(model, example, dynamic_shapes=axes) if source == "program" else model
        exported = torch.onnx.export(given, example, dynamic_shapes=axes, verbose=False)
        saved, given = exported.model_proto.SerializeToString(), make(9, [8, 2, 4])
    got = runtime.InferenceSession(saved).run(None, {name: x.numpy() for name, x in zip(names, given, strict=True)})
    torch.testing.assert_close([torch.from_numpy(x) for x in got], list(model(*given)))
