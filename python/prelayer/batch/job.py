"""Answers a file of requests: reads lines as their turn nears, and writes each answer when it is done."""

import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from prelayer._text import describe, note, shortened
from prelayer.batch.answers import Origin, label_of
from prelayer.batch.outputs import AnswerFile, Printer
from prelayer.batch.requests_file import Line, RequestsFile
from prelayer.engine import LLM, Answer
from prelayer.engine.model.loading import device_of
from prelayer.engine.request.parser import RequestParser, endpoint_of, id_of
from prelayer.engine.request.schema import Request
from prelayer.engine.request.seeds import Seeds


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `LLM` that the command has flags for."""

    model: str
    device: str | None
    dtype: str
    max_new_tokens: int
    seed: int | None
    ignore_eos: bool
    allow_remote_media: bool
    max_batch_tokens: int | None
    max_cache_tokens: int | None
    max_adapters: int
    compile: bool

    def key(self, line: Line) -> str:
        model = os.path.realpath(self.model) if os.path.isdir(self.model) else self.model
        settled = json.dumps([model, self.dtype, self.max_new_tokens, self.ignore_eos, self.seed, line.text.strip()])
        return f"{line.number}-{hashlib.sha256(settled.encode()).hexdigest()[:16]}"


def answer_file(settings: Settings, path: Path, output_path: Path | None, as_json: bool) -> int:
    """Returns the exit status."""
    settings = dataclasses.replace(settings, device=str(device_of(settings.device)))
    with RequestsFile(path) as requests:
        output: AnswerFile | Printer = Printer(settings.model, as_json)
        if output_path is not None:
            output = AnswerFile(output_path, settings.model, set(map(settings.key, requests)), path.name)
        job = _Job(settings, requests, output)
        try:
            job.serve_and_close()
        except KeyboardInterrupt:
            job.report("Stopped", output_path)
            raise
        except BrokenPipeError:
            raise
        except (OSError, RuntimeError) as error:
            note(f"prelayer: error: {describe(error)}")
            job.report("Stopped", output_path)
            return 1
    job.report("Done", output_path)
    return int(job.num_failed > 0)


class _Job:
    def __init__(self, settings: Settings, requests: RequestsFile, output: AnswerFile | Printer) -> None:
        self._settings, self._requests, self._output = settings, requests, output
        self._open: dict[int, Origin] = {}  # by the index of the answer
        self._num_answered = self.num_failed = self._num_prompt_tokens = self._num_new_tokens = 0
        self._start: float | None = None

    def serve_and_close(self) -> None:
        is_cut_short = True
        try:
            self._serve()
            is_cut_short = False
        finally:
            self._output.close(is_cut_short)

    def report(self, outcome: str, output_path: Path | None) -> None:
        num_earlier = len(self._output.done)
        num_left = self._requests.count - num_earlier - self._num_answered - self.num_failed
        counts = [f"{self._num_answered} answered", f"{self.num_failed} failed"]
        counts += [f"{n} {what}" for n, what in ((num_earlier, "answered before"), (num_left, "left")) if n]
        speed = ""
        if self._start is not None:
            seconds, new = time.perf_counter() - self._start, self._num_new_tokens
            tokens = f"{self._num_prompt_tokens} prompt tokens and {new} new"
            speed = f"; {tokens} in {seconds:.1f} s, {new / seconds:.1f} new tokens/s"
        if num_left and output_path is None:
            note("The finished answers are printed. With --output FILE, a job can go on from where it stopped.")
        elif num_left:
            note(f"The finished answers are in {output_path}. Run the same command to go on.")
        note(f"{outcome}: {', '.join(counts)}{speed}")

    def _serve(self) -> None:
        for origin, outcome in self._lines():  # a bad line is reported before the model loads
            if isinstance(outcome, Answer):
                self._write(origin, outcome)
        if not (count := self._requests.count - len(self._output.done) - self.num_failed):
            return
        note(f"Loading {self._settings.model} on {self._settings.device}")
        with LLM(**vars(self._settings), base_dir=self._requests.folder) as llm:
            self._start = time.perf_counter()
            with (
                tqdm(total=count, unit="request", disable=None, leave=False, miniters=0) as self._bar,
                closing(llm.stream(self._good_requests(), on_tokens=self._count_tokens)) as answers,
            ):
                for answer in answers:
                    with tqdm.external_write_mode():
                        self._write(self._open.pop(answer.index), answer)
                    self._bar.update()

    def _lines(self) -> Iterator[tuple[Origin, Request | Answer]]:
        """Those that have no answer yet. An Answer has the error of a bad one."""
        seeds, parser = Seeds(self._settings.seed), RequestParser()
        for ordinal, line in enumerate(self._requests, start=1):
            origin, fields = Origin(ordinal, line.number, self._settings.key(line)), {}
            try:
                outcome: Request | Answer = (request := parser.parse(fields := line.fields()))
                request.seed, origin = seeds.of(request), origin._replace(label=label_of(request))
            except ValueError as error:
                outcome = Answer(-1, id_of(fields), metadata=fields.get("metadata"), error=str(error))
            if origin.key not in self._output.done:
                yield origin._replace(endpoint=endpoint_of(fields)), outcome

    def _good_requests(self) -> Iterator[Request]:
        good = ((origin, outcome) for origin, outcome in self._lines() if isinstance(outcome, Request))
        for index, (origin, request) in enumerate(good):
            self._open[index] = origin
            yield request

    def _count_tokens(self, count: int) -> None:
        self._num_new_tokens += count
        self._bar.set_postfix_str(f"{self._num_new_tokens} new tokens", refresh=False)
        self._bar.update(0)

    def _write(self, origin: Origin, answer: Answer) -> None:
        if answer.error is not None:
            answer.error = f"{self._requests.path.name}, line {origin.line}: {shortened(answer.error, 2000)}"
            note(f"prelayer: error: {answer.error}")
        self._output.write(origin, answer)
        self._num_answered += answer.error is None
        self.num_failed += answer.error is not None
        self._num_prompt_tokens += answer.prompt_tokens
