"""The rotary ops against a float64 rotation by the float32 angles."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prelayer import Rotary
from support import DTYPES, assert_same_bits
from support.strategies import arranged, styles

LAYOUTS = {
    "plain": {"head_size": 128},
    "chunked": {"head_size": 128, "base": 1e6, "sections": [16, 24, 24]},
    "interleaved partial": {
        "head_size": 256,
        "rotary_dim": 64,
        "sections": [11, 11, 10],
        "section_layout": "interleaved",
    },
    "adjacent partial": {"head_size": 96, "rotary_dim": 32, "pairing": "adjacent", "sections": [2] * 8},
    "alternating": {"head_size": 64, "pairing": "adjacent", "sections": [11, 11, 10], "section_layout": "alternating"},
    "channels": {"head_size": 128, "sections": [16] * 4, "section_layout": "channels"},
    "tail": {"head_size": 256, "rotary_dim": 64, "pairing": "adjacent_to_halves", "rotates_tail": True},
    "scaled": {"head_size": 80, "max_position": 64, "rope_scaling": {"type": "yarn", "factor": 4}},
    "odd": {"head_size": 23, "rotary_dim": 10, "sections": [1, 4], "section_layout": "channels"},
    "odd tail": {"head_size": 23, "rotary_dim": 10, "pairing": "adjacent_to_halves", "rotates_tail": True},
    "wide": {"head_size": 1024},
    "tower": {"head_size": 72, "sections": [18, 18], "section_layout": "axial"},
}
# Heads in all, for each of the CUDA kernels. The CPU has one.
HEAD_COUNTS = {"cpu": (200, 70), "cuda": (20_000, 3000, 70)}


def reference(rope, positions, x, norm=None, eps=1e-6):
    """positions [dims, n] and x [n, heads, head_dim], in float64."""
    x, pairs = x.double(), rope.rotary_dim // 2
    if norm is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * norm.double()
    angles = (positions.float()[rope.axes.long()] * rope.inv_freq[:, None]).double().mT[:, :, None]
    start = x.size(-1) - 2 * pairs if rope.rotates_tail else 0
    turning = x[..., start : start + 2 * pairs]
    a, b = turning.chunk(2, -1) if rope.pairing == "halves" else (turning[..., ::2], turning[..., 1::2])
    members = a * angles[0].cos() - b * angles[0].sin(), b * angles[-1].cos() + a * angles[-1].sin()
    turned = torch.stack(members, -1 if rope.pairing == "adjacent" else -2).flatten(-2) * rope.scale
    return torch.cat([x[..., :start], turned, x[..., start + 2 * pairs :]], -1)


def assert_rounded(got, exact):
    """No further off than rounding once, and float32 arithmetic before it."""
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=5e-6)


def inputs(rope, device, dtype=torch.float32, n=5, heads=(3, 2)):
    positions = torch.randint(10**6, (rope.num_dims, n), device=device)
    return positions, *(torch.randn(n, count, rope.head_size).to(device, dtype) for count in heads)


@pytest.mark.parametrize("name", LAYOUTS)
@given(dtype=st.sampled_from(DTYPES), n=st.sampled_from([0, 1, 6, 70]), data=st.data())
@settings(max_examples=25)
def test_every_layout_in_any_memory(device, name, dtype, n, data):
    rope = Rotary(**LAYOUTS[name], device=device)
    heads = data.draw(st.sampled_from([(1, 1), (7, 2), (28, 4), (64, 9), (2, 0)]))
    positions, q, k = inputs(rope, device, dtype, n, heads)
    positions = data.draw(st.sampled_from([positions, positions.int() - 500, positions / 7]))
    positions, q, k = (arranged(t, data.draw(styles)) for t in (positions, q, k))
    for got, x in zip(rope(positions, q, k), (q, k), strict=True):
        assert_rounded(got, reference(rope, positions, x))

    norm_dtypes = st.sampled_from([None, dtype, dtype, torch.float32])
    norms = [(kind := data.draw(norm_dtypes)) and torch.rand(rope.head_size).to(device, kind) + 0.5 for _ in "qk"]
    expected = [reference(rope, positions, x, norm, 0.01) for x, norm in zip((q, k), norms, strict=True)]
    qkv = torch.cat([q, k, k], dim=1)
    v = k.clone()
    rope.rotate_(positions, q, k, *norms, eps=0.01)
    rope.rotate_qkv_(positions, qkv.flatten(1), *heads, *norms, eps=0.01)
    assert_rounded(q, expected[0])
    assert_rounded(k, expected[1])
    assert_rounded(qkv[:, : sum(heads)], torch.cat(expected, dim=1))
    assert_same_bits(qkv[:, sum(heads) :], v)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("heads", [(1, 1), (29, 4)])
def test_a_token_gets_the_same_bits_however_a_gpu_shares_out_the_work(device, name, heads):
    rope = Rotary(**LAYOUTS[name], device=device)
    weights = [torch.rand(rope.head_size).to(device, torch.bfloat16) + 0.5 for _ in "qk"]
    sizes = [count // sum(heads) for count in HEAD_COUNTS[device.type]]
    for norms in (weights, [None, None]):
        positions, *sources = inputs(rope, device, torch.bfloat16, sizes[0], heads)
        results = [[x[:n].clone() for x in sources] for n in sizes]
        for q, k in results:
            rope.rotate_(positions[:, : len(q)], q, k, *norms, eps=0.01)
        for x, norm, (whole, *parts) in zip(sources, norms, zip(*results, strict=True), strict=True):
            assert_rounded(whole[-99:], reference(rope, positions[:, -99:], x[-99:], norm, 0.01))
            for part in parts:
                assert_same_bits(part, whole[: len(part)])


@pytest.mark.one_way
@pytest.mark.parametrize("pairing", ["halves", "adjacent", "adjacent_to_halves"])
@pytest.mark.parametrize("head_size, rotary_dim, tail", [(72, 72, False), (80, 40, False), (88, 24, True)])
def test_heads_that_fill_only_half_vectors(device, pairing, head_size, rotary_dim, tail):
    rope = Rotary(head_size, rotary_dim, pairing=pairing, rotates_tail=tail, device=device)
    for dtype in DTYPES[1:]:
        positions, *sources = inputs(rope, device, dtype, n=37, heads=(13, 5))
        for norm in (None, torch.rand(head_size).to(device, dtype) + 0.5):
            turned = [x.clone() for x in sources]
            rope.rotate_(positions, *turned, norm, norm)
            for got, x in zip(turned, sources, strict=True):
                assert_rounded(got, reference(rope, positions, x, norm))
        for got, x in zip(rope(positions, *sources), sources, strict=True):
            assert_rounded(got, reference(rope, positions, x))


@pytest.mark.parametrize("name", ["plain", "interleaved partial", "odd"])
def test_the_offset_of_a_norm_is_added_in_float32(device, name):
    """1 + weight would be just 1 in bfloat16."""
    rope = Rotary(**LAYOUTS[name], device=device)
    positions, q, k = inputs(rope, device, torch.bfloat16)
    weight = (torch.rand(rope.head_size) / 300).to(q)
    expected = torch.cat([reference(rope, positions, q, 1 + weight.double()), reference(rope, positions, k)], dim=1)
    qkv = torch.cat([q, k, k], dim=1)
    rope.rotate_(positions, q, k, weight, norm_offset=1.0)
    rope.rotate_qkv_(positions, qkv, 3, 2, weight, norm_offset=1)
    assert_rounded(torch.cat([q, k], dim=1), expected)
    assert_rounded(qkv[:, :5], expected)
    with pytest.raises(ValueError, match="norm_offset must be finite, got nan"):
        rope.rotate_(positions, q, k, weight, norm_offset=math.nan)
    with pytest.raises(TypeError, match="norm_offset must be a number, got '1'"):
        rope.rotate_(positions, q, k, weight, norm_offset="1")


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("form", ["[dims, batch, n]", "[dims, 1, n]", "[batch, n]", "[1, n]", "[n]"])
def test_batches_in_either_order(device, batch, form):
    rope = Rotary(**LAYOUTS["chunked"], device=device)
    positions, q, k = inputs(rope, device, n=batch * 5)
    full = positions.view(3, batch, 5)
    given = {"[dims, batch, n]": full, "[dims, 1, n]": full[:, :1], "[batch, n]": full[0], "[1, n]": full[0, :1]}
    given = given.get(form, full[0, 0])
    expected = [reference(rope, given.expand(3, batch, 5).flatten(1), x).unflatten(0, (batch, 5)) for x in (q, k)]
    for view in (lambda x: x, lambda x: x.transpose(1, 2), lambda x: x.flatten(2)):
        views = [view(x.clone().unflatten(0, (batch, 5))) for x in (q, k)]
        outputs = rope(given, *views)
        rope.rotate_(given, *views)
        for out, x, exact in zip(outputs, views, expected, strict=True):
            assert_rounded(out, view(exact))
            assert torch.equal(out, x)


def test_as_many_heads_as_tokens_is_never_guessed(device):
    rope = Rotary(8, device=device)
    positions, q, _ = inputs(rope, device, n=3)
    with pytest.raises(ValueError, match="heads_first"):
        rope(positions, q[None])
    assert_rounded(rope(positions, q[None], heads_first=False)[0][0], reference(rope, positions, q))
    assert_rounded(
        rope(positions, q.transpose(0, 1)[None], heads_first=True)[0][0].transpose(0, 1), reference(rope, positions, q)
    )


@pytest.mark.parametrize("head_size", [72, 80])
def test_a_tower_rotates_views_of_its_qkv(device, head_size):
    rope = Rotary(head_size, sections=[head_size // 4] * 2, section_layout="axial", device=device)
    n = HEAD_COUNTS[device.type][0] // 32
    positions, qkv = (
        torch.randint(64, (n, 2), device=device).T,
        torch.randn(n, 3, 16, head_size, device=device).bfloat16(),
    )
    leaf, gradient = qkv.clone().requires_grad_(), torch.randn_like(qkv[:, 0])
    new_q, new_k = rope(positions, *leaf.unbind(1)[:2])
    assert_rounded(new_k, reference(rope, positions, qkv[:, 1]))
    assert_rounded(torch.autograd.grad(new_q, leaf, gradient)[0][:, 0], reference(rope, -positions, gradient))
    rope.rotate_(positions, *qkv.unbind(1)[:2])
    assert_same_bits(qkv, torch.stack([new_q, new_k, leaf[:, 2]], dim=1))


def test_latent_attention_has_whole_heads_of_q_and_a_slice_of_k(device):
    rope = Rotary(**LAYOUTS["tail"], device=device)
    positions, q, k = inputs(rope, device)
    k = k[:, :1, :64]
    expected = [reference(rope, positions, x) for x in (q, k)]
    outputs = rope(positions, q, k)
    rope.rotate_(positions, q, k)
    for got, exact in zip([*outputs, q, k], expected * 2, strict=True):
        assert_rounded(got, exact)


@pytest.mark.parametrize("layout, angles", [("chunked", [2, 0.2, 0.03, 0.004]), ("interleaved", [2, 0.3, 0.04, 0.002])])
def test_all_three_rows_are_read(device, layout, angles):
    rope = Rotary(8, sections=[2, 1, 1], section_layout=layout, device=device)
    q, k = rope(torch.tensor([[2], [3], [4]], device=device), torch.tensor([[1.0] * 4 + [0.0] * 4], device=device))
    assert k is None
    assert torch.atan2(q[0, 4:], q[0, :4]).tolist() == pytest.approx(angles, rel=1e-6)


@pytest.mark.parametrize("pairing, partner", [("adjacent", 1), ("halves", 4)])
def test_pairing(device, pairing, partner):
    rope = Rotary(8, pairing=pairing, sections=[2, 1, 1], device=device)
    q, _ = rope(torch.tensor([[2], [3], [4]], device=device), torch.eye(8, device=device)[:1])
    expected = [{0: -0.4161, partner: 0.9093}.get(i, 0) for i in range(8)]
    assert q[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["interleaved partial", "odd"])
def test_channels_that_do_not_turn_keep_their_bits(device, name):
    rope = Rotary(**LAYOUTS[name], device=device)
    positions, q, k = inputs(rope, device, torch.bfloat16)
    q.view(torch.int16)[..., rope.rotary_dim :].random_(-(2**15), 2**15)  # NaN payloads too
    q.view(torch.int16)[..., -1] = -2
    still = q[..., rope.rotary_dim :].clone()
    assert_same_bits(rope(positions, q)[0][..., rope.rotary_dim :], still)
    rope.rotate_(positions, q, k, k_norm=torch.ones_like(k[0, 0]))
    assert_same_bits(q[..., rope.rotary_dim :], still)


def test_bfloat16_error_is_that_of_rounding_alone(device):
    rope = Rotary(**LAYOUTS["chunked"], device=device)
    positions, q, _ = inputs(rope, device, torch.bfloat16, n=2048)
    exact = reference(rope, positions, q)
    assert (rope(positions, q)[0] - exact).norm() <= 1.02 * (exact.bfloat16() - exact).norm()


def test_no_position_is_out_of_range(device):
    positions = torch.tensor([-(2**31), -7, 0, 2**24 + 1, 2**31 - 1], device=device)
    q, _ = Rotary(2, device=device)(positions, torch.tensor([[1.0, 0.0]] * 5, device=device))
    expected = [[math.cos(angle), math.sin(angle)] for angle in positions.float().tolist()]
    torch.testing.assert_close(q.cpu(), torch.tensor(expected), rtol=0, atol=1e-6)


def test_casts_and_autocast_leave_the_angles_alone(device):
    positions, q, _ = inputs(Rotary(128), device)
    expected = Rotary(128, device=device)(positions, q)[0]
    with torch.device("meta"):
        empty = torch.nn.Sequential(Rotary(128))
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        model = torch.nn.Sequential(Rotary(128))
    for change in (
        lambda: model.to(device, torch.bfloat16),
        model.half,
        lambda: model.type(torch.half).to(device),
        lambda: empty.to_empty(device=device),
    ):
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(change()[0](positions, q.clone().requires_grad_())[0], expected)
    assert not model.state_dict()


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients_of_both_orders(device, name):
    rope = Rotary(**LAYOUTS[name], device=device)
    positions, q, k = inputs(rope, device)

    def gradients(rotate):
        leaves = [x.clone().requires_grad_() for x in (q, k)]
        q_out, k_out = rotate(*leaves)
        first = torch.autograd.grad(q_out.sin().sum() + k_out.sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), leaves[0])

    expected = gradients(lambda *both: [reference(rope, positions, x) for x in both])
    torch.testing.assert_close(gradients(lambda q, k: rope(positions, q, k)), expected)
    torch.testing.assert_close(gradients(lambda q, k: [rope(positions, x)[0] for x in (q, k)]), expected)


def test_in_place_rotation_and_autograd(device):
    rope = Rotary(8, device=device)
    positions, q, k = inputs(rope, device)
    with pytest.raises(ValueError, match="k needs gradients"):
        rope.rotate_(positions, q, k.clone().requires_grad_() * 1)
    for x in (q, k):
        loss = (torch.ones((), device=device, requires_grad=True) * x).sum()
        rope.rotate_(positions, q, k)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda p, q, k: (p[:2], q, k), r"positions has shape \[2, 5\].*3 position axes"),
        (lambda p, q, k: (p[:, :4], q, k), r"q has shape \[5, 3, 128\].*\[3, 4\]"),
        (lambda p, q, k: (p, q, k[:4]), r"k has shape \[4, 2, 128\].*\[3, 5\]"),
        (lambda p, q, k: (p, q[..., :64], k), r"q has shape \[5, 3, 64\].*128"),
        (lambda p, q, k: (p, q, k.flatten(1)[:, :200]), r"k has shape \[5, 200\].*128"),
        (lambda p, q, k: (p, q[0, 0], k), r"q has shape \[128\]"),
        (lambda p, q, k: (p[0, 0], q, k), r"positions must have shape.*\[\]"),
        (lambda p, q, k: (p.half(), q, k), "positions.*float16"),
        (lambda p, q, k: (p, q.double(), k), "q.*float64"),
        (lambda p, q, k: (p, q, k.half()), "k has dtype float16.*float32"),
        (lambda p, q, k: (p.tolist(), q, k), "positions must be a tensor"),
        (lambda p, q, k: (p.to("meta"), q, k), "positions is on device meta"),
        (lambda p, q, k: (p, q, q), "same memory"),
        (lambda p, q, k: (p, q, k[:1].expand(5, -1, -1)), "k.*expanded"),
        (lambda p, q, k: (p, q, k, None, k[0, 0, :64]), r"k_norm.*\[128\].*\[64\]"),
        (lambda p, q, k: (p, q, None, None, k[0, 0]), "k_norm is given"),
        (lambda p, q, k: (p, q, k, k[0, 0], None, -1.0), "eps.*-1"),
        (lambda p, q, k: (p, q, k, k[0, 0], None, None), "eps must be a number, got None"),
    ],
)
def test_bad_arguments_change_nothing(device, change, words):
    rope = Rotary(**LAYOUTS["chunked"], device=device)
    positions, q, k = inputs(rope, device)
    before = q.clone(), k.clone()
    with pytest.raises((TypeError, ValueError), match=words):
        rope.rotate_(*change(positions, q, k))
    torch.testing.assert_close((q, k), before, rtol=0, atol=0)


def test_head_counts_must_fill_qkv(device):
    with pytest.raises(ValueError, match=r"qkv has shape \[1, 48\].*num_heads 3.*num_kv_heads 2"):
        Rotary(8, device=device).rotate_qkv_(torch.zeros(1, device=device), torch.zeros(1, 48, device=device), 3, 2)


@pytest.mark.parametrize("axis", [3, -1, 2**31 - 1])
def test_an_axis_that_positions_lacks(device, axis):
    """The CPU raises. A GPU cannot, and gives NaN rather than another axis's angle."""
    rope = Rotary(**LAYOUTS["chunked"], device=device)
    positions, q, _ = inputs(rope, device)
    rope.axes[0, 9] = axis
    if device.type == "cpu":
        with pytest.raises(ValueError, match=rf"axes\[0, 9\] is {axis}"):
            rope(positions, q)
    else:
        assert rope(positions, q)[0][0, 0].isnan().nonzero().flatten().tolist() == [9, 73]


def test_arguments_of_the_wrong_type_are_named(device):
    rope, positions, qkv = Rotary(8, device=device), torch.zeros(1, device=device), torch.zeros(1, 24, device=device)
    with pytest.raises(TypeError, match=r"num_kv_heads must be an integer, got 1\.0"):
        rope.rotate_qkv_(positions, qkv, 1, 1.0)
    with torch.no_grad(), pytest.raises(TypeError, match="q_norm must be a tensor, got RMSNorm"):
        rope.rotate_(positions, qkv, q_norm=torch.nn.RMSNorm(8))
    with pytest.raises(ValueError, match=r"device.*'gpu'"):
        Rotary(8, device="gpu")


@pytest.mark.parametrize("positions_shape", [(1, 1, 3), (3, 3)])
def test_a_flat_batch_of_as_many_sequences_as_tokens_turns_the_tail_of_every_head(device, positions_shape):
    rope = Rotary(16, 4, rotates_tail=True, device=device)
    positions, q = torch.randint(1, 99, positions_shape, device=device), torch.randn(3, 3, 32, device=device)
    expected = reference(rope, positions.expand(1, 3, 3).reshape(1, 9), q.view(9, 2, 16))
    assert_rounded(rope(positions, q)[0], expected.view(q.shape))


@pytest.mark.parametrize("n", [1, 2, 4])
@pytest.mark.parametrize("q_width, k_width", [(16, 48), (48, 48), (48, 4)])
def test_heads_as_wide_as_several_turn_one_tail_at_any_number_of_tokens(device, n, q_width, k_width):
    """DeepSeek's absorbed heads of 576 are three times its head size. Here k shows that they are heads."""
    rope, tail = Rotary(16, 4, rotates_tail=True, device=device), Rotary(4, device=device)
    positions = torch.arange(100, 100 + n, device=device)
    q, k = torch.randn(n, 4, q_width, device=device), torch.randn(n, 1, k_width, device=device)
    expected = [torch.cat([x[..., :-4].double(), reference(tail, positions[None], x[..., -4:])], -1) for x in (q, k)]
    new = rope(positions, q, k)
    rope.rotate_(positions, q, k)
    for got, wanted in zip((*new, q, k), expected * 2, strict=True):
        assert_rounded(got, wanted)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n, heads_first", [(2, None), (2, False), (4, False), (1, False)])
def test_wide_heads_without_k(device, n, heads_first):
    positions, q = torch.arange(n, device=device) + 5, torch.randn(n, 4, 32, device=device)
    tails = reference(Rotary(8, device=device), positions[None], q[..., -8:])
    new, _ = Rotary(16, 8, rotates_tail=True, device=device)(positions, q, heads_first=heads_first)
    assert_rounded(new, torch.cat([q[..., :-8].double(), tails], -1))


@pytest.mark.parametrize("batch, heads_first", [(4, None), (2, False)])
def test_wide_heads_and_a_flat_batch_are_never_confused(device, batch, heads_first):
    """A flat batch with heads_first=False is refused at every size, or it would change meaning at one."""
    rope, q = Rotary(16, 8, rotates_tail=True, device=device), torch.randn(batch, 4, 32, device=device)
    with pytest.raises(ValueError, match="a row of 32 may be one head or several of 16"):
        rope(torch.arange(4, device=device), q, heads_first=heads_first)


def test_a_refused_slice_of_k_leaves_q_alone(device):
    rope = Rotary(16, 4, rotates_tail=True, device=device)
    positions, q, k = inputs(rope, device)
    before = q.clone()
    with pytest.raises(ValueError, match=r"k.*expanded"):
        rope.rotate_(positions, q, k[:, :1, -4:].expand(-1, 3, -1))
    assert_same_bits(q, before)
