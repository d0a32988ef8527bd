"""Answer a file of requests: text, images, video, prompt embeddings and soft prompts, in the same batches."""

import argparse
import dataclasses
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from prelayer.cli.terminal import positive

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).resolve().parents[1] / "example" / "requests.jsonl"


class _TerminatedError(KeyboardInterrupt):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, metavar="M", help="a hub id or a folder (default: %(default)s)")
    add("--requests", type=Path, metavar="FILE", help="a JSON object per line (default: a built-in example)")
    add("--output", type=Path, metavar="FILE", help="append each answer here; the same command then resumes the job")
    add("--max-new-tokens", type=positive, default=32, metavar="N", help="if a request names none (default: 32)")
    add("--seed", type=_seed, metavar="N", help="make sampled answers repeat")
    add("--ignore-eos", action="store_true", help="go on past an end-of-sequence token")
    add("--allow-remote-media", action="store_true", help="fetch images and videos from http(s) URLs")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--dtype",
        choices=["auto", "float32", "float16", "bfloat16"],
        default="auto",
        help="auto is float32 on a CPU, and the model's own on a GPU",
    )
    add("--max-batch-tokens", type=positive, metavar="N", help="per step (default: fits the device)")
    add("--max-cache-tokens", type=positive, metavar="N", help="in the KV cache (default: fits the free memory)")
    add(
        "--max-adapters",
        type=positive,
        default=64,
        metavar="N",
        help="on the device at once; requests for others wait (default: %(default)s)",
    )
    add("--compile", action="store_true", help="use torch.compile, which pays only in long jobs")
    add("--no-compile", action="store_false", dest="compile", help="the default")


def run(args: argparse.Namespace) -> int:
    with _sigterm_as_interrupt():
        try:
            try:
                from prelayer.batch.job import Settings, answer_file
            except ImportError as error:
                raise ImportError(_why_missing(error)) from error
            settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})
            return answer_file(settings, args.requests or EXAMPLE, args.output, args.json)
        except _TerminatedError:
            return 128 + signal.SIGTERM


def _why_missing(error: BaseException) -> str:
    while error.__cause__:  # transformers reports any package that fails to load as a missing class of its own
        error = error.__cause__
    if isinstance(error, ImportError) and error.name:
        return f"{error}: install prelayer with its [generate] extra"
    return f"an installed package fails to load: {error}"


def _seed(text: str) -> int:
    return 0 if text == "0" else positive(text)


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise _TerminatedError

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    former = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, former)
