"""Serve plain prompts, prompt embeddings and soft prompts together, greedily."""

import argparse
import json
import logging
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from prelayer._text import printable
from prelayer.cli.requests_file import Line, read_requests, token_ids
from prelayer.cli.terminal import note, positive
from prelayer.state.place import Place

if TYPE_CHECKING:
    from prelayer.integrations.serving import Result

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLE = Path(__file__).resolve().parent.parent / "example" / "requests.jsonl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, metavar="M", help="a hub id or a folder (default: %(default)s)")
    add("--requests", type=Path, metavar="FILE", help="a JSON object per line (default: a built-in example)")
    add("--max-new-tokens", type=positive, default=32, metavar="N", help="per request (default: %(default)s)")
    add("--max-batch-tokens", type=positive, default=256, metavar="N", help="per step (default: %(default)s)")
    add(
        "--max-adapters",
        type=positive,
        default=64,
        metavar="N",
        help="on the device at once; requests for others wait (default: %(default)s)",
    )
    add(
        "--dtype",
        choices=["auto", "float32", "float16", "bfloat16"],
        default="auto",
        help="auto is float32 on a CPU, and the model's own on a GPU",
    )
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--ignore-eos", action="store_true", help="go on past an end-of-sequence token")
    add("--no-compile", action="store_true", help="skip torch.compile, whose first run takes a minute or so")


def run(args: argparse.Namespace) -> int:
    lines = read_requests(args.requests or _EXAMPLE)
    device = Place(args.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    model, tokenizer = _load_model(args.model, args.dtype, device)
    if args.requests is None:
        note(f"Serving the built-in example. The question: {lines[0].fields['prompt']!r}")
        question = torch.tensor(token_ids(lines[0], tokenizer), device=device)
        lines.append(Line("the question as embeddings", {}, None, model.get_input_embeddings()(question).detach()))

    results = _serve(args, lines, model, tokenizer)
    for number, (line, result) in enumerate(zip(lines, results, strict=True), start=1):
        answer: dict[str, Any]
        if result.error is None:
            answer = {
                "token_ids": result.token_ids,
                "text": tokenizer.decode(result.token_ids, skip_special_tokens=True),
            }
        else:
            answer = {"error": f"{line.source}: {result.error}"}
            note(f"prelayer: error: {answer['error']}")
        if args.json:
            print(json.dumps(answer))
        else:
            print(printable(f"[{number}] {line.label}\n" + textwrap.indent(answer.get("text", "(failed)"), "    ")))
    return int(any(result.error is not None for result in results))


def _load_model(name: str, dtype: str, device: torch.device) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this command needs transformers: install prelayer with its [generate] extra") from error

    note(f"Loading {name} on {device}")
    dtype = "float32" if dtype == "auto" and device.type == "cpu" else dtype
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        return model.to(device), transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub client, the config classes and safetensors each have their own
        raise ValueError(f"--model {name} cannot be loaded: {error}") from error


def _serve(args: argparse.Namespace, lines: list[Line], model: Any, tokenizer: Any) -> list["Result"]:
    from tqdm import tqdm

    from prelayer.integrations.serving import Request, Result, generate

    requests = []
    for line in lines:
        try:
            if line.error is None:
                requests.append(Request(token_ids(line, tokenizer), None, line.prompt_embeds, line.adapter))
        except ValueError as error:
            line.error = str(error)
    if requests and not args.no_compile:
        note("The first steps wait for torch.compile, a minute or so; --no-compile skips it")
        # The engine keeps its cache out of the graph, so Dynamo would warn about each layer's attention.
        logging.getLogger("torch._dynamo.convert_frame").setLevel(logging.ERROR)
    eos = model.generation_config.eos_token_id
    with tqdm(total=len(requests) * args.max_new_tokens, desc="Generating", unit="token") as bar:
        served = generate(
            model,
            requests,
            max_new_tokens=args.max_new_tokens,
            max_batch_tokens=args.max_batch_tokens,
            max_adapters=args.max_adapters,
            eos_token_id=None if args.ignore_eos else tokenizer.eos_token_id if eos is None else eos,
            compile=not args.no_compile,
            on_progress=bar.update,
        )
    answers = iter(served)
    return [next(answers) if line.error is None else Result(error=line.error) for line in lines]
