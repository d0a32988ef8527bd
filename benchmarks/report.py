"""Turns the CSVs in benchmarks/results into the tables of README.md and docs/benchmarks.md, and their chart."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.race.jobs import WITH_FIELDS

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
# A page asks for a table by the name of its CSV, or as "headline", or as one of _OF_THE_RACE.
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADLINE = {
    "step, decode 256": "Step: 256 decodes",
    "step, video 8192": "Step: 8192 tokens, video",
    "step, embeddings 8192": "Step: 8192 tokens, prompt embeddings",
    "step, mixed 8192": "Step: 8192 tokens, mixed",
    "rotary, 256, bfloat16": "M-RoPE: 256 tokens",
    "rotary, 8192, bfloat16": "M-RoPE: 8192 tokens",
    "norm, rotary and write, 256, bfloat16": "Norm, RoPE and cache write: 256 tokens",
    "norm, rotary and write, 8192, bfloat16": "Norm, RoPE and cache write: 8192 tokens",
}
_WITH_FIELDS = [job.title for job in WITH_FIELDS]
_COLOURS = {"prelayer": "#0b6e4f", "vLLM": "#d1495b", "SGLang": "#edae49", "torch.compile": "#8d99ae"}

Races = dict[tuple[str, str], dict[str, dict[str, str]]]  # (work, mode) -> contender -> its row


def read(name: str) -> Races:
    races: Races = {}
    with (RESULTS / f"{name}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            races.setdefault((row["work"], row["mode"]), {})[row["contender"]] = row
    return races


def headline() -> dict[str, dict[str, float]]:
    """Each label names its GPU. vLLM's time is the lesser of its Triton kernels' and its CUDA kernels'."""
    races, rows = read("step-cuda") | read("rotary-cuda") | read("cache-cuda"), {}
    for work, label in _HEADLINE.items():
        race = races[work, "replay"]
        gpu = race["prelayer"]["hardware"].removeprefix("NVIDIA ").split()[0]
        times = rows[f"{label} ({gpu})"] = {name: float(row["median"]) for name, row in race.items()}
        times["vLLM"] = min(times["vLLM"], times.pop("vLLM, CUDA", math.inf))
    return rows


def _number(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 1000 else 0}f}"


def _markdown(header: list[str], num_labels: int, rows: Iterable[list[str]]) -> str:
    rule = ["---"] * num_labels + ["--:"] * (len(header) - num_labels)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *rows))


def _race_table(races: Races) -> str:
    def cell(work: str, name: str, mode: str = "time", show: Callable[[float], str] = _number) -> str:
        row = races.get((work, mode), {}).get(name)
        return show(float(row["median"])) if row else ""

    rows = []
    for (work, mode), race in races.items():
        if mode == "time" and {"prelayer", "vLLM"} & set(race) and work not in _WITH_FIELDS:
            times = [float(race[name]["median"]) for name in ("prelayer", "vLLM") if name in race]
            ratio = f"{times[1] / times[0]:.2f}" if len(times) == 2 else ""
            busy = [cell(work, name, "GPU busy", "{:.0f}%".format) for name in ("prelayer", "vLLM")]
            seconds = cell(work, "prelayer"), cell(work, "vLLM"), ratio, cell(work, "floor")
            rows.append([work, *seconds, " / ".join(share or "?" for share in busy) if any(busy) else ""])
    header = ["Job", "prelayer, s", "vLLM, s", "Ratio", "Floor, s", "GPU busy, prelayer / vLLM"]
    return _markdown(header, 1, rows)


def _variants_table(races: Races) -> str:
    rows = [
        [work, name, *(_number(float(row[column])) for column in ("median", "spread"))]
        for (work, mode), race in races.items()
        if mode == "time" and set(race) - {"prelayer", "vLLM", "floor"}
        for name, row in race.items()
        if name != "floor"
    ]
    return f"{_markdown(['Job', 'Contender', 'Median, s', 'Range, s'], 2, rows)}\n{_conditions(races)}\n"


def _fields_table(races: Races) -> str:
    times = {work: float(races[work, "time"]["prelayer"]["median"]) for work in ("128 JPEGs", *_WITH_FIELDS)}
    rows = [[work, _number(time), f"{time / times['128 JPEGs'] - 1:+.0%}"] for work, time in times.items()]
    return _markdown(["Job", "Seconds", "Cost"], 1, rows)


def _profile_table(races: Races) -> str:
    rows: dict[str, dict[str, str]] = {}
    for (work, kind), race in races.items():
        if "profile" in race:
            ours, *floor = (_number(float(race[name]["median"])) for name in ("profile", "floor") if name in race)
            rows.setdefault(work, {})[kind] = f"{ours} ({floor[0]})" if floor else ours
    kinds = list(next(iter(rows.values()), ()))
    return _markdown(["Seconds (floor)", *kinds], 1, ([work, *map(row.get, kinds)] for work, row in rows.items()))


def _conditions(races: Races) -> str:
    top = next(row for race in races.values() for row in race.values())
    return f"{top['hardware']}; torch {top['torch']}; {top['date']}."


def _gpus_fed(races: Races) -> str:
    rate = float(read("ray_driver-cpu")["100000 requests", "passed on"]["prelayer"]["median"])
    each = 1024 / float(races["1024 JPEGs", "time"]["prelayer"]["median"])
    return (
        f"One GPU answers {each:.0f} requests a second in [the race's](#beside-vllm) 1024 JPEGs, so the driver's "
        f"{rate:.0f} would feed {rate // each:.0f}. That is an estimate, and leaves out the hashing of media.\n"
    )


_OF_THE_RACE = {
    "race": _race_table,
    "variants": _variants_table,
    "profile": _profile_table,
    "fields": _fields_table,
    "gpus": _gpus_fed,
}


def table(name: str) -> str:
    if show := _OF_THE_RACE.get(name):
        return show(read("race-cuda"))
    if name == "headline":
        names = ["prelayer", "floor", "vLLM", "SGLang", "torch.compile"]
        rows = [[label, *(_number(t[n]) if n in t else "" for n in names)] for label, t in headline().items()]
        return _markdown(["Microseconds", *names], 1, rows)
    races = read(name)
    names = list(dict.fromkeys(contender for race in races.values() for contender in race))
    rows = []
    for (work, mode), race in races.items():
        first = next(iter(race.values()))
        cells = {first["contender"]: _number(ours := float(first["median"]))}
        for row in list(race.values())[1:]:
            cells[row["contender"]] = f"{_number(float(row['median']))} ({float(row['median']) / ours:.2f})"
        rows.append([work, mode, first["unit"].replace("us", "µs"), *(cells.get(n, "") for n in names)])
    return f"{_markdown(['Work', 'Mode', 'Unit', *names], 3, rows)}\n{_conditions(races)}\n"


def filled(page: Path) -> str:
    return _TABLE.sub(lambda found: found[1] + table(found[2]) + found[3], page.read_text())


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes, y, ticks = figure.subplots(), 0, {}
    for label, times in headline().items():
        names = [name for name in _COLOURS if name in times]
        for i, name in enumerate(names):
            ratio = times[name] / times["floor"]
            axes.bar_label(axes.barh(y + i, ratio, 0.9, color=_COLOURS[name], label=name), [f"{ratio:.2f}"], padding=3)
        ticks[label], y = y + (len(names) - 1) / 2, y + len(names) + 1
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(list(ticks.values()), list(ticks))
    axes.set_xlabel("Time over that of one pass over the same bytes (lower is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles, loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    for page in PAGES:
        page.write_text(filled(page))
    draw(ROOT / "docs" / "benchmarks.png")


if __name__ == "__main__":
    main()
