"""Norm and rotation with gradients, against autograd through the float64 definition."""

import pytest
import torch
from prelayer import Rotary
from rotary.test_rotary import HEAD_COUNTS, LAYOUTS, assert_rounded, inputs, reference
from support import DTYPES, assert_same_bits
from support.strategies import arranged

EPS = 0.01


def gradients(rotate, tensors, cotangents):
    """The results, then the gradient of each tensor that is not None."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in tensors]
    results = rotate(*leaves)
    cotangents = [cotangent.to(result.dtype) for cotangent, result in zip(cotangents, results, strict=True)]
    return *results, *torch.autograd.grad(results, [x for x in leaves if x is not None], cotangents)


def check(rope, positions, q, k, norms, offset=0.0, view=lambda x: x, given=None, style="plain"):
    """`view` makes the shape in which q and k are passed, beside the positions `given`."""
    cotangents = [torch.randn_like(x) for x in (q, k)]

    def ours(q, k, q_norm, k_norm):
        at = positions if given is None else given
        return rope(at, view(q), view(k), q_norm=q_norm, k_norm=k_norm, eps=EPS, norm_offset=offset)

    def exact(q, k, *norms):
        norms = [None if norm is None else offset + norm for norm in norms]
        return [view(reference(rope, positions, x, norm, EPS)) for x, norm in zip((q, k), norms, strict=True)]

    cotangents = [view(arranged(x, style)) for x in cotangents]
    got = gradients(ours, (q, k, *norms), cotangents)
    expected = gradients(exact, [None if x is None else x.double() for x in (q, k, *norms)], cotangents)
    for mine, wanted in zip(got[:4], expected[:4], strict=True):
        assert_rounded(mine.detach(), wanted.detach())
    for mine, wanted, norm in zip(got[4:], expected[4:], [x for x in norms if x is not None], strict=True):
        terms = max(q.size(0) * q.size(1), 1)  # each is off by float32's rounding, at random
        assert mine.dtype == norm.dtype
        torch.testing.assert_close(mine.double(), wanted, rtol=torch.finfo(norm.dtype).eps / 2, atol=5e-6 * terms**0.5)
    return got


def weights(rope, device, *dtypes):
    return [dtype and torch.rand(rope.head_size).to(device, dtype) + 0.5 for dtype in dtypes]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout(device, name, dtype):
    rope = Rotary(**LAYOUTS[name], device=device)
    for n, heads, kinds in [
        (7, (7, 2), (dtype, dtype)),
        (1, (1, 1), (torch.float32, None)),
        (3, (64, 9), (None, dtype)),
        (0, (3, 2), (dtype, dtype)),
        (2, (3, 0), (torch.float16, torch.bfloat16)),
    ]:
        check(rope, *inputs(rope, device, dtype, n, heads), weights(rope, device, *kinds))


@pytest.mark.one_way
@pytest.mark.parametrize("name", ["chunked", "adjacent partial", "tail", "tower"])
@pytest.mark.parametrize("heads", [(1, 1), (29, 4)])
def test_many_tokens_give_the_same_bits_each_time_and_those_of_inference(device, name, heads):
    rope = Rotary(**LAYOUTS[name], device=device)
    n = max(HEAD_COUNTS[device.type][0] * 10 // sum(heads) // 3, 3)
    (positions, q, k), norms = inputs(rope, device, torch.bfloat16, n, heads), weights(rope, device, *DTYPES[::2])
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(check(rope, positions, q, k, norms))
    rope.rotate_(positions, q, k, *norms, EPS)
    for got, wanted in zip([*runs[0], q, k], [*runs[1], *runs[1][:2]], strict=True):
        assert_same_bits(got.detach(), wanted.detach())


@pytest.mark.parametrize("name", ["chunked", "odd"])
@pytest.mark.parametrize("form", ["tokens first", "heads first", "flat"])
def test_batches_and_an_offset(device, name, form):
    rope = Rotary(**LAYOUTS[name], device=device)
    positions, q, k = inputs(rope, device, torch.bfloat16, n=15)
    arrange = {"tokens first": lambda x: x, "heads first": lambda x: x.transpose(1, 2), "flat": lambda x: x.flatten(2)}
    norms = [x - 1 for x in weights(rope, device, q.dtype, q.dtype)]
    check(rope, positions, q, k, norms, 1.0, lambda x: arrange[form](x.unflatten(0, (3, 5))), positions.view(-1, 3, 5))


@pytest.mark.parametrize("of_inputs, of_gradients", [("transposed", "plain"), ("plain", "transposed")])
def test_any_strides(device, of_inputs, of_gradients):
    rope = Rotary(**LAYOUTS["chunked"], device=device)
    positions, q, k = (arranged(x, of_inputs) for x in inputs(rope, device))
    check(rope, positions, q, k, weights(rope, device, q.dtype, q.dtype), style=of_gradients)


def test_a_sum_sends_back_an_expanded_gradient_to_the_weight_alone(device):
    rope = Rotary(16, device=device)
    positions, q, _ = inputs(rope, device)
    norm = torch.rand(16, device=device, requires_grad=True)
    results = rope(positions, q, q_norm=norm)[0], reference(rope, positions, q, norm)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), norm) for result in results))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("normed", [(), (0,), (1,), (0, 1)])
def test_a_result_that_is_not_used_gives_no_gradient(device, used, normed):
    rope = Rotary(16, device=device)
    positions, *heads = inputs(rope, device)
    norms = [torch.rand(16, device=device, requires_grad=True) if i in normed else None for i in (0, 1)]
    leaves = [x.requires_grad_() for x in (*heads, *norms) if x is not None]
    ours = rope(positions, *heads, q_norm=norms[0], k_norm=norms[1])[used]
    results = ours, reference(rope, positions, heads[used], norms[used]).float()
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), leaves, allow_unused=True) for x in results))
    assert [x.requires_grad for x in rope(positions, heads[0].detach(), heads[1])] == [False, True]


def test_latent_attention_norms_heads_of_two_widths(device):
    rope = Rotary(**LAYOUTS["tail"], device=device)
    positions, q, k = inputs(rope, device)
    check(rope, positions, q, k[..., :64], [torch.rand(width, device=device) + 0.5 for width in (256, 64)])


def test_second_gradients(device):
    rope = Rotary(**LAYOUTS["odd"], device=device)
    positions, q, _ = inputs(rope, device)
    norm = torch.rand(23, device=device) + 0.5

    def second(rotate):
        leaves = [x.clone().requires_grad_() for x in (q, norm)]
        first = torch.autograd.grad(rotate(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    expected = second(lambda q, norm: reference(rope, positions, q, norm))
    torch.testing.assert_close(
        second(lambda q, norm: rope(positions, q, q_norm=norm)[0]), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.gpu
@pytest.mark.one_way
def test_the_forward_pass_is_one_launch():
    rope = Rotary(128, device="cuda")
    positions, q, k = inputs(rope, "cuda", torch.bfloat16)
    norms = [x.requires_grad_() for x in weights(rope, "cuda", q.dtype, q.dtype)]
    with torch.profiler.profile() as profile:
        rope(positions, q, k, q_norm=norms[0], k_norm=norms[1])
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 1


@pytest.mark.parametrize(
    "options, words",
    [
        (lambda w: {"q_norm": w[:8]}, r"q_norm must have shape \[16\], got \[8\]"),
        (lambda w: {"k_norm": w}, "k_norm is given, but k is None"),
        (lambda w: {"q_norm": torch.nn.RMSNorm(16)}, "q_norm must be a tensor, got RMSNorm"),
        (lambda w: {"q_norm": w, "eps": None}, "eps must be a number, got None"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_arguments(device, options, words, dtype):
    rope = Rotary(16, device=device)
    with pytest.raises((TypeError, ValueError), match=words):
        rope(*inputs(rope, device, dtype)[:2], **options(torch.ones(16, device=device)))


@pytest.mark.compiles
def test_opcheck_and_one_compiled_graph_for_every_length(device):
    rope = Rotary(16, sections=[2, 3, 3], device=device)
    positions, q, k = inputs(rope, device)
    norms, convention = (
        weights(rope, device, q.dtype, q.dtype),
        (rope.inv_freq, rope.axes, 16, True, False, 0, 1.5, False),
    )
    leaves = [x.clone().requires_grad_() for x in (q, k, *norms)]
    torch.library.opcheck(
        torch.ops.prelayer.apply_rope.default, (positions, *leaves[:2], *convention, False, *leaves[2:])
    )
    torch.library.opcheck(
        torch.ops.prelayer.apply_rope_backward.default, (positions, q, k, q + 1, k + 1, *convention, norms[0])
    )

    class Compiled:
        __call__ = staticmethod(torch.compile(rope, fullgraph=True, dynamic=True))

        def __getattr__(self, name):
            return getattr(rope, name)

    torch._dynamo.utils.counters.clear()
    for n in (5, 9):
        check(Compiled(), *inputs(rope, device, n=n, heads=(4, 2)), norms)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
