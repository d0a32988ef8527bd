"""Starts vLLM's OpenAI server, where each soft prompt is a model name."""

import argparse
import importlib.util
import json

from prelayer._checks import show
from prelayer.cli.terminal import positive
from prelayer.integrations.vllm.catalogue import Source
from prelayer.integrations.vllm.server import start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or we would take flags of vLLM's that start as ours do
    parser.usage = "%(prog)s MODEL --prompt-adapters NAME=PATH ... [options] [vLLM's flags]"
    parser.epilog = "MODEL and every other flag go to vLLM: see `vllm serve --help`."
    add_prompt_adapters(
        parser, 'a PEFT folder or hub id; for a multitask adapter, {"name": ..., "path": ..., "task_id": ...}'
    )
    parser.add_argument(
        "--max-prompt-adapters", type=positive, default=64, metavar="N", help="how many stay in memory (default: 64)"
    )
    parser.add_argument(
        "--max-prompt-adapter-token", type=positive, metavar="N", help="the most virtual tokens in an adapter"
    )
    parser.add_argument("--enable-prompt-adapter", action="store_true", help="vLLM 0.9 needed this; it does nothing")


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("prelayer serve needs vLLM: install prelayer in vLLM's environment")
    start.serve(args.other_flags, args.prompt_adapters, args.max_prompt_adapters, args.max_prompt_adapter_token)
    return 0


def add_prompt_adapters(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "--prompt-adapters", nargs="+", action="extend", default=[], type=_source, metavar="NAME=PATH", help=help
    )


def _source(text: str) -> Source:
    if text.startswith("{"):
        try:
            source = Source(**json.loads(text))
        except (TypeError, ValueError, RecursionError) as error:
            raise argparse.ArgumentTypeError(f"must be JSON with name, path and task_id, got {show(text)}") from error
    else:
        source = Source(*text.partition("=")[::2])
    if not all(isinstance(field, str) and field for field in (source.name, source.path)):
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, got {show(text)}")
    return source
