"""The rotary kernel's stores into a KV cache, as csrc/cache.h describes."""

import triton
import triton.language as tl

from prelayer.ops.triton.memory import channels_of, pointer


@triton.jit
def find_heads(cache: tl.tuple, scales: tl.tuple, row: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The address, channel stride and scale of each head of a row, and `live`. `scales` is (address or 0, stride)."""
    start, block_stride, offset_stride, head_stride, channel_stride, page_size = cache
    block = (row.to(tl.int32) // page_size.to(tl.int32)).to(tl.int64)
    heads = start + block * block_stride + (row - block * page_size) * offset_stride + head * head_stride
    scale = tl.load(pointer(scales[0] + head * scales[1], tl.float32), live & (scales[0] != 0), 1.0)
    return heads, tl.zeros_like(heads) + channel_stride, scale, live


@triton.jit
def _float8_bits(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    """As csrc/cpu/floats.h rounds. Triton's own casts are missing on some GPUs, and round twice on others."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    word = x.to(tl.int32, bitcast=True)
    magnitude = tl.where(tl.abs(x) < MAX, tl.abs(x), MAX)
    size = magnitude.to(tl.int32, bitcast=True)
    normal = (size - ((127 - BIAS) << 23) + ((1 << (DROPPED - 1)) - 1) + ((size >> DROPPED) & 1)) >> DROPPED
    subnormal = (magnitude + 2.0 ** (1 - BIAS + DROPPED)).to(tl.int32, bitcast=True) - ((128 - BIAS + DROPPED) << 23)
    finite = tl.where(size < ((128 - BIAS) << 23), subnormal, normal)
    return (tl.where((word & 0x7FFFFFFF) > 0x7F800000, 0x7F, finite) | ((word >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def store_in_cache(
    cache: tl.tuple, channel: tl.tensor, live: tl.tensor, x: tl.tensor, FLOAT8: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """`cache` is from `find_heads`, and x is [heads, channels]. FLOAT8 is its mantissa bits, or 0 for x's own type."""
    heads, gaps, scale, has_head = cache
    if FLOAT8:
        scaled = tl.div_rn(x.to(tl.float32), tl.broadcast_to(scale[:, None], x.shape))
        x = _float8_bits(scaled, 3, 7, 448.0) if FLOAT8 == 3 else _float8_bits(scaled, 2, 15, 57344.0)
    tl.store(channels_of(heads, gaps, channel, x.dtype, ALIGNED), x, has_head[:, None] & live[None, :])
