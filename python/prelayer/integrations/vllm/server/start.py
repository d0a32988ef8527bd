"""Checks the flags and the adapters, and then hands over to `vllm serve`."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from prelayer._checks import show
from prelayer.integrations.vllm import internals, penalties
from prelayer.integrations.vllm.catalogue import Limits, Source, checked_entries
from prelayer.integrations.vllm.embeds import check_scaling
from prelayer.integrations.vllm.server.middleware import Middleware
from prelayer.integrations.vllm.server.names import Plan


def serve(flags: Sequence[str], sources: Sequence[Source], max_loaded: int, max_rows: int | None) -> None:
    """Runs `vllm serve` with these flags, once every adapter has been checked against the model's config."""
    internals.require_names(internals.SERVER, "prelayer serve")
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    parser, command = FlexibleArgumentParser(prog="prelayer"), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *flags])
    configure_logging_from_args(args)
    if sources:
        _keep_to_python_routes(args)
    command.validate(args)
    if sources:
        args.model = args.model_tag or args.model
        names = [*(args.served_model_name or [args.model]), *(lora.name for lora in args.lora_modules or ())]
        entries = checked_entries(sources, names, _limits(args)._replace(max_rows=max_rows))
        args.prelayer = Plan(entries, max_loaded, args.enable_prompt_embeds)
        args.enable_prompt_embeds = True
        os.environ[penalties.SERVING] = "1"
        args.middleware = [f"{Middleware.__module__}.{Middleware.__name__}", *args.middleware]
    command.cmd(args)


def _keep_to_python_routes(args: Any) -> None:
    from vllm import envs

    for name, is_set in (
        ("--grpc", args.grpc),
        ("--grpc-port", args.grpc_port is not None),
        ("VLLM_USE_RUST_FRONTEND", envs.VLLM_USE_RUST_FRONTEND),
        ("VLLM_SKIP_MODEL_NAME_VALIDATION", envs.VLLM_SKIP_MODEL_NAME_VALIDATION),
    ):
        if is_set:
            raise ValueError(f"{name} cannot go with --prompt-adapters: the base model could answer under their names")
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # or "auto" could choose it


def _limits(args: Any) -> Limits:
    from vllm.engine.arg_utils import AsyncEngineArgs

    config = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise ValueError(f"--prompt-adapters needs a decoder that generates text, which {show(args.model)} is not")
    check_scaling(config.hf_config)
    return Limits(internals.width(config), config.dtype, config.max_model_len)
