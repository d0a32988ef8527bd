"""Where a job's time goes on a GPU: prelayer's kernels, by kind."""

import functools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import torch
from prelayer.engine.model import context

from benchmarks.jobs import DECODE_ATTENTION, MATMULS, PREFILL_ATTENTION
from benchmarks.race import with_prelayer
from benchmarks.race.jobs import START, WARMUP, Folder, Job
from benchmarks.timing import Call, Figure, seconds_of

_PATTERNS = {
    MATMULS: "nvjet|gemm|gemv|splitK",
    PREFILL_ATTENTION: "[Ff]lash",
    DECODE_ATTENTION: "^_(attend|merge)$",
    "Rotary and step": "prelayer::",
    "Other kernels": "",
}


@functools.cache
def _kind_of(kernel: str) -> str:
    return next(kind for kind, pattern in _PATTERNS.items() if re.search(pattern, kernel))


def _seconds_by_kind(job: Call) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_of(job)
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        kernels = [event for event in json.loads(Path(path).read_text())["traceEvents"] if event.get("cat") == "kernel"]
    seconds = dict.fromkeys(_PATTERNS, 0.0)
    reached = 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):  # one that starts early only waits for the last
        start, reached = max(kernel["ts"], reached), max(kernel["ts"] + kernel["dur"], reached)
        seconds[_kind_of(kernel["name"])] += (reached - start) / 1e6
    return seconds


def profiles(folder: Folder, model: str, jobs: Iterable[Job], device: torch.device, label: str) -> Iterator[Figure]:
    """With the encoder on the steps' stream, so that no two kernels share the GPU."""
    with (
        mock.patch.object(context, "side_stream", return_value=torch.cuda.Stream()),
        with_prelayer.engine(folder.path / model, device) as engine,
    ):
        engine(folder.requests(START, 0)), engine(folder.requests(WARMUP, 0))
        for job in jobs:
            totals = _seconds_by_kind(functools.partial(engine, folder.requests(job, 0)))
            yield from (Figure(job.title, kind, label, seconds, unit="s") for kind, seconds in totals.items())
