"""prelayer's side of the race against vLLM, at its tiny size, and the tables that are made of the rounds."""

import json

import pytest

from benchmarks import report
from benchmarks.race.__main__ import main
from benchmarks.race.jobs import JOBS, RACED, START, WITH_FIELDS, Folder
from benchmarks.race.referee import Reply, require_whole
from benchmarks.results_file import conditions, save
from benchmarks.timing import Figure


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("torchvision")
    main(["prepare", str(path := tmp_path_factory.mktemp("race")), "--tiny", "--rounds", "2"])
    return path


@pytest.fixture
def table(tmp_path, monkeypatch):
    def rows(name, *logs):
        main(["collect", *map(str, logs), "--out", str(tmp_path / "race-cuda.csv")])
        lines = report.table(name).splitlines()[2:]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]

    monkeypatch.setattr(report, "RESULTS", tmp_path)
    return rows


@pytest.mark.torchvision
def test_no_prompt_or_image_comes_twice(folder):
    requests = [json.loads(line) for path in folder.glob("requests/*") for line in path.read_text().splitlines()]
    starts = [(request.get("prompt") or request["messages"][0]["content"][0]["text"])[:8] for request in requests]
    images = [path.read_bytes() for path in folder.glob("images/*")]
    assert len(set(starts)) == len(starts) > len(images)
    assert len(set(images)) == len(images) == sum("messages" in request for request in requests) > 0


@pytest.mark.torchvision
def test_every_job_gets_a_time_and_a_floor(folder, table):
    main(["prelayer", str(folder), "--rounds", "1"])
    main(["prelayer", str(folder), "--model", "qwen3.5"])
    main(["floor", str(folder)])
    rows = table("race", folder / "rounds.csv")
    assert [row[0] for row in rows] == [job.title for job in RACED]
    assert [row[0] for row in table("fields", folder / "rounds.csv")][1:] == [job.title for job in WITH_FIELDS]
    assert all(float(row[1]) > 0 for row in rows)
    assert [row[0] for row in rows if not row[4]] == [START.title]


def test_the_tables_hold_medians(table, tmp_path):
    times = {"vLLM": [3.0, 9.0, 2.5], "prelayer": [2.0, 1.0, 4.0], "floor": [0.5], "vLLM, plugin": [2.75, 2.25]}
    figures = [Figure("One request", "time", name, t, unit="s") for name, own in times.items() for t in own]
    figures += [
        Figure("One request", "GPU busy", name, t, unit="%") for name, t in (("vLLM", 80.0), ("prelayer", 95.0))
    ]
    figures += [Figure("1024 JPEGs", "time", "vLLM", 20.0, unit="s")]
    figures += [Figure("One request", "Matmuls", name, t, unit="s") for name, t in (("floor", 0.25), ("profile", 0.75))]
    figures += [Figure("One request", "Other kernels", "profile", 0.5, unit="s")]
    for figure in figures:
        save([figure], log := tmp_path / "rounds.csv", conditions("a GPU"), append=True)
    assert table("race", log) == [
        ["1024 JPEGs", "", "20.0", "", "", ""],
        ["One request", "2.00", "3.00", "1.50", "0.50", "95% / 80%"],
    ]
    assert [row[1:] for row in table("variants", log)] == [
        ["prelayer", "2.00", "3.00"],
        ["vLLM", "3.00", "6.50"],
        ["vLLM, plugin", "2.50", "0.50"],
    ]
    assert table("profile", log) == [["One request", "0.75 (0.25)", "0.50"]]
    save(figures, other := tmp_path / "other.csv", conditions("another GPU"))
    with pytest.raises(ValueError, match="one machine"):
        table("race", log, other)


@pytest.mark.parametrize("reply", [Reply(63, 256, "a"), Reply(64, 255, "a")])
def test_a_side_that_does_less_work_gets_no_time(reply):
    job = next(job for job in JOBS if job.name == "one")
    require_whole(job, [Reply(64, 256, "a")])
    with pytest.raises(RuntimeError, match="one: "):
        require_whole(job, [reply])


@pytest.mark.parametrize("flags", [["--jobs", "hybrid"], ["--rounds", "3"]])
def test_a_job_that_is_not_prepared_is_refused(flags, tmp_path, capsys):
    Folder(tmp_path, 2, True).mark_ready()
    with pytest.raises(SystemExit):
        main(["prelayer", str(tmp_path), *flags])
    assert f"got {flags[1]}" in capsys.readouterr().err
