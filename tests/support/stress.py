"""The size of the stress tests, and measures of memory. PRELAYER_STRESS=1 asks for the full size."""

import ctypes
import gc
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

FULL = os.environ.get("PRELAYER_STRESS") == "1"
DTYPE = torch.bfloat16  # one is enough here, and Triton compiles its kernels anew for each


def sized(small, full):
    return full if FULL else small


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _heap_bytes():
    """What malloc has handed out, which includes CPU tensors and all that the native code holds."""
    info = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if info is None:
        pytest.skip("measuring the heap needs glibc 2.33 or later")
    info.restype = _MallocInfo
    counts = info().counts
    return counts[4] + counts[7]  # in mappings of their own, and in arenas


class Memory(NamedTuple):
    python_objects: int
    heap_bytes: int
    gpu_bytes: int

    @classmethod
    def in_use(cls, device):
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4096 names that native code looked up
        return cls(sys.getallocatedblocks(), _heap_bytes(), torch.cuda.memory_allocated() if is_gpu(device) else 0)

    def __sub__(self, before):
        return Memory(*(now - then for now, then in zip(self, before, strict=True)))


def is_gpu(device):
    return device.type == "cuda"


def require_memory(device, num_bytes):
    """Skips unless half of what is free is enough, since other programs need some too."""
    if is_gpu(device):
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    else:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        free = int(fields["MemAvailable"].split()[0]) * 1024
    if 2 * num_bytes > free:
        pytest.skip(f"needs {2 * num_bytes / 2**30:.1f} GiB free on {device}, found {free / 2**30:.1f}")
