"""Hashes of tensors' contents, by which the engine knows pixels again. They are never stored."""

import threading
from collections.abc import Iterator, Mapping

import torch
from blake3 import blake3
from torch import Tensor

_STAGING_BYTES = 2**23
_OF_THREAD = threading.local()


def digest_of(tensors: Mapping[str, Tensor]) -> bytes:
    digest = blake3()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        for part in _on_host(tensor.detach().resolve_neg().contiguous().view(-1).view(torch.uint8)):
            digest.update(part.numpy().data)
    return digest.digest()


def _on_host(data: Tensor) -> Iterator[Tensor]:
    """In parts, through one pinned buffer: a copy to fresh memory is slow, and holds up other threads' launches."""
    if data.is_cpu:
        yield data
        return
    if not hasattr(_OF_THREAD, "staging"):
        _OF_THREAD.staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    for part in data.split(_STAGING_BYTES):
        yield _OF_THREAD.staging[: len(part)].copy_(part)
