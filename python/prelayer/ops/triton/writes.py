"""Admission's writes, as in csrc/cuda/writes.cu. The script is uploaded first, from pinned memory."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from prelayer.ops.tables import WRITE
from prelayer.ops.triton.memory import kernel, offsets, pointer, read32

(_SIZE,), _DATA = offsets(WRITE, "size"), tl.constexpr(WRITE.size)


@kernel
def _writes_kernel(at: tl.int64, end: tl.int64) -> None:
    while at < end:
        target = (read32(at + 4, True) << 32) | (read32(at, True) & 0xFFFFFFFF)
        size = read32(at + _SIZE, True)
        byte = 4 * tl.arange(0, 1024)  # no write has more words
        tl.store(pointer(target + byte, tl.int32), read32(at + _DATA + byte, byte < size).to(tl.int32), byte < size)
        at += _DATA + size


def apply_script(script: Tensor) -> None:
    _writes_kernel[(1,)](script.data_ptr(), script.data_ptr() + len(script))


def writer(script: bytes, stream: torch.cuda.Stream) -> Callable[[], None]:
    with torch.cuda.stream(stream):
        pinned = torch.frombuffer(bytearray(script), dtype=torch.uint8).pin_memory()
        uploaded = pinned.to(stream.device, non_blocking=True)

    def launch() -> None:
        with torch.cuda.stream(stream):
            apply_script(uploaded)

    return launch
