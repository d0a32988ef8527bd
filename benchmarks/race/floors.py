"""The least time that each job can take on this device."""

from collections.abc import Iterator

import torch
import transformers
from prelayer.integrations.serving import Request

from benchmarks.jobs import floor_parts, measure_rates
from benchmarks.race.jobs import JOBS, MODELS, START, Folder
from benchmarks.race.prepare import meta_model
from benchmarks.timing import Figure


def floors(folder: Folder, device: torch.device) -> Iterator[Figure]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    rates = measure_rates(device, dtype)
    models = {name: meta_model(transformers.AutoConfig.from_pretrained(folder.path / name), dtype) for name in MODELS}
    for job in (folder.sized(job) for job in JOBS if job is not START):
        model, requests = models[job.model], []
        for prompt in job.prompts():
            patches = prompt.height * prompt.width * model.config.vision_config.spatial_merge_size**2
            media = {"pixel_values": torch.empty(patches, device="meta")} if patches else None
            requests.append(Request(range(prompt.num_tokens), media=media, max_new_tokens=job.new_tokens))
        parts = floor_parts(model, requests, rates)
        for part, seconds in {"time": sum(parts.values()), **parts}.items():
            yield Figure(job.title, part, "floor", seconds, unit="s")
