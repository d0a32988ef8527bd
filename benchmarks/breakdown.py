"""Where the image job's time goes on a GPU, from a profile of one warm job, beside each part's floor."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import jobs
from benchmarks.generate import ours
from benchmarks.timing import Figure, seconds_of

OURS, OTHERS, IDLE = "rotary, cache write and step", "norms, activations, additions, copies", "GPU idle"
_FLASH = "flash_fwd"


def part_of(name: str, is_decoding: bool) -> str:
    if _FLASH in name:
        return jobs.PROMPT_ATTENTION
    if name in ("_attend", "_merge"):
        return jobs.DECODING_ATTENTION
    if re.search("nvjet|gemm|gemv|splitK", name):
        return jobs.DECODING_PRODUCTS if is_decoding else jobs.PROMPT_PRODUCTS
    return OURS if "prelayer::" in name else OTHERS


def busy_seconds(events: list[dict[str, Any]]) -> Counter[str]:
    """The tower has a stream of its own. Kernels that run together share that time equally."""
    last_prompt = max(event["ts"] for event in events if _FLASH in event["name"])
    edges = []
    for event in events:
        part = part_of(event["name"], event["ts"] > last_prompt)
        edges += [(event["ts"], 1, part), (event["ts"] + event["dur"], -1, part)]
    seconds, running, before = Counter(), Counter(), 0.0
    for now, change, part in sorted(edges):
        for each, count in (+running).items():
            seconds[each] += (now - before) / 1e6 * count / running.total()
        running[part] += change
        before = now
    return seconds


def run(device: torch.device) -> Iterator[Figure]:
    if device.type != "cuda":
        return
    model, requests = jobs.image_job(device)
    ours(model, requests)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        whole = seconds_of(lambda: ours(model, requests))
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    busy = busy_seconds([event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")])
    floors = jobs.floor_parts(model, requests)
    times = {part: busy[part] for part in (*floors, OURS, OTHERS)} | {IDLE: whole - busy.total(), "all": whole}
    floors["all"] = sum(floors.values())
    for part, seconds in times.items():
        yield Figure(part, "profiled", "prelayer", 1e3 * seconds, unit="ms")
        if part in floors:
            yield Figure(part, "profiled", "floor", 1e3 * floors[part], unit="ms")
