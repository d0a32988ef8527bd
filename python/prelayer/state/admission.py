"""How a request's data reaches the device: all of it or none, and without waiting."""

import struct
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from prelayer._checks import show
from prelayer.ops import backend, loading

# One launch carries 4000 bytes (csrc/cuda/launch.h): two span lists of this size in all, and their entries.
_MAX_INLINE_BYTES = 3840
_WRITE = struct.Struct("=Qi")

# The first state imports torch._dynamo and with it the module below, whose default arguments keep the default process
# group. Its threads would outlive destroy_process_group and could abort the exit, so import it while there is no group.
if torch.distributed.is_available() and not torch.distributed.is_initialized():
    import torch.distributed.nn.functional


_Method = TypeVar("_Method", bound=Callable[..., Any])


def outside_graphs(method: _Method) -> _Method:
    """Keeps torch.compile out of a method that writes behind a table, where it could not see the order."""
    return torch._disable_dynamo(method)  # type: ignore[attr-defined, return-value]


def mark_lasting(tensor: Tensor) -> None:
    """Tells torch.compile that a tensor keeps its shape and address.

    Otherwise a size that happens to equal the batch's becomes a guard, and mode="reduce-overhead" copies the
    tensor at every step, or gives up CUDA graphs if an op writes to it.
    """
    torch._dynamo.mark_static(tensor)
    torch._dynamo.mark_static_address(tensor)


class Place:
    """A state's device and, on a GPU, the stream on which its steps run."""

    def __init__(self, device: Any, stream: torch.cuda.Stream | None = None) -> None:
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device must name a CPU or CUDA device, got {show(device)}") from error
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be a CPU or CUDA device, got '{device}'")
        backend.require_wanted()
        self.device = torch.device("cpu")
        if device.type == "cuda":
            backend.require_gpu()
            if (device.index or 0) >= torch.cuda.device_count():
                raise ValueError(f"device is '{device}', but there are {torch.cuda.device_count()} GPUs")
            self.device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            stream = torch.cuda.current_stream(self.device) if stream is None else stream
        if stream is not None and (not isinstance(stream, torch.cuda.Stream) or stream.device != self.device):
            raise ValueError(f"stream must be a CUDA stream of device '{self.device}', got {show(stream)}")
        self.stream = stream

    def buffer(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Zeros that never move, and that may be written in or out of inference mode."""
        with torch.inference_mode(False):
            tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        if self.stream is not None:
            tensor.record_stream(self.stream)
            self.stream.wait_stream(torch.cuda.current_stream(self.device))
        mark_lasting(tensor)
        return tensor


class Admission:
    """Gathers changes to tables, and to what their slots keep alive. None shows until `commit`."""

    __slots__ = ("_device", "_holds", "_room", "_stream", "_writes")

    def __init__(self, place: Place) -> None:
        if place.stream is not None and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("requests cannot be added or removed while a CUDA graph is being captured")
        self._device = place.device
        self._stream = place.stream
        self._room = _MAX_INLINE_BYTES
        self._writes: list[tuple[int, bytes]] = []
        self._holds: list[tuple[dict[int, Any], int, Any]] = []

    def write(self, address: int, data: bytes) -> None:
        self._writes.append((address, data))

    def hold(self, holder: dict[int, Any], slot: int, value: Any) -> None:
        """Sets holder[slot] on commit, which lets go of what was there. None removes it."""
        self._holds.append((holder, slot, value))

    def share(self, tensor: Tensor) -> Tensor:
        """Delays the reuse of this tensor's memory until the steps queued before its release have run."""
        if self._stream is not None:
            tensor.record_stream(self._stream)
        return tensor

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A private, contiguous copy on the device."""
        tensor = tensor.detach()
        if self._stream is not None and tensor.is_cpu:
            # Only pinned memory uploads without waiting, and only our own is sure to stay as it is meanwhile.
            tensor = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(tensor)
        target = torch.empty(tensor.shape, dtype=dtype, device=self._device)
        return self.share(target.copy_(tensor, non_blocking=self._stream is not None))

    def upload(self, data: bytes) -> Tensor:
        if len(data) > self._room:
            return self.copy(torch.frombuffer(bytearray(data), dtype=torch.uint8), torch.uint8)
        self._room -= len(data)
        tensor = torch.empty(len(data), dtype=torch.uint8, device=self._device)
        self.write(tensor.data_ptr(), data)
        return self.share(tensor)

    def commit(self) -> None:
        script = b"".join([_WRITE.pack(address, len(data)) + data for address, data in self._writes])
        if self._stream is None:
            loading.CPU.prelayer_write(script, len(script))
        else:
            self._launch(script, self._stream)
        for holder, slot, value in self._holds:
            if value is None:
                holder.pop(slot, None)
            else:
                holder[slot] = value

    def _launch(self, script: bytes, stream: torch.cuda.Stream) -> None:
        index, handle = self._device.index, stream.cuda_stream
        with torch.cuda.device(index):
            # As Inductor does: torch.cuda.current_stream would build a Stream object at every call.
            if torch._C._cuda_getCurrentRawStream(index) != handle:
                stream.wait_stream(torch.cuda.current_stream(index))
            backend.write(script, stream, handle)
