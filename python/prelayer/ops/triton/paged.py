"""The kernel of `paged_decode_`.

A program serves one KV head of one sequence, with all the query heads that share it. Where that makes too few
programs for the GPU, or too long ones, each takes a stretch of the keys, and `_merge` weighs their results.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from prelayer.ops.triton.overlap import launch_options, wait_for_inputs

_MIN_SPLIT, _MAX_SPLIT = 64, 4096  # keys
_MAX_SPLITS = 32
_MANY_PROGRAMS = 4096


@triton.jit(do_not_specialize=["table_stride", "num_splits"])
def _attend(  # type: ignore[no-untyped-def]
    out, partial, q, k, v, k_cache, v_cache, block_table, cache_seqlens, sinks,
    out_stride, q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, block_stride,
    table_stride, num_splits, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, MIN_SPLIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAPS)
    # A sequence's heads are read at the same time, and the longest histories, which come last, start first.
    head, sequence, split = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(2)
    g, d, n = tl.arange(0, G), tl.arange(0, D), tl.arange(0, N)
    q_heads = head * GROUP + g
    in_head = d < WIDTH
    in_group = (g < GROUP)[:, None] & in_head[None]

    past = tl.load(cache_seqlens + sequence).to(tl.int32)  # -1 in a batch's padding
    length, oldest = past + 1, 0
    if WINDOW:
        oldest = tl.maximum(length - WINDOW, 0)
    share = tl.maximum(tl.cdiv(tl.cdiv(length - oldest // N * N, num_splits), N) * N, MIN_SPLIT)
    first = oldest // N * N + split * share
    stop = tl.minimum(first + share, length)
    blocks = block_table + sequence * table_stride

    if (first <= past) & (past < stop):
        at = tl.load(blocks + past // BLOCK) * block_stride + (past % BLOCK * KV_HEADS + head) * WIDTH + d
        tl.store(k_cache + at, tl.load(k + sequence * k_stride + head * k_head_stride + d, in_head), in_head)
        tl.store(v_cache + at, tl.load(v + sequence * v_stride + head * v_head_stride + d, in_head), in_head)
    tl.debug_barrier()

    queries = tl.load(q + sequence * q_stride + q_heads[:, None] * q_head_stride + d[None], in_group, other=0.0)
    top, total, sums = tl.full((G,), -1e30, tl.float32), tl.zeros((G,), tl.float32), tl.zeros((G, D), tl.float32)
    if sinks is not None:  # a sink is a key whose value is zero
        top = tl.where(split == 0, tl.load(sinks + q_heads, g < GROUP, other=0.0).to(tl.float32), top)
        total = tl.where(split == 0, total + 1.0, total)
    for start in range(first, stop, N):
        is_key = start + n < stop
        if WINDOW:
            is_key &= start + n >= oldest
        if BLOCK % N == 0:
            rows = tl.load(blocks + start // BLOCK) * block_stride + (start % BLOCK + n) * (KV_HEADS * WIDTH)
        else:
            rows = tl.load(blocks + (start + n) // BLOCK, is_key, other=0) * block_stride
            rows += (start + n) % BLOCK * (KV_HEADS * WIDTH)
        cells, live = rows[:, None] + head * WIDTH + d[None], is_key[:, None] & in_head[None]
        keys, values = tl.load(k_cache + cells, live, other=0.0), tl.load(v_cache + cells, live, other=0.0)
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
        tl.store(out + sequence * out_stride + q_heads[:, None] * WIDTH + d[None], sums / total[:, None], in_group)
    else:  # [sequence, query head, split]: a result, and then the log of its weight
        row = partial + ((sequence * KV_HEADS * GROUP + q_heads) * num_splits + split).to(tl.int64) * (WIDTH + 1)
        tl.store(row[:, None] + d[None], sums / total[:, None], in_group)
        tl.store(row + WIDTH, top + tl.log(total), g < GROUP)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(  # type: ignore[no-untyped-def]
    out, partial, out_stride, num_splits, WIDTH: tl.constexpr, D: tl.constexpr, S: tl.constexpr, OVERLAPS: tl.constexpr
):
    wait_for_inputs(OVERLAPS)
    sequence, head, d, s = tl.program_id(0), tl.program_id(1), tl.arange(0, D), tl.arange(0, S)
    rows = partial + ((sequence * tl.num_programs(1) + head) * num_splits + s).to(tl.int64) * (WIDTH + 1)
    logs = tl.load(rows + WIDTH, s < num_splits, other=-float("inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    results = tl.load(rows[:, None] + d[None], (s < num_splits)[:, None] & (d < WIDTH)[None], other=0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + sequence * out_stride + head * WIDTH + d, merged, d < WIDTH)


@functools.cache
def _num_processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def paged_decode_(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> None:
    batch, (_, num_heads, width), (_, block_size, kv_heads, _) = len(cache_seqlens), q.shape, k_cache.shape
    reach = min(block_table.size(1) * block_size, window or 2**31)
    num_splits = max(4 * _num_processors(q.device) // (batch * kv_heads), triton.cdiv(reach, _MAX_SPLIT))
    num_splits = min(num_splits, triton.cdiv(reach, _MIN_SPLIT), _MAX_SPLITS)
    partial = None
    if num_splits > 1:
        partial = q.new_empty(batch, num_heads, num_splits, width + 1, dtype=torch.float32)
    group, padded = num_heads // kv_heads, max(16, triton.next_power_of_2(width))
    # Few programs must each read further ahead. Very many had better be small, so that more of them start at once.
    keys, warps, stages = min(64, 2**14 // (padded * q.element_size())), 4, 5 if num_splits > 1 or kv_heads < 4 else 3
    if batch * kv_heads >= _MANY_PROGRAMS and keys == 64 and group <= 16:
        keys, warps, stages = 32, 2, 5
    _attend[kv_heads, batch, num_splits](
        out, partial, q, k, v, k_cache, v_cache, block_table, cache_seqlens, sinks,
        out.stride(0), *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], k_cache.stride(0),
        block_table.stride(0), num_splits, scale,
        kv_heads, group, width, block_size, window, float(softcap),
        max(16, triton.next_power_of_2(group)), padded, keys, _MIN_SPLIT,
        num_warps=warps, num_stages=stages, **launch_options(q.device),
    )  # fmt: skip
    if partial is not None:
        _merge[batch, num_heads](
            out, partial, out.stride(0), num_splits, width, padded, _MAX_SPLITS, **launch_options(q.device)
        )
