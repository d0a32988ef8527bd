"""rotate_and_cache_ against rotate_ and an indexed store, in the caches of real engines."""

import math

import pytest
import torch
from prelayer import Rotary
from rotary.test_rotary import HEAD_COUNTS, LAYOUTS, inputs
from support import DTYPES, assert_same_bits
from torch._inductor.utils import run_and_get_code

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
BLOCKS, PAGE = 7, 6
ROWS = BLOCKS * PAGE


def _shifted(memory, blocks, heads, dim, v_dim):
    rows = memory[: (blocks + 1) * PAGE * heads * dim].view(-1, heads, dim)
    return rows, rows[PAGE:]


def _halves(arrange):
    def views(memory, blocks, heads, *dims):
        sizes = [blocks * PAGE * heads * dim for dim in dims]
        parts = memory[: sum(sizes)].split(sizes)
        return [arrange(part, heads, dim) for part, dim in zip(parts, dims, strict=True)]

    return views


def _packed(memory, blocks, heads, *dims):
    pages = memory[: blocks * heads * PAGE * sum(dims)].view(blocks, heads, PAGE, -1)
    return pages.transpose(1, 2).split(dims, dim=-1)


# How each makes k_cache and v_cache of one flat buffer.
ENGINES = {
    "vLLM": _packed,  # k and v side by side, and a head's page in one piece
    "SGLang": _halves(lambda part, heads, dim: part.view(-1, heads, dim)),
    "transformers": _shifted,  # v's rows start a page later, so the two overlap and differ in length
    "FlashInfer": _halves(lambda part, heads, dim: part.view(-1, PAGE, heads, dim)),
    "channels apart": _halves(lambda part, heads, dim: part.view(-1, heads, dim, PAGE).permute(0, 3, 1, 2)),
}


def quantised(x, scale, dtype):
    if dtype not in FLOAT8:
        return x
    limit = torch.finfo(dtype).max
    scaled = x.float().cpu() / (1.0 if scale is None else scale.cpu().view(-1, 1))
    return scaled.clamp(-limit, limit).to(dtype).to(x.device)


class Case:
    def __init__(
        self, device, name="chunked", engine="vLLM", dtype=torch.bfloat16, float8=None, n=9, heads=(3, 2), v_dim=None
    ):
        self.rope = Rotary(**LAYOUTS[name], device=device)
        dim, blocks = self.rope.head_size, max(BLOCKS, n // 2)
        self.positions, self.q, self.k = inputs(self.rope, device, dtype, n, heads)
        self.v = torch.randn(n, heads[1], v_dim or dim).to(self.k)
        size = (blocks + 1) * PAGE * heads[1] * (dim + self.v.size(2))
        self.memory = torch.full((size,), 3.0, device=device).to(float8 or dtype)
        self.caches_in = lambda memory: ENGINES[engine](memory, blocks, heads[1], dim, self.v.size(2))
        self.k_cache, self.v_cache = self.caches_in(self.memory)
        rows = torch.randperm(blocks * PAGE, device=device)
        self.slots = (rows[rows // PAGE % 2 == 0] if engine == "transformers" else rows)[:n].clone()
        self.slots[1::4] = -1
        self.q_norm, self.k_norm = (torch.rand(dim).to(self.k) - 0.5 for _ in "qk")
        self.k_scale = torch.rand(heads[1], device=device) / 50 if float8 else None
        self.v_scale = torch.tensor(0.003, device=device) if float8 else None

    def arguments(self):
        names = ["positions", "q", "k", "v", "k_cache", "v_cache", "slots", "q_norm", "k_norm", "k_scale", "v_scale"]
        return {name: getattr(self, name) for name in names} | {"norm_offset": 1.0}

    def expected(self):
        """q, k, v and the caches' buffer."""
        q, k, memory = self.q.clone(), self.k.clone(), self.memory.clone()
        self.rope.rotate_(self.positions, q, k, self.q_norm, self.k_norm, norm_offset=1.0)
        caches = [cache if cache.dim() == 4 else cache[:, None] for cache in self.caches_in(memory)]
        (tokens,) = torch.where((self.slots >= 0) & (self.slots < min(c.size(0) * c.size(1) for c in caches)))
        rows = self.slots[tokens].long()
        for cache, x, scale in zip(caches, (k, self.v), (self.k_scale, self.v_scale), strict=True):
            cache[rows // cache.size(1), rows % cache.size(1)] = quantised(x[tokens], scale, cache.dtype)
        return q, k, self.v.clone(), memory

    def check(self, call=None):
        expected = self.expected()
        (call or self.rope.rotate_and_cache_)(**self.arguments())
        for got, wanted in zip((self.q, self.k, self.v, self.memory), expected, strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("engine", ENGINES)
def test_every_layout_in_every_cache(device, name, engine):
    for dtype, float8 in zip(DTYPES * 2, [None] * 3 + FLOAT8 + FLOAT8[:1], strict=True):
        Case(device, name, engine, dtype, float8).check()


@pytest.mark.one_way
@pytest.mark.parametrize("name", ["plain", "interleaved partial", "adjacent partial", "channels", "tail", "scaled"])
@pytest.mark.parametrize("norms", ["q k", "q", "k", "", "float32"])
def test_each_way_in_which_a_gpu_shares_out_the_work(device, name, norms):
    for count in HEAD_COUNTS[device.type]:
        for float8 in (None, FLOAT8[0]):
            case = Case(device, name, float8=float8, n=count // 23, heads=(13, 5))
            for x in "qk":
                weight = getattr(case, f"{x}_norm")
                setattr(case, f"{x}_norm", weight.float() if norms == "float32" else weight if x in norms else None)
            case.check()


@pytest.mark.one_way
@pytest.mark.parametrize("float8", [None, *FLOAT8])
def test_batches_of_float16_at_each_size(device, float8):
    for count in HEAD_COUNTS[device.type]:
        case = Case(device, dtype=torch.float16, float8=float8, n=count // 69 * 3, heads=(13, 5))
        batched = {name: getattr(case, name).unflatten(0, (3, -1)).transpose(1, 2) for name in "qkv"}
        batched["positions"] = case.positions.view(3, 3, -1)
        case.check(lambda batched=batched, rope=case.rope, **given: rope.rotate_and_cache_(**given | batched))


@pytest.mark.parametrize("v_dim", [1, 24, 64, 192, 512, 1024])
def test_v_of_another_size(device, v_dim):
    for count in HEAD_COUNTS[device.type]:
        Case(device, "plain", "FlashInfer", n=count // 40, heads=(36, 2), v_dim=v_dim).check()
    Case(device, "plain", "vLLM", float8=FLOAT8[0], v_dim=v_dim).check()


@pytest.mark.parametrize("form", ["one qkv", "batch", "heads first", "flat batch"])
def test_shapes_of_q_k_and_v(device, form):
    case = Case(device, n=10)
    q, k, v, memory = case.expected()
    if form == "one qkv":
        given = torch.cat([case.q, case.k, case.v], dim=1).flatten(1).split([384, 256, 256], dim=1)
        expected = [x.flatten(1) for x in (q, k, v)]
    else:
        view = {"batch": lambda x: x, "heads first": lambda x: x.transpose(1, 2), "flat batch": lambda x: x.flatten(2)}
        given, expected = (
            [view[form](x.unflatten(0, (2, 5))) for x in xs] for xs in ((case.q, case.k, case.v), (q, k, v))
        )
        case.positions = case.positions.view(3, 2, 5)
    case.rope.rotate_and_cache_(**case.arguments() | dict(zip("qkv", given, strict=True)))
    for got, wanted in zip([*given, case.memory], [*expected, memory], strict=True):
        assert_same_bits(got, wanted)


def test_latent_attention_stores_a_row_of_the_latent_and_the_rotated_k(device):
    rope = Rotary(192, 64, pairing="adjacent_to_halves", rotates_tail=True, device=device)
    positions, q, _ = inputs(rope, device, torch.bfloat16)
    rows, cache = torch.randn(5, 1, 576).to(q), q.new_zeros(8, 1, 576)
    (v, k), (v_cache, k_cache) = rows.split([512, 64], dim=-1), cache.split([512, 64], dim=-1)
    new_q, new_k = rope(positions, q, k)
    rope.rotate_and_cache_(positions, q.flatten(1), k, v, k_cache, v_cache, torch.arange(3, 8, device=device))
    assert_same_bits(q, new_q)
    assert_same_bits(cache[3:], torch.cat([v, new_k], dim=-1))


@pytest.mark.parametrize("name", ["plain", "odd"])
@pytest.mark.parametrize("count", [0, 4])
def test_slots_may_be_few_narrow_and_strided(device, name, count):
    case = Case(device, name)
    case.slots = case.slots.int().repeat_interleave(2)[: 2 * count : 2]
    case.check()


@pytest.mark.parametrize("name", ["plain", "odd"])
@pytest.mark.parametrize("form", ["[batch, n]", "columns of a wider table", "transposed", "flat"])
def test_a_static_cache_stores_every_sequence(device, name, form):
    rope, input_pos = Rotary(**LAYOUTS[name], device=device), torch.arange(2, 7, device=device)
    q, k, v = (torch.randn(3, heads, 5, rope.head_size).to(device, torch.float16) for heads in (4, 2, 2))
    caches, expected = (q.new_zeros(2, 3, 2, 9, rope.head_size) for _ in range(2))
    expected[0][:, :, input_pos], expected[1][:, :, input_pos] = rope(input_pos, k)[0], v
    slots = torch.arange(3, device=device)[:, None] * 9 + input_pos
    slots = {
        "columns of a wider table": slots.repeat(1, 2)[:, :5],
        "transposed": slots.T.contiguous().T,
        "flat": slots.flatten(),
    }.get(form, slots)
    rope.rotate_and_cache_(input_pos, q, k, v, *caches.transpose(2, 3), slots)
    assert_same_bits(caches, expected)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda slots: slots[0], r"slots must have shape \[3, 3\] or \[9\].*got \[3\]"),
        (lambda slots: slots[:1], r"slots must have shape \[3, 3\].*got \[1, 3\]"),
        (lambda slots: slots[0].expand(3, 3), "slots of shape .* is expanded"),
    ],
)
def test_a_batch_needs_a_slot_for_every_token(device, change, words):
    case = Case(device)
    batched = {name: getattr(case, name).unflatten(0, (3, 3)) for name in "qkv"}
    batched |= {"positions": case.positions.view(3, 3, 3), "slots": change(case.slots.view(3, 3))}
    with pytest.raises(ValueError, match=words):
        case.rope.rotate_and_cache_(**case.arguments() | batched, heads_first=False)
    assert (case.memory == 3).all()


def test_a_repeated_slot_harms_no_other_row(device):
    case = Case(device, engine="SGLang")
    case.slots = torch.tensor([0, 5, 0, 0, 7, 0, 0, 0, 2], device=device)
    expected = case.caches_in(case.expected()[-1])
    case.rope.rotate_and_cache_(**case.arguments())
    for got, wanted, x in zip((case.k_cache, case.v_cache), expected, (case.k, case.v), strict=True):
        assert_same_bits(got[1:], wanted[1:])
        assert (got[0] == x[case.slots == 0]).any(0).all()


@pytest.mark.parametrize("name, engine", [("plain", "vLLM"), ("plain", "transformers"), ("odd", "SGLang")])
@pytest.mark.parametrize("slot", [ROWS, 2**31 - 1, 2**32 + 1, 2**63 - 1])
def test_a_slot_past_the_cache_is_never_followed(device, name, engine, slot):
    """The CPU raises. A GPU cannot, and stores the other tokens."""
    case = Case(device, name, engine)
    case.slots[2], case.slots[3] = slot, -slot
    if device.type == "cuda":
        return case.check()
    before = case.q.clone(), case.memory.clone()
    with pytest.raises(IndexError, match=rf"slots\[2\] is {slot}, but the caches have {ROWS} rows"):
        case.check()
    torch.testing.assert_close((case.q, case.memory), before, rtol=0, atol=0)


def test_a_slot_that_the_store_itself_overwrites_is_not_followed_past_the_cache():
    memory = torch.zeros(2, 64, 1, 4)
    k_cache, v_cache = memory[:, :8]
    slots = v_cache[0, 0, :2].view(torch.int32)
    v = torch.full((2, 1, 4), 40, dtype=torch.int32).view(torch.float32)
    Rotary(4).rotate_and_cache_(torch.arange(2), *torch.ones(2, 2, 1, 4), v, k_cache, v_cache, slots)
    assert slots.tolist() == [40, 40]
    assert not memory[:, 8:].view(torch.int32).any()


def check_float8_rounding(device, dtype, float8, step):
    """Stores one in every `step` bit patterns of `dtype`, under each scale."""
    scales = torch.tensor([1, 0.1, 3, 1 / 448, -7e-3, 0.7310586, 1e-40, 2e38, 0, math.inf], device=device)
    values = torch.arange(-(2**15), 2**15, step, device=device).short().view(dtype)
    v = values.view(-1, 1, 512).expand(-1, len(scales), -1)
    n, rope = len(v), Rotary(16, device=device)
    k, (k_cache, v_cache) = (
        v.new_zeros(n, len(scales), 16),
        torch.zeros(n, len(scales), 528, device=device).to(float8).split([16, 512], dim=2),
    )
    slots = torch.arange(n, device=device)
    rope.rotate_and_cache_(slots, k[:, :1].clone(), k, v, k_cache, v_cache, slots, v_scale=scales)
    expected = quantised(v, scales, float8).float()
    torch.testing.assert_close(v_cache.float(), expected, rtol=0, atol=0, equal_nan=True)
    assert (v_cache.float().signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.one_way
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("float8", FLOAT8)
def test_every_value_rounds_to_float8_as_torch_rounds_it(device, dtype, float8):
    check_float8_rounding(device, dtype, float8, step=1)


@pytest.mark.gpu
@pytest.mark.one_way
@pytest.mark.parametrize("name", ["plain", "odd"])
def test_caches_of_over_2_to_the_32_elements(name):
    case = Case(torch.device("cuda"), name, float8=FLOAT8[0])
    dim = case.rope.head_size
    blocks = 2**32 // (2 * PAGE * 2 * dim) + 99
    memory = torch.zeros(blocks * 2 * PAGE * 2 * dim, dtype=torch.uint8, device="cuda").view(FLOAT8[0])
    caches = _packed(memory, blocks, 2, dim, dim)
    last = memory[-BLOCKS * 2 * PAGE * 2 * dim :]
    last.copy_(case.memory[: len(last)])
    expected = case.expected()[-1][: len(last)]
    slots = torch.where(case.slots < 0, -1, case.slots + (blocks - BLOCKS) * PAGE)
    case.rope.rotate_and_cache_(**case.arguments() | {"k_cache": caches[0], "v_cache": caches[1], "slots": slots})
    assert_same_bits(last, expected)
    assert memory[: -len(last)].view(torch.uint8).max() == 0


@pytest.mark.one_way
def test_transformers_reads_back_what_its_own_cache_would_hold(device):
    from transformers import ContinuousBatchingConfig, LlamaConfig
    from transformers.generation.continuous_batching.cache import PagedAttentionCache

    case = Case(device)
    stored = {layer: [((1, 2, 1, 128), case.k.dtype, device)] * 2 for layer in range(3)}
    sizes = ContinuousBatchingConfig(page_size=4, num_blocks=16, max_batch_tokens=1, max_blocks_per_request=0)
    cache = PagedAttentionCache(LlamaConfig(num_hidden_layers=3), sizes, device, stored, case.k.dtype)
    allocator = cache.layer_to_allocator[1]
    rows = (
        torch.arange(9, device=device) % 4 + (torch.arange(9, device=device) // 4 + 2) * allocator.block_physical_stride
    )
    k_cache, v_cache = allocator._kv_token_views[1]
    case.rope.rotate_and_cache_(**case.arguments() | {"k_cache": k_cache, "v_cache": v_cache, "slots": rows})
    k, v = allocator.update(case.k[:0], case.v[:0], 1, rows, rows[:0])
    assert_same_bits(k, case.k)
    assert_same_bits(v, case.v)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda c: {"k": None, "k_norm": None}, "k must be a tensor, got None"),
        (lambda c: {"slots": [0]}, r"slots must be a tensor, got \[0\]"),
        (lambda c: {"k_scale": 0.5}, "k_scale must be a tensor, got 0.5"),
        (lambda c: {"slots": c.slots.float()}, "slots must have dtype int32 or int64, got float32"),
        (lambda c: {"slots": c.slots.repeat(2)}, r"slots has shape \[18\].*9 tokens"),
        (lambda c: {"slots": c.slots[None]}, r"slots must have shape \[n\], got \[1, 9\]"),
        (lambda c: {"slots": c.slots.to("meta")}, "slots is on device meta"),
        (lambda c: {"v": c.v[:8]}, r"v has shape \[8, 2, 128\]"),
        (lambda c: {"v": c.v[:, :1]}, r"v has shape \[9, 1, 128\].*2 heads"),
        (lambda c: {"v": c.v[..., :64]}, r"v has shape \[9, 2, 64\].*128"),
        (lambda c: {"v": c.v.float()}, "v has dtype float32"),
        (lambda c: {"v": c.k}, "v is the same memory"),
        (lambda c: {"v": c.v.clone().requires_grad_()}, "v needs gradients"),
        (lambda c: {"k_cache": c.k_cache.transpose(1, 2)}, r"k_cache must have shape.*\[7, 2, 6, 128\]"),
        (lambda c: {"k_cache": c.k_cache[..., :64]}, r"k_cache has shape \[7, 6, 2, 64\].*128"),
        (lambda c: {"k_cache": c.k_cache.view(torch.uint8)}, "k_cache must have k's dtype.*uint8"),
        (lambda c: {"v_cache": c.v_cache.to(torch.float8_e5m2)}, "v_cache has dtype float8_e5m2.*float8_e4m3fn"),
        (lambda c: {"v_cache": c.k_cache}, "k_cache and v_cache are the same memory"),
        (lambda c: {"v": c.v_cache.view(c.v.dtype).as_strided(c.v.shape, c.v.stride())}, "v_cache is the same.* as v"),
        (lambda c: {"eps": 1e300}, r"eps must be finite.*1e\+300"),
        (lambda c: {"v_cache": c.v_cache[:1].expand(7, -1, -1, -1)}, "v_cache.*expanded"),
        (lambda c: {"v_cache": c.v_cache[0, :1].expand(2**31, -1, -1)}, r"v_cache.*over 2\^31 - 1 rows"),
        (lambda c: {"k_cache": c.k_cache.bfloat16(), "v_cache": c.v_cache.bfloat16()}, "k_scale is given"),
        (lambda c: {"v_scale": c.k_scale.repeat(2)}, r"v_scale must be float32 of shape.*\[4\]"),
        (lambda c: {"v_scale": c.v_scale.double()}, "v_scale must be float32.*float64"),
    ],
)
def test_bad_arguments_change_nothing(device, change, words):
    case = Case(device, float8=FLOAT8[0])
    tensors = case.q, case.k, case.memory
    before = [x.clone() for x in tensors]
    with pytest.raises((TypeError, ValueError), match=words):
        case.rope.rotate_and_cache_(**case.arguments() | change(case))
    for got, wanted in zip(tensors, before, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.compiles
def test_opcheck(device):
    c = Case(device, engine="FlashInfer")
    tensors = c.positions, c.q, c.k, c.v, c.k_cache.clone(), c.v_cache.clone(), c.slots
    layout = c.rope.inv_freq, c.rope.axes, 128, False, False, 0, 1.0, False
    results = torch.library.opcheck(torch.ops.prelayer.apply_rope_and_cache_.default, (*tensors, *layout, c.q_norm))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.compiles
@pytest.mark.parametrize("views", ["made inside", "passed in"])
@pytest.mark.parametrize("engine, float8", [("vLLM", FLOAT8[0]), ("transformers", None)])
@torch.no_grad()
def test_compiled_code_copies_no_cache(device, engine, float8, views):
    case = Case(device, engine=engine, float8=float8)

    def layer(memory, k_cache, v_cache, **rest):
        caches = (k_cache, v_cache) if memory is None else case.caches_in(memory)
        case.rope.rotate_and_cache_(k_cache=caches[0], v_cache=caches[1], **rest)

    def call(**arguments):
        given = {"memory": None} if views == "passed in" else {"memory": case.memory, "k_cache": None, "v_cache": None}
        _, (code,) = run_and_get_code(torch.compile(layer, fullgraph=True), **arguments | given)
        body = code.partition("def call(")[2].partition("return ")[0]
        assert "apply_rope_and_cache_" in body
        assert "empty_strided" not in body
        assert "_fused" not in body

    case.check(call)


@pytest.mark.gpu
@pytest.mark.one_way
def test_graph_replay_reads_new_slots_and_scales():
    case = Case(torch.device("cuda"), float8=FLOAT8[0])
    case.check()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        case.rope.rotate_and_cache_(**case.arguments())
    case.slots.copy_(case.slots.flip(0)), case.k_scale.mul_(3), case.positions.add_(5)
    case.check(lambda **_: graph.replay())
