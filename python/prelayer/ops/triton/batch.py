"""The ragged batch and its faults, as in csrc/batch.h and csrc/cuda/faults.cuh.

A batch is (idx_mapping, query_start_loc, num_computed_tokens, num_reqs, num_tokens, num_slots, per_token).
A table is (address, bytes in a row).
"""

import triton
import triton.language as tl

from prelayer.ops.tables import HEADER, Fault
from prelayer.ops.triton.memory import anywhere, last_at_most, offsets, pointer, read32, read64, read_index

BAD_TABLE, BAD_OFFSETS, BAD_SLOT, BAD_INDEX, BAD_ID, BAD_PREFILL_LEN, OVERFLOW, MISSING_ROW = (
    tl.constexpr(fault.value) for fault in Fault
)
_WIDTH, _DTYPE, _STAMP, _BAD_SLOT = offsets(HEADER, "width", "dtype", "stamp", "bad_slot")


@triton.jit
def request_at(batch: tl.tuple, b: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return read_index(batch[0], b, mask), read_index(batch[1], b, mask), read_index(batch[1], b + 1, mask)


@triton.jit
def has_slot(batch: tl.tuple, slot: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < batch[5])


@triton.jit
def offsets_fit(batch: tl.tuple, b: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.where(b == 0, start == 0, start >= 0) & (start <= stop) & (stop <= batch[4])


@triton.jit
def locate(batch: tl.tuple, token: tl.tensor) -> tl.tuple:
    """Whether a request owns the token, its slot, and the token's index in it: -1 if any of that is bad."""
    live = (token < batch[4]) & (batch[3] > 0)
    b = tl.minimum(token, batch[3] - 1)
    slot, start, stop = request_at(batch, b, live)
    missed = live & ((token < start) | (token >= stop))
    if anywhere(missed):
        b = tl.where(missed, last_at_most(batch[1], batch[3], token), b)
        slot, start, stop = request_at(batch, b, live)
    owned = live & (start <= token) & (token < stop) & offsets_fit(batch, b, start, stop)
    valid = owned & has_slot(batch, slot)
    count = read_index(batch[2], tl.where(batch[6] != 0, token, slot), valid)
    valid &= (count >= 0) & (count <= 2**62)
    return owned, slot, tl.where(valid, count + tl.where(batch[6] != 0, 0, token - start), -1)


@triton.jit
def is_usable(table: tl.tensor, stamp: tl.tensor, width: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    usable = (read64(table + _STAMP, True) == stamp) & (read32(table + _WIDTH, True) == width)
    return usable & (read32(table + _DTYPE, True) == dtype)


@triton.jit
def report(table: tl.tuple, batch: tl.tuple, fault: tl.tensor, slot: tl.tensor) -> None:
    """Marks each fault that is not 0. A table at address 0 takes no marks."""
    if anywhere(fault != 0) & (table[0] != 0):
        header, bits = table[0] + tl.zeros_like(slot), fault.to(tl.int32)
        tl.atomic_or(pointer(header, tl.int32), bits, fault != 0)
        tl.atomic_or(pointer(header + (1 + slot) * table[1], tl.int32), bits, (fault != 0) & has_slot(batch, slot))
        tl.atomic_xchg(pointer(header + _BAD_SLOT, tl.int64), slot, fault == BAD_SLOT)


@triton.jit
def audit(table: tl.tuple, batch: tl.tuple, b: tl.tensor, usable: tl.tensor) -> None:
    """Checks the offsets of requests b. b == num_reqs stands for the batch as a whole."""
    whole = tl.where(usable, 0, BAD_TABLE) | tl.where(read_index(batch[1], 0, True) == 0, 0, BAD_OFFSETS)
    live = b < batch[3]
    slot, start, stop = request_at(batch, b, live)
    fault = tl.where(live & ~offsets_fit(batch, b, start, stop), BAD_OFFSETS, 0)
    report(table, batch, tl.where(b == batch[3], whole, fault), tl.where(live, slot, -1))
    # Where offsets run backwards, the tokens passed over have no single owner: all who claim one fail too.
    backwards = live & (stop < start)
    if anywhere(backwards):
        other = tl.zeros((), tl.int64)
        while other < batch[3]:
            claimant, first, last = request_at(batch, other, True)
            overlaps = backwards & (first < start) & (last > stop) & (first < last)
            report(table, batch, tl.where(overlaps, BAD_OFFSETS, 0), claimant + tl.zeros_like(b))
            other += 1
