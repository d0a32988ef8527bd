"""What a RopeState holds, on its device and on the host together."""

import gc
import tracemalloc
from collections.abc import Callable, Iterator

import torch
from prelayer import RopeState

from benchmarks.timing import Figure
from benchmarks.workloads import Request, prompt_positions


def _tensor_bytes() -> int:
    gc.collect()
    storages = (thing.untyped_storage() for thing in gc.get_objects() if type(thing) is torch.Tensor)
    return sum({id(storage): storage.nbytes() for storage in list(storages)}.values())


def _growth(action: Callable[[], object]) -> float:
    before = _tensor_bytes()
    tracemalloc.start()
    action()
    gc.collect()
    python_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return (_tensor_bytes() - before + python_bytes) / 1000


def run(device: torch.device) -> Iterator[Figure]:
    sizes = 3, 1024, 8192, 262144
    states = [RopeState(*sizes, device)]  # the first one also imports modules
    video = Request(prompt_positions(20, (1023, 16, 16), 236), 0, 0)
    ids = [0] * 262144
    empty = _growth(lambda: states.append(RopeState(*sizes, device)))
    states[0].init_prefill_positions(0, video, ids, [])
    added = _growth(lambda: states[1].init_prefill_positions(0, video, ids, []))
    yield Figure("RopeState, empty", "memory", "prelayer", empty, unit="KB")
    yield Figure("RopeState, a 256k-token video", "memory", "prelayer", added, unit="KB")
