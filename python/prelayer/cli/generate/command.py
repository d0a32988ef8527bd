"""Runs `prelayer generate`: reads lines as their turn nears, and writes each answer when it is done."""

import argparse
import functools
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch
from tqdm import tqdm

from prelayer._text import shortened
from prelayer.cli.generate.answers import Answer
from prelayer.cli.generate.fields import Heading, read_fields
from prelayer.cli.generate.model import load
from prelayer.cli.generate.outputs import AnswerFile, Printer
from prelayer.cli.generate.reader import Reader
from prelayer.cli.generate.requests_file import Line, RequestsFile
from prelayer.cli.terminal import note
from prelayer.integrations.transformers.generation.job import Job
from prelayer.integrations.transformers.generation.loader import Task
from prelayer.integrations.transformers.generation.requests import Options, Request, Result
from prelayer.state.place import Place

_MAX_WORKERS = 8
_OPTIONS = ("max_new_tokens", "max_batch_tokens", "max_cache_tokens", "max_adapters", "compile", "seed")


def answer_file(args: argparse.Namespace, path: Path) -> int:
    """Returns the exit status."""
    device = Place(args.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    with RequestsFile(path) as requests:
        output: AnswerFile | Printer = Printer(args.model, args.json)
        if args.output is not None:
            output = AnswerFile(args.output, args.model, {_key(args, line) for line in requests})
        run = _Run(args, requests, output)
        try:
            with closing(output):
                run.serve(device)
        except KeyboardInterrupt:
            run.report("Stopped")
            raise
        except RuntimeError as error:
            note(f"prelayer: error: {error}")
            run.report("Stopped")
            return 1
    run.report("Done")
    return int(run.num_failed > 0)


def _key(args: argparse.Namespace, line: Line) -> str:
    model = os.path.realpath(args.model) if os.path.isdir(args.model) else args.model
    settled = json.dumps([model, args.dtype, args.max_new_tokens, args.ignore_eos, args.seed, line.text.strip()])
    return f"{line.number}-{hashlib.sha256(settled.encode()).hexdigest()[:16]}"


class _Run:
    def __init__(self, args: argparse.Namespace, requests: RequestsFile, output: AnswerFile | Printer) -> None:
        self._args, self._requests, self._output = args, requests, output
        self._open: dict[int, tuple[str, Heading]] = {}  # the requests that are read and not yet answered
        self._num_answered = self.num_failed = self._num_prompt_tokens = self._num_new_tokens = 0
        self._start: float | None = None

    def serve(self, device: torch.device) -> None:
        args, count = self._args, self._requests.count - len(self._output.done)
        if not count:
            return
        note(f"Loading {args.model} on {device}")
        self._loaded = load(
            args.model, "float32" if args.dtype == "auto" and device.type == "cpu" else args.dtype, device
        )
        eos = None if args.ignore_eos else self._loaded.eos_token_id
        options = Options(eos_token_id=eos, **{name: getattr(args, name) for name in _OPTIONS})
        self._start = time.perf_counter()
        job = Job(self._loaded.model, options, self._answer, self._count_tokens)
        self._reader = Reader(self._loaded, self._requests.folder, args.allow_remote_media, job.max_length)
        with tqdm(total=count, unit="request", disable=None, leave=False, miniters=0) as self._bar:
            job.run(self._tasks(), count, min(max(len(os.sched_getaffinity(0)), 2), _MAX_WORKERS))

    def report(self, outcome: str) -> None:
        num_earlier = len(self._output.done)
        num_left = self._requests.count - num_earlier - self._num_answered - self.num_failed
        counts = [f"{self._num_answered} answered", f"{self.num_failed} failed"]
        counts += [f"{n} {what}" for n, what in ((num_earlier, "answered before"), (num_left, "left")) if n]
        speed = ""
        if self._start is not None:
            seconds, new = time.perf_counter() - self._start, self._num_new_tokens
            tokens = f"{self._num_prompt_tokens} prompt tokens and {new} new"
            speed = f"; {tokens} in {seconds:.1f} s, {new / seconds:.1f} new tokens/s"
        if num_left and self._args.output is None:
            note("The finished answers are printed. With --output FILE, a job can go on from where it stopped.")
        elif num_left:
            note(f"The finished answers are in {self._args.output}. Run the same command to go on.")
        note(f"{outcome}: {', '.join(counts)}{speed}")

    def _tasks(self) -> Iterator[Task]:
        for ordinal, line in enumerate(self._requests, start=1):
            if (key := _key(self._args, line)) not in self._output.done:
                self._open[ordinal] = key, (heading := Heading(line.number))
                yield ordinal, functools.partial(self._read, line.text, heading)

    def _read(self, text: str, heading: Heading) -> Request:
        return self._reader.request(read_fields(text, heading), heading.stops)

    def _count_tokens(self, count: int) -> None:
        self._num_new_tokens += count
        self._bar.set_postfix_str(f"{self._num_new_tokens} new tokens", refresh=False)
        self._bar.update(0)

    def _answer(self, ordinal: int, result: Result) -> None:
        key, heading = self._open.pop(ordinal)
        text = self._loaded.text(result.token_ids)
        text = text[: min((text.index(stop) for stop in heading.stops if stop in text), default=None)]
        with tqdm.external_write_mode():
            if result.error is not None:
                result.error = f"{self._requests.path.name}, line {heading.line}: {shortened(result.error, 2000)}"
                note(f"prelayer: error: {result.error}")
            self._output.write(Answer(ordinal, key, heading, result, text))
        self._num_answered += result.error is None
        self.num_failed += result.error is not None
        self._num_prompt_tokens += result.prompt_tokens
        self._bar.update()
