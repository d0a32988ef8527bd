"""The rotary kernel's stores into a KV cache, as csrc/cache.h describes."""

import triton
import triton.language as tl

from prelayer.ops.triton.memory import channels_of, pointer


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


# fmt: off
@triton.jit
def store_heads(
    source: tl.tuple, cache: tl.tuple, row: tl.tensor, head: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, DTYPE: tl.constexpr, FLOAT8: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:
    """Some heads of one token. FLOAT8 is the cache's mantissa bits, or 0 if it holds DTYPE."""
    # fmt: on
    token, head_gap, channel_gap = source
    start, block_stride, offset_stride, head_stride, channel_stride, page_size, scales, scale_stride = cache
    channel, zeros = tl.arange(0, CHANNELS), tl.zeros_like(head)
    mask = live[:, None] & (channel < WIDTH)[None, :]
    # Ones fill the rest, since zeros are slow to divide.
    x = tl.load(channels_of(token + head * head_gap, zeros + channel_gap, channel, DTYPE, ALIGNED), mask, 1.0)
    if FLOAT8:
        scale = tl.load(pointer(scales + head * scale_stride, tl.float32), live & (scales != 0), 1.0)
        scaled = tl.div_rn(x.to(tl.float32), tl.broadcast_to(scale[:, None], x.shape))
        x = _float8_bits(scaled, 3, 7, 448.0) if FLOAT8 == 3 else _float8_bits(scaled, 2, 15, 57344.0)
    block = (row.to(tl.int32) // page_size.to(tl.int32)).to(tl.int64)
    heads = start + block * block_stride + (row - block * page_size) * offset_stride + head * head_stride
    tl.store(channels_of(heads, zeros + channel_stride, channel, x.dtype, ALIGNED), x, mask)
