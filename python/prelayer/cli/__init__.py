"""The `prelayer` command. Results go to stdout; progress and errors go to stderr."""

import os
import sys
from collections.abc import Sequence

from prelayer._text import describe, note
from prelayer._version import __version__
from prelayer.cli import check, generate, info, inspect, serve, show
from prelayer.cli.terminal import Parser, text_output
from prelayer.ops import backend


@text_output()
def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="prelayer", description="Embeddings and rotary positions for LLM engines.")
    parser.add_argument("--version", action="version", version=f"prelayer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, serve, inspect, show, check, info):
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        if command is not serve:
            subparser.add_argument("--json", action="store_true", help="print JSON, for programs to read")
        subparser.set_defaults(run=command.run)
    args, others = parser.parse_known_args(argv)
    args.other_flags = others
    if others and args.run is not serve.run:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        backend.require_wanted()
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `prelayer ... | head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ImportError, OSError, TypeError, ValueError) as error:
        note(f"prelayer: error: {describe(error)}")
        return 1
    except KeyboardInterrupt:
        return 130
