"""Times contenders in turn, round after round, so that drift falls on all alike."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

ROUNDS = 15
CALLS_PER_GRAPH = 20
SECONDS_PER_SAMPLE = 0.01

Call = Callable[[], object]


class Figure(NamedTuple):
    work: str
    mode: str
    contender: str
    median: float
    spread: float = 0.0  # between the quartiles
    unit: str = "us"
    gb_per_s: float | None = None


def _eager_sampler(call: Call, cuda: bool) -> Callable[[], float]:
    def seconds(count: int) -> float:
        if cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        if cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    seconds(3)
    count = max(1, round(SECONDS_PER_SAMPLE / seconds(3)))
    return lambda: seconds(count) * 1e6


def _replay_sampler(call: Call) -> Callable[[], float]:
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3 / CALLS_PER_GRAPH

    return sample


def race(work: str, mode: str, contenders: dict[str, Call], cuda: bool, num_bytes: int = 0) -> Iterator[Figure]:
    """`mode` is "eager" or "replay". `num_bytes` is what the work must read and write at least."""
    samplers = {
        name: _replay_sampler(call) if mode == "replay" else _eager_sampler(call, cuda)
        for name, call in contenders.items()
    }
    rounds = [{name: sample() for name, sample in samplers.items()} for _ in range(ROUNDS)]
    for name in contenders:
        low, median, high = statistics.quantiles([times[name] for times in rounds], n=4)
        yield Figure(work, mode, name, median, high - low, "us", num_bytes / median / 1e3 if num_bytes else None)


@functools.cache
def triton_op(name: str) -> Callable[..., object]:
    """Our other GPU back end, whichever is in use."""
    return importlib.import_module("prelayer.ops.triton").OPS[name]


def require_equal(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(got, expected):
        raise RuntimeError(f"{name} computes something else, so its time would mean nothing")


def slow_race(work: str, mode: str, contenders: dict[str, Call], cuda: bool, seconds: float = 2.5) -> Iterator[Figure]:
    """For warm calls of many milliseconds: rounds of one call each, at least 3 and for at least `seconds`."""
    wait = torch.cuda.synchronize if cuda else lambda: None
    times: dict[str, list[float]] = {name: [] for name in contenders}
    wait()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or any(len(taken) < 3 for taken in times.values()):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            wait()
            times[name].append((time.perf_counter() - start) * 1e3)
    for name, taken in times.items():
        low, median, high = statistics.quantiles(taken, n=4)
        yield Figure(work, mode, name, median, high - low, "ms")
