"""Races prelayer's engine against vLLM. `prepare` a folder, run each side on it, then `collect` the rounds."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.race import with_prelayer, with_vllm
from benchmarks.race.jobs import JOBS, MODELS, RACED, START, Folder, Job
from benchmarks.race.referee import Referee, collect
from benchmarks.timing import Figure

_SIDES = {
    "prelayer": ("prelayer", "time prelayer.engine.LLM"),
    "vllm": ("vLLM", "time vLLM"),
    "command": ("prelayer generate", "time the command, in a new process for each round and without its start"),
    "profile": ("profile", "time prelayer's kernels by kind, in one round of each job on a GPU"),
    "floor": ("floor", "work out each job's floor from this device's matmul and copy rates"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("prepare", help="write the models (18 GB), images and requests").add_argument
    add("folder", type=Path)
    add("--rounds", type=int, default=3, help="the most that a process can run (default: %(default)s)")
    add("--tiny", action="store_true", help="tiny models and jobs, for a CPU")
    for name, (label, text) in _SIDES.items():
        add = commands.add_parser(name, help=text).add_argument
        add("folder", type=Path)
        add("--out", type=Path, help="the CSV that each round is appended to (default: rounds.csv in the folder)")
        add("--device", choices=["cuda", "cpu"], help="default: cpu for a tiny folder, or else cuda")
        add("--label", default=label, help="the contender's name (default: %(default)s)")
        if name != "floor":
            add("--model", choices=MODELS, default=MODELS[0])
            add("--jobs", nargs="+", choices=[job.name for job in JOBS], help="default: all of the model's")
        if name not in ("floor", "profile"):
            add("--rounds", type=int, help="default: all that are prepared. 0 only fills the compile caches")
        if name == "vllm":
            add("--cache-gb", type=float, help="a fixed KV cache, so that several engines fit the GPU")
            add("--options", type=json.loads, default={}, metavar="JSON", help="more engine arguments")
        if name == "command":
            add("--workers", type=int, help="run on Ray")
    add = commands.add_parser("collect", help="take the medians").add_argument
    add("logs", type=Path, nargs="+", metavar="CSV")
    add("--out", type=Path, help="default: the stored results, and the tables in the docs are then updated")
    return parser


def _run(args: argparse.Namespace, folder: Folder, jobs: list[Job], rounds: int) -> None:
    device = torch.device(args.device or ("cpu" if folder.is_tiny else "cuda"))
    label = args.label + (f" --workers {args.workers}" if vars(args).get("workers") else "")
    referee = Referee(folder, args.out or folder.path / "rounds.csv", label, device)
    if args.command == "floor":
        from benchmarks.race.floors import floors

        with referee.turn():
            referee.record(floors(folder, device))
    elif args.command == "profile":
        if device.type != "cuda":
            raise SystemExit(f"profile needs --device cuda, got {device}")
        from benchmarks.race.profile import profiles

        with referee.turn():
            referee.record(profiles(folder, args.model, [job for job in jobs if job is not START], device, label))
    elif args.command == "command":
        for turn, job in ((turn, job) for turn in range(rounds) for job in jobs if job is not START):
            with referee.turn():
                seconds = with_prelayer.command_seconds(folder, job, turn, device, args.workers)
                referee.record([Figure(job.title, "time", label, seconds, unit="s")])
    elif args.command == "vllm":
        referee.race(with_vllm.engine(folder, args.model, device, args.cache_gb, args.options), jobs, rounds)
    else:
        referee.race(with_prelayer.engine(folder.path / args.model, device), jobs, rounds)


def main(argv: list[str] | None = None) -> None:
    args = (parser := _parser()).parse_args(argv)
    if args.command == "prepare":
        from benchmarks.race.prepare import prepare

        prepare(Folder(args.folder.resolve(), args.rounds, args.tiny))
    elif args.command == "collect":
        collect(args.logs, args.out or report.RESULTS / "race-cuda.csv")
        if not args.out:
            report.main()
    elif args.command == "floor":
        _run(args, Folder.open(args.folder), [], 0)
    else:
        known = RACED if args.command == "vllm" else JOBS
        folder, own = Folder.open(args.folder), {job.name: job for job in known if job.model == args.model}
        if others := [name for name in args.jobs or () if name not in own]:
            parser.error(f"--model {args.model} has the jobs {', '.join(own)}, got {', '.join(others)}")
        rounds = folder.rounds if vars(args).get("rounds") is None else args.rounds
        if not 0 <= rounds <= folder.rounds:
            parser.error(f"--rounds must be from 0 to the {folder.rounds} that are prepared, got {rounds}")
        _run(args, folder, [own[name] for name in dict.fromkeys(args.jobs or own)], rounds)


if __name__ == "__main__":
    main()
