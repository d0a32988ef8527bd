"""Attention of one new token for each request, straight from the cache's pages. It also stores that token.

A program serves one key head of one request, with all the query heads that share it. Where that makes too few
programs for the GPU, or too long ones, each takes a stretch of the keys, and `_merge` weighs their results.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_MIN_SPLIT, _MAX_SPLIT = 256, 4096  # keys
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["table_stride", "num_splits"])
def _attend(  # type: ignore[no-untyped-def]
    out, partial, q, k, v, k_pages, v_pages, table, pasts, sinks,
    out_stride, q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, block_stride,
    table_stride, num_splits, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, MIN_SPLIT: tl.constexpr,
):  # fmt: skip
    # A row's heads are read at the same time, and the longest histories, which come last, start first.
    head, request, split = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(2)
    g, d, n = tl.arange(0, G), tl.arange(0, D), tl.arange(0, N)
    q_heads = head * GROUP + g
    in_head = d < WIDTH
    in_group = (g < GROUP)[:, None] & in_head[None]

    past = tl.load(pasts + request).to(tl.int32)  # -1 in a batch's padding
    place, length = past, past + 1
    if WINDOW:  # the pages are a ring, and attention does not mind the order of its keys
        place, length = past % WINDOW, tl.minimum(length, WINDOW)
    share = tl.maximum(tl.cdiv(tl.cdiv(length, num_splits), N) * N, MIN_SPLIT)
    first = split * share
    stop = tl.minimum(first + share, length)
    blocks = table + request * table_stride

    if (first <= place) & (place < stop):
        at = tl.load(blocks + place // PAGE) * block_stride + (place % PAGE * KV_HEADS + head) * WIDTH + d
        tl.store(k_pages + at, tl.load(k + request * k_stride + head * k_head_stride + d, in_head), in_head)
        tl.store(v_pages + at, tl.load(v + request * v_stride + head * v_head_stride + d, in_head), in_head)
    tl.debug_barrier()

    queries = tl.load(q + request * q_stride + q_heads[:, None] * q_head_stride + d[None], in_group, other=0.0)
    top, total, sums = tl.full((G,), -1e30, tl.float32), tl.zeros((G,), tl.float32), tl.zeros((G, D), tl.float32)
    if sinks is not None:  # a sink is a key whose value is zero
        top = tl.where(split == 0, tl.load(sinks + q_heads, g < GROUP, other=0.0).to(tl.float32), top)
        total = tl.where(split == 0, total + 1.0, total)
    for start in range(first, stop, N):
        is_key = start + n < stop
        if PAGE % N == 0:
            rows = tl.load(blocks + start // PAGE) * block_stride + (start % PAGE + n) * (KV_HEADS * WIDTH)
        else:
            rows = tl.load(blocks + (start + n) // PAGE, is_key, other=0) * block_stride
            rows += (start + n) % PAGE * (KV_HEADS * WIDTH)
        cells, live = rows[:, None] + head * WIDTH + d[None], is_key[:, None] & in_head[None]
        keys, values = tl.load(k_pages + cells, live, other=0.0), tl.load(v_pages + cells, live, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        scores = tl.where(is_key[None], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        sums = sums * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    if partial is None:
        tl.store(out + request * out_stride + q_heads[:, None] * WIDTH + d[None], sums / total[:, None], in_group)
    else:  # [request, query head, split]: a result, and then the log of its weight
        row = partial + ((request * KV_HEADS * GROUP + q_heads) * num_splits + split).to(tl.int64) * (WIDTH + 1)
        tl.store(row[:, None] + d[None], sums / total[:, None], in_group)
        tl.store(row + WIDTH, top + tl.log(total), g < GROUP)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(out, partial, out_stride, num_splits, WIDTH: tl.constexpr, D: tl.constexpr, S: tl.constexpr):  # type: ignore[no-untyped-def]
    request, head, d, s = tl.program_id(0), tl.program_id(1), tl.arange(0, D), tl.arange(0, S)
    rows = partial + ((request * tl.num_programs(1) + head) * num_splits + s).to(tl.int64) * (WIDTH + 1)
    logs = tl.load(rows + WIDTH, s < num_splits, other=-float("inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    results = tl.load(rows[:, None] + d[None], (s < num_splits)[:, None] & (d < WIDTH)[None], other=0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + request * out_stride + head * WIDTH + d, merged, d < WIDTH)


@functools.cache
def _num_processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def paged_decode(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: tuple[Tensor, Tensor],
    table: Tensor,
    pasts: Tensor,
    *,
    scale: float,
    window: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Serves the first `len(pasts)` rows of out, q, k and v, each [rows, heads, width] with dense channels.

    Args:
        pages: The keys and values, [blocks, page, heads, width], dense within a block.
        table: int64 [requests, blocks], each request's blocks.
        pasts: [requests], how many tokens came before. A row with -1 is padding, and gives zeros.
    """
    num_requests, (_, num_heads, width), (_, page, kv_heads, _) = len(pasts), q.shape, pages[0].shape
    reach = min(table.size(1) * page, window or 2**31)
    num_splits = max(4 * _num_processors(q.device) // (num_requests * kv_heads), triton.cdiv(reach, _MAX_SPLIT))
    num_splits = min(num_splits, triton.cdiv(reach, _MIN_SPLIT), _MAX_SPLITS)
    partial = None
    if num_splits > 1:
        partial = q.new_empty(num_requests, num_heads, num_splits, width + 1, dtype=torch.float32)
    group, padded = num_heads // kv_heads, max(16, triton.next_power_of_2(width))
    _attend[kv_heads, num_requests, num_splits](
        out, partial, q, k, v, *pages, table, pasts, sinks,
        out.stride(0), *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], pages[0].stride(0),
        table.stride(0), num_splits, scale,
        kv_heads, group, width, page, window, float(softcap or 0),
        max(16, triton.next_power_of_2(group)), padded, min(64, 2**14 // (padded * q.element_size())), _MIN_SPLIT,
    )  # fmt: skip
    if partial is not None:
        _merge[num_requests, num_heads](out, partial, out.stride(0), num_splits, width, padded, _MAX_SPLITS)
