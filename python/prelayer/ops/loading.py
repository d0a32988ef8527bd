"""Loads the native libraries. None of this initialises CUDA."""

import ctypes
import secrets
from pathlib import Path

import torch

# Tables carry this, and kernels follow no address of a table that has another.
STAMP = secrets.randbits(62) + 1

_FOLDER = Path(__file__).resolve().parent.parent


def _load(name: str) -> ctypes.CDLL:
    path = str(_FOLDER / name)
    torch.ops.load_library(path)
    library = ctypes.CDLL(path)
    library.prelayer_set_stamp(ctypes.c_int64(STAMP))
    library.prelayer_direct.restype = ctypes.c_void_p
    return library


def _load_cuda() -> ctypes.CDLL | str:
    """The CUDA library, or why there is none."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support"
    if not (_FOLDER / "_ops_cuda.so").exists():
        return "prelayer was built without its CUDA library; reinstall it with nvcc on PATH"
    try:
        library = _load("_ops_cuda.so")
    except OSError as error:
        return f"prelayer's CUDA library failed to load: {error.__cause__ or error}"
    library.prelayer_write.argtypes = [ctypes.c_char_p, ctypes.c_int32, ctypes.c_void_p]
    library.prelayer_write.restype = ctypes.c_char_p
    return library


if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(f"prelayer needs torch 2.10 or later, found {torch.__version__}")
if not (_FOLDER / "_ops_cpu.so").exists():
    raise ImportError(f"prelayer's native libraries are not built in {_FOLDER}; run `pip install .`")

_cpu = _load("_ops_cpu.so")
_cuda = _load_cuda()


def direct_addresses(name: str) -> tuple[int, int]:
    """Of an op's direct entry on the CPU and on CUDA, or 0."""
    return _cpu.prelayer_direct(name.encode()), 0 if isinstance(_cuda, str) else _cuda.prelayer_direct(name.encode())


def why_no_cuda() -> str | None:
    return _cuda if isinstance(_cuda, str) else None


def cuda_library() -> ctypes.CDLL:
    if isinstance(_cuda, str):
        raise ValueError(f"device 'cuda' cannot be used: {_cuda}")
    return _cuda
