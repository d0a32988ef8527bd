"""Loads the native libraries. None of this initialises CUDA."""

import ctypes
import secrets
from pathlib import Path

import torch

# Tables carry this, and kernels follow no address of a table that has another.
STAMP = secrets.randbits(62) + 1
# `DType` in csrc/common.h.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}

_FOLDER = Path(__file__).resolve().parent.parent


def is_built(name: str) -> bool:
    return (_FOLDER / name).exists()


def _load(name: str, kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    path = str(_FOLDER / name)
    torch.ops.load_library(path)
    library = kind(path)
    library.prelayer_set_stamp(ctypes.c_int64(STAMP))
    library.prelayer_know_table.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    library.prelayer_direct.restype = ctypes.c_void_p
    return library


def load_cuda() -> ctypes.CDLL:
    library = _load("_ops_cuda.so", ctypes.CDLL)
    library.prelayer_write.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p]
    library.prelayer_write.restype = ctypes.c_char_p
    return library


if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(f"prelayer needs torch 2.10 or later, found {torch.__version__}")
if not is_built("_ops_cpu.so"):
    raise ImportError(f"prelayer's native libraries are not built in {_FOLDER}; run `pip install .`")

# Its functions keep the GIL, so that no thread forks while one of them is changing a table.
CPU = _load("_ops_cpu.so", ctypes.PyDLL)
CPU.prelayer_write.argtypes, CPU.prelayer_write.restype = [ctypes.c_char_p, ctypes.c_int64], None
