"""The attention kernels against the definition, and the GPU's paths through a whole job."""

import pytest
import torch
from prelayer.engine.attention import Layers
from prelayer.integrations.serving import Request, generate
from prelayer.ops import attention as kernels
from prelayer.ops.paged import paged_decode_
from support.causal_models import tiny_causal
from support.generation import IS_INTERPRETED, alone, assert_passes_interpreted, surprise, tokens_of
from support.vision_models import vision_model, vision_request

SCORINGS = [{}, {"window": 37}, {"softcap": 2.0}, {"sinks": True}, {"window": 300, "sinks": True, "softcap": 3.0}]


def definition(q, k, v, scale, window=0, softcap=None, sinks=None):
    """In float64. The queries are the last tokens of the sequence."""
    k, v = (t.double().repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    behind = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    weights = scores.exp() * ((behind >= 0) & (behind < (window or len(k))))
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def scoring_of(options, heads, device):
    sinks = torch.randn(heads, device=device) + 3 if options.get("sinks") else None
    return {"scale": 0.2, "softcap": options.get("softcap"), "sinks": sinks}


def assert_close(ours, expected):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[ours.dtype]
    torch.testing.assert_close(ours.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("options", SCORINGS, ids=str)
@pytest.mark.parametrize("num_queries, num_keys", [(50, 50), (1, 9), (70, 400)])
def test_causal_attention_in_blocks_of_queries(device, monkeypatch, options, num_queries, num_keys):
    monkeypatch.setattr(kernels, "_MAX_SCORES", 1)
    q, k, v = (torch.randn(n, h, 8, device=device) for n, h in ((num_queries, 6), (num_keys, 2), (num_keys, 2)))
    scoring, window = scoring_of(options, 6, device), options.get("window", 0)
    assert_close(kernels.causal(q, k, v, window, **scoring), definition(q, k, v, window=window, **scoring))


def check_paged_decode(device, dtype, options, heads, kv_heads, width, page, lengths, op=paged_decode_):
    window, count, per_request = options.get("window", 0), len(lengths), -(-max(lengths) // page)
    # Keys and values are strided views of one buffer, whose unused rows would spoil any result.
    buffer = torch.full((count * per_request, 2, page, kv_heads, width), torch.nan, dtype=dtype, device=device)
    table = torch.randperm(len(buffer), device=device).view(count, -1)
    q = torch.randn(heads, count + 1, width, dtype=dtype, device=device).transpose(0, 1)
    histories = [torch.randn(length, 2, kv_heads, width, dtype=dtype, device=device) for length in lengths]
    after = buffer.clone()
    for blocks, history in zip(table, histories, strict=True):
        for target, stop in ((buffer, len(history) - 1), (after, len(history))):
            tokens = torch.arange(max(0, len(history) - window) if window else 0, stop, device=device)
            target[blocks[tokens // page], :, tokens % page] = history[tokens]
    new = torch.stack([history[-1] for history in (*histories, histories[0])])
    pasts = torch.tensor([*lengths, 0], device=device) - 1
    out, scoring = torch.full_like(q.contiguous(), torch.nan), scoring_of(options, heads, device)
    batch = torch.cat([table, table[:1]]), pasts, scoring["scale"], window, scoring["softcap"] or 0.0, scoring["sinks"]
    op(out, q, *new.unbind(1), *buffer.unbind(1), *batch)
    for row, history in enumerate(histories):
        assert_close(out[row : row + 1], definition(q[row : row + 1], *history.unbind(1), window=window, **scoring))
    assert not out[-1].any()
    assert torch.equal(buffer.nan_to_num(9), after.nan_to_num(9))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype, options, shape",
    [
        *[(torch.bfloat16, options, (8, 2, 128, 64, [1, 64, 65, 700, 5000])) for options in SCORINGS],
        (torch.float32, SCORINGS[-1], (6, 6, 24, 5, [1, 4, 299, 300, 301, 1000])),
        (torch.float32, {}, (4, 1, 256, 16, [3, 900])),
        (torch.float16, {}, (40, 1, 64, 256, [2, 257] * 400)),
        (torch.bfloat16, SCORINGS[-1], (32, 8, 128, 64, [1, 32, 33, 65, 400] * 103)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_paged_decode(dtype, options, shape):
    check_paged_decode("cuda", dtype, options, *shape)


@pytest.mark.parametrize("options", SCORINGS, ids=str)
def test_paged_decode_on_a_cpu(options):
    check_paged_decode("cpu", torch.float32, options, 4, 2, 24, 5, [1, 38, 620])


def paged_arguments(device):
    out, q, k, v = (torch.randn(3, heads, 16, device=device) for heads in (4, 4, 2, 2))
    k_cache, v_cache = (torch.randn(5, 4, 2, 16, device=device) for _ in range(2))
    block_table, cache_seqlens = torch.tensor([[1, 2], [3, 0]], device=device), torch.tensor([5, 0], device=device)
    return {name: value for name, value in locals().items() if name != "device"} | {"scale": 0.2}


@pytest.mark.compiles
@pytest.mark.parametrize("is_plain", [True, False])
def test_paged_decode_passes_opcheck(device, is_plain):
    more = {} if is_plain else {"window": 3, "softcap": 2.0, "sinks": torch.randn(4, device=device)}
    torch.library.opcheck(paged_decode_, (), paged_arguments(device) | more)


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("q", lambda t: t[0], r"must have 3, 4 and 2 dimensions, got \[4, 16\]"),
        ("k", lambda t: t[:2], r"k must be torch.float32 \[3, 2, 16\] on .*, got torch.float32 \[2, 2, 16\]"),
        ("v_cache", lambda t: t.half(), "v_cache must be torch.float32 .* got torch.float16"),
        ("k_cache", lambda t: t.repeat(1, 1, 2, 1)[:, :, ::2], "k_cache must be dense in its last 3"),
        ("v_cache", lambda t: t.repeat(2, 1, 1, 1)[::2], "must have equal strides"),
        ("block_table", lambda t: t.int(), "block_table must be torch.int64"),
        ("cache_seqlens", lambda t: t[:1], r"cache_seqlens must be torch.int64 \[2\]"),
    ],
)
def test_paged_decode_names_a_bad_argument(device, name, change, words):
    arguments = paged_arguments(device)
    with pytest.raises(ValueError, match=words):
        paged_decode_(**arguments | {name: change(arguments[name])})


@pytest.mark.gpu
def test_paged_decode_in_a_cache_of_over_2_to_the_31_elements():
    buffer = torch.empty(2**16 + 2, 2, 64, 2, 128, dtype=torch.bfloat16, device="cuda")
    history = torch.randn(64, 2, 2, 128, dtype=torch.bfloat16, device="cuda")
    buffer[-1, :, :63] = history[:63].transpose(0, 1)
    q, out = torch.randn(2, 1, 4, 128, dtype=torch.bfloat16, device="cuda")
    table, pasts = torch.tensor([[len(buffer) - 1]], device="cuda"), torch.tensor([63], device="cuda")
    paged_decode_(out, q, *history[63:].unbind(1), *buffer.unbind(1), table, pasts, scale=0.1)
    assert_close(out, definition(q, *history.unbind(1), 0.1))
    assert torch.equal(buffer[-1], history.transpose(0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 37])
def test_flash_attention_behind_rows_that_are_not_its_own(window):
    q, k, v = (torch.randn(n, h, 64, dtype=torch.bfloat16, device="cuda") for n, h in ((203, 6), (450, 2), (450, 2)))
    starts = tuple(torch.tensor(at, dtype=torch.int32, device="cuda") for at in ([3, 53, 203], [0, 50, 450]))
    out = kernels.flash(q, k, v, starts, (150, 400), scale=0.2, causal=True, window=window)
    assert_close(out[3:53], definition(q[3:53], k[:50], v[:50], 0.2, window))
    assert_close(out[53:], definition(q[53:], k[50:], v[50:], 0.2, window))
    one = torch.tensor([202, 203], dtype=torch.int32, device="cuda"), starts[1][:2]
    out = kernels.flash(q, k, v, one, (1, 50), scale=0.2, causal=True, window=window)
    assert_close(out[202:], definition(q[202:], k[:50], v[:50], 0.2, window))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*without CUDA graphs")
@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v", "llava"])
def test_16_bits_on_flash_attention_and_graphs(model_type, monkeypatch):
    """Rounding may pick another token among the best. A wrong key or position would pick any: about 2.5 below."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph))[1])
    model = vision_model(model_type, "cuda").to(torch.bfloat16)
    for module in model.modules():
        if hasattr(module, "top_k"):  # with every expert taken, rounding cannot pick another
            module.top_k = module.num_experts
    requests = [vision_request(model, 2 + i, (1, 2 + i, 5), 3, (1, 2, 2), 1) for i in range(6)]
    for request in requests:
        request.media["pixel_values"] = request.media["pixel_values"].bfloat16()
    answers = tokens_of(generate(model, requests, max_new_tokens=24, max_batch_tokens=48, page_size=16))
    assert max(surprise(model, *pair) for pair in zip(requests, answers, strict=True)) < 0.6
    assert len(replays) > 15


@pytest.mark.gpu
def test_a_graph_is_captured_when_torchs_cache_holds_all_the_free_memory(monkeypatch):
    """A limit on this process stands in for a full GPU, which other tests share."""
    model, requests = tiny_causal("llama").cuda(), [Request([5, 6, 7]), Request([8, 9])]
    expected = [alone(model, request, 8) for request in requests]
    total, limits = torch.cuda.mem_get_info()[1], []

    def fill_after_prefill(module, args, kwargs):
        if not limits and kwargs["inputs_embeds"] is not None and kwargs["inputs_embeds"].size(1) == 5:
            torch.empty(2**28, dtype=torch.uint8, device="cuda")
            limits.append(torch.cuda.memory_reserved())
            torch.cuda.set_per_process_memory_fraction(limits[0] / total)
            monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (limits[0] - torch.cuda.memory_reserved(), total))

    generate(model, requests, max_new_tokens=1)  # the probes
    model.register_forward_hook(lambda *a: fill_after_prefill(*a[:3]), with_kwargs=True)
    try:
        assert tokens_of(generate(model, requests, max_new_tokens=8)) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert limits


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "gemma2"])
def test_the_paged_path_on_a_cpu(model_type, monkeypatch):
    """Its block tables and padding are those of a GPU."""
    monkeypatch.setattr(Layers, "are_paged", lambda layers, device: True)
    model, requests = tiny_causal(model_type), [Request([5, 6, 7]), Request(list(range(20, 31))), Request([9])]
    results = generate(model, requests, max_new_tokens=12, max_batch_tokens=6, page_size=4)
    assert tokens_of(results) == [alone(model, request, 12) for request in requests]


@pytest.mark.skipif(not IS_INTERPRETED, reason="runs inside test_the_paged_kernel_under_the_interpreter")
def test_interpreted():
    from prelayer.ops.triton.paged import paged_decode_ as kernel

    for options in SCORINGS:
        check_paged_decode("cpu", torch.float32, options, 4, 2, 24, 5, [1, 38, 620], kernel)
    for options in SCORINGS[:2]:
        check_paged_decode("cpu", torch.float32, options, 2, 1, 16, 64, [1, 65, 150], kernel)


@pytest.mark.skipif(IS_INTERPRETED or torch.cuda.is_available(), reason="the kernel itself runs here")
def test_the_paged_kernel_under_the_interpreter():
    assert_passes_interpreted(f"{__file__}::test_interpreted")
