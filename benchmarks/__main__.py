"""Runs benchmark suites and writes a CSV for each. Without --out, it then updates the tables and chart in docs."""

import argparse
import importlib
import itertools
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.results_file import conditions, hardware, save
from benchmarks.timing import Figure

SUITES = (
    "generate",
    "step",
    "memory",
    "rotary",
    "gradients",
    "shapes",
    "cache",
    "positions",
    "adapters",
    "models",
    "towers",
    "scaling",
    "vllm",
    "ray_driver",
)


def show(group: list[Figure]) -> None:
    ours, *others = group
    cells = [f"{other.contender} {other.median:.2f} ({other.median / ours.median:.2f}x)" for other in others]
    print(f"{ours.work:48} {ours.mode:9}{ours.median:10.2f} {ours.unit} | " + " | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=report.RESULTS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"{hardware(args.device)}, torch {torch.__version__}. In brackets: that time over prelayer's.")
    for suite in args.suites or SUITES:
        torch.manual_seed(0)
        figures: list[Figure] = []
        with torch.no_grad():
            results = importlib.import_module(f"benchmarks.{suite}").run(args.device)
            for _, group in itertools.groupby(results, lambda figure: figure[:2]):
                show(rivals := list(group))
                figures += rivals
                save(figures, args.out / f"{suite}-{args.device.type}.csv", conditions(hardware(args.device)))
    if args.out == report.RESULTS:
        report.main()


main()
