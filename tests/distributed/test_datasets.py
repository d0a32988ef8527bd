"""`integrations.ray.generate` on real Ray, against `LLM.generate`."""

from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from prelayer.engine import LLM
from support.loopback import Namespace
from support.ray_jobs import FATAL, ask_about

ray = pytest.importorskip("ray")

REQUESTS = [{"id": i, "prompt": f"w{i % 7}", "temperature": -1 if i == 9 else i % 2} for i in range(70)]
GOOD = [f"{i}.png" for i in range(5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llava):
    folder = tmp_path_factory.mktemp("datasets")
    rows = [request | {"text": f"mine {request['id']}", "tags": [request["id"]]} for request in REQUESTS]
    pq.write_table(pa.Table.from_pylist(rows), folder / "requests.parquet")
    (folder / "images").mkdir()
    for i, name in enumerate([*GOOD, f"{FATAL}.png", "raising.png"]):
        Image.new("RGB", (40, 40), (40 * i, 255 - 40 * i, 99)).save(folder / "images" / name)
    (folder / "images" / "damaged.png").write_text("no image")
    with Namespace() as namespace:
        status, _, err = namespace.run("on_datasets", folder, tiny_llava)
    assert status == 0, err
    return folder


@pytest.fixture(scope="module")
def llm(tiny_llava):
    with LLM(tiny_llava, device="cpu", seed=5, max_new_tokens=6) as llm:
        yield llm


@pytest.fixture(scope="module")
def by_name(folder):
    rows = pq.read_table(folder / "from_images").to_pylist()
    assert len(rows) == len(GOOD) + 3
    return {Path(row["path"]).name: row for row in rows}


def test_parquet_to_parquet_keeps_the_columns(folder, llm):
    rows = pq.read_table(folder / "from_table").sort_by("id").to_pylist()
    assert [(row["input_text"], row["tags"]) for row in rows] == [(f"mine {i}", [i]) for i in range(len(REQUESTS))]
    assert [(row["token_ids"] or [], row["text"] or "", row["error"]) for row in rows] == [
        (answer.token_ids, answer.text, answer.error) for answer in llm.generate(REQUESTS)
    ]
    assert [row["id"] for row in rows if row["error"]] == [9]


def test_images_to_parquet(folder, by_name, llm):
    files = [{"path": name, "bytes": (folder / "images" / name).read_bytes()} for name in GOOD]
    answers = llm.generate(ask_about(None, file) for file in files)
    assert [(by_name[name]["bytes"], by_name[name]["token_ids"]) for name in GOOD] == [
        (file["bytes"], answer.token_ids) for file, answer in zip(files, answers, strict=True)
    ]


def test_a_bad_row_gets_an_error(by_name):
    assert by_name["raising.png"]["error"] == "KeyError: 'byte'"
    assert "cannot be read" in by_name["damaged.png"]["error"]


def test_a_request_that_kills_every_worker_fails_alone(folder, by_name):
    assert by_name[f"{FATAL}.png"]["error"].startswith("its worker died at each of 3 tries")
    assert (folder / "deaths").read_text() == "..."
    assert {name for name, row in by_name.items() if not row["error"]} == set(GOOD)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"dataset": []}, r"dataset must be a ray.data.Dataset, got \[\]"),
        ({"model": 3}, "model must be a hub id or a folder, .* got 3"),
        ({"request": "prompt"}, "request must be a function from a row to a request, got 'prompt'"),
        ({"workers": 0}, "workers must be from 1 to .*, got 0"),
        ({"device": "cuda:1"}, "device must be cpu or cuda, .* got 'cuda:1'"),
        ({"max_tokens": 3}, "max_tokens is no keyword of LLM"),
        ({"defaults": {"n": 0}}, "defaults: n must"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, message, monkeypatch):
    from prelayer.integrations.ray import generate
    from ray.data import Dataset

    monkeypatch.setattr(ray, "init", pytest.fail)
    with pytest.raises((TypeError, ValueError), match=message):
        generate(**{"dataset": mock.Mock(Dataset), "model": "m"} | arguments)
