"""Launches each headline kernel once, then a plain pass over the same bytes, for Nsight Compute to profile."""

from collections.abc import Iterator

import torch

from benchmarks.rotary import Case
from benchmarks.step import our_steps
from benchmarks.timing import Call
from benchmarks.workloads import DTYPE, HIDDEN, VOCAB, Batch, step_workloads


def calls(device: torch.device) -> Iterator[tuple[str, Call]]:
    weight = torch.empty(VOCAB, HIDDEN, dtype=DTYPE, device=device).uniform_(-1, 1)
    for work, requests in step_workloads(HIDDEN, device).items():
        batch = Batch(requests, device)
        source = weight[: batch.num_tokens]
        target = source.clone()
        yield f"step, {work}", our_steps(batch, weight)[0]
        yield "its floor", lambda source=source, target=target: torch.neg(source, out=target)
    case = Case(8192, DTYPE, device)
    yield "rotary, 8192", lambda: case.rope.rotate_(case.positions, case.q, case.k)
    yield "rotary and norm, 8192", lambda: case.rope.rotate_(case.positions, case.q, case.k, case.norm, case.norm)
    yield "their floor", case.both.neg_


if __name__ == "__main__":
    for number, (name, call) in enumerate(calls(torch.device("cuda"))):
        print(f"{number}: {name}", flush=True)
        call()
        with torch.cuda.profiler.profile():
            call()
