"""What the driver of `prelayer generate --workers` passes on in a second, and its memory, as the job grows.

The job is the command's own, on a private Ray, but for the engine: it answers at once, with 128 tokens.

    python -m benchmarks.ray_driver [--workers N] [--requests 10000 100000]
"""

import argparse
import contextlib
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from prelayer.batch.job import Job
from prelayer.cli import main as prelayer
from prelayer.engine import Answer, Choice

NUM_TOKENS = 128


def _instant_worker() -> type:
    """Local classes, which Ray sends to the workers by value."""
    from prelayer.batch.distributed.job_worker import JobWorker

    class InstantLLM:
        def __init__(self, *_: object, **__: object) -> None:
            self.choice = Choice(text="word " * NUM_TOKENS, token_ids=[*range(NUM_TOKENS)], finish_reason="stop")

        def stream(self, requests: Iterable[Any]) -> Iterator[Answer]:
            for index, request in enumerate(requests):
                yield Answer(index, request.id, choices=[self.choice], **vars(self.choice))

    class InstantWorker(JobWorker):
        def __init__(self, *arguments: Any) -> None:
            with mock.patch("prelayer.batch.distributed.worker.LLM", InstantLLM):
                super().__init__(*arguments)

    return InstantWorker


def measure(count: int, workers: int) -> str:
    from prelayer.batch.distributed import session

    clocks, connected, record = [], session.connected, Job.record

    def timed(job: Job, answer: Answer) -> None:
        record(job, answer)
        clocks[1:] = [(time.perf_counter(), time.process_time())]  # the first and the last

    @contextlib.contextmanager
    def with_instant_workers() -> Iterator[None]:
        with connected(), mock.patch("prelayer.batch.distributed.driver.JobWorker", _instant_worker()):
            yield

    with tempfile.TemporaryDirectory() as name:
        with (requests := Path(name, "requests.jsonl")).open("w") as file:
            for index in range(count):
                print(json.dumps({"id": index, "messages": [{"role": "user", "content": "word " * 40}]}), file=file)
        flags = ["--model", name, "--requests", requests, "--output", Path(name, "answers.jsonl"), "--workers", workers]
        with mock.patch.object(Job, "record", timed), mock.patch.object(session, "connected", with_instant_workers):
            if prelayer(["generate", "--device", "cpu", *map(str, flags)]):
                raise RuntimeError("the job failed")
    wall, cpu = (last - first for first, last in zip(*clocks, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{count} requests: {count / wall:.0f}/s, {1000 * cpu / count:.2f} ms of the driver's CPU each, {peak:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--requests", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    for count in args.requests:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # for a peak of its own
            print(fresh.submit(measure, count, args.workers).result())


if __name__ == "__main__":
    main()
