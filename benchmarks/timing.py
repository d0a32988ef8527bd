"""Times contenders in turn, round after round, so that drift falls on all alike."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

ROUNDS = 15
CALLS_PER_GRAPH = 20
SECONDS_PER_SAMPLE = 0.01

Call = Callable[[], object]
Contender = Call | tuple[Call, ...]  # of several ways to set it up, the fastest counts


class Figure(NamedTuple):
    work: str
    mode: str
    contender: str
    median: float
    spread: float = 0.0  # between the quartiles
    unit: str = "us"
    gb_per_s: float | None = None


def seconds_of(job: Call) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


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


@functools.cache
def _spacer() -> Call:
    return functools.partial(torch.zeros(1, device="cuda").add_, 1)


def _replay_sampler(call: Call) -> Callable[[], float]:
    """A tiny kernel of torch's comes before each call, as in a model no kernel follows itself. Its time is included."""
    spacer = _spacer()
    for _ in range(3):
        spacer(), call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            spacer(), call()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3 / CALLS_PER_GRAPH

    return sample


def ways(contender: Contender) -> tuple[Call, ...]:
    return contender if isinstance(contender, tuple) else (contender,)


def race(work: str, mode: str, contenders: Mapping[str, Contender], cuda: bool, num_bytes: int = 0) -> Iterator[Figure]:
    """`mode` is "eager" or "replay". `num_bytes` is what the work must read and write at least."""
    sampler = _replay_sampler if mode == "replay" else functools.partial(_eager_sampler, cuda=cuda)
    spacer = sampler(lambda: None) if mode == "replay" else lambda: 0.0
    entries = [(name, sampler(call), []) for name, contender in contenders.items() for call in ways(contender)]
    for _ in range(ROUNDS):
        overhead = spacer()
        for _, sample, times in entries:
            times.append(sample() - overhead)
    for name in contenders:
        fastest = min((times for owner, _, times in entries if owner == name), key=statistics.median)
        low, median, high = statistics.quantiles(fastest, n=4)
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


def require_close(name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.01) -> None:
    got, expected = got.float().flatten(), expected.float().flatten()
    if not (got - expected).norm() <= tolerance * expected.norm():
        raise RuntimeError(f"{name} computes something else, so its time would mean nothing")


def copy_floor(target: torch.Tensor, source: torch.Tensor) -> Contender:
    """In a graph, `copy_` is no kernel but a node of another kind, which may be the slower."""
    return functools.partial(target.copy_, source), functools.partial(torch.neg, source, out=target)
