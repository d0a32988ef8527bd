"""Parquet files as requests and as answers."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prelayer.batch.job import Job
from prelayer.batch.table import Table
from support.chats import asking, noise


@pytest.fixture
def table(tmp_path):
    def write(**columns):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet", row_group_size=7)
        return "--requests", tmp_path / "in.parquet"

    return write


def rows(path, *names):
    return [tuple(row[name] for name in names) for row in pq.read_table(path).to_pylist()]


def test_images_in_any_form_go_through_the_chat_template(serve, table, tmp_path):
    noise(0).save(tmp_path / "a.png")
    data, expected = (tmp_path / "a.png").read_bytes(), serve([asking("a.png")])[1][0]["text"]
    structs = [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    for columns in ({"image": [data] * 2}, {"images": [[struct] for struct in structs]}, {"image": ["a.png"] * 2}):
        answers = serve(None, *table(**columns, prompt=["w1 w2"] * 2))[1]
        assert [answer.get("text") for answer in answers] == [expected] * 2
    _, (good, bare), _ = serve(None, *table(image=[structs[0], None], prompt=["w9", "w8"]), "--prompt", "w1 w2")
    assert (good["text"], good["prompt"], bare["error"]) == (expected, "w9", "in.parquet, row 2: it has no image")


def test_nested_fields_as_structs_or_as_json(serve, table, tmp_path):
    noise(0).save(tmp_path / "a.png")
    lines = [asking("a.png"), asking()]
    expected, messages = serve(lines)[1], [line["messages"] for line in lines]
    assert serve(None, *table(messages=messages))[1] == expected
    answers = serve(None, *table(messages=[*map(json.dumps, messages), "w1"]))[1]
    assert (answers[:2], "row 3: messages is text, but not valid JSON" in answers[2]["error"]) == (expected, True)


def test_other_columns_pass_through_and_may_change(serve, table, tmp_path):
    fields = {"id": [1.0, None], "prompt": ["w1", "w2"], "max_tokens": [2, None]}
    others = {"text": ["a", "b"], "at": pa.array([1, None], pa.timestamp("ns")), "x": [float("nan"), 0.5]}
    lines, output = tmp_path / "out.jsonl", tmp_path / "out.parquet"
    for path in (lines, output):
        assert serve(None, *table(**fields, **others, raw=[b"\0", b""]), "--output", path)[0] == 0
        err = serve(None, *table(**fields, **others, raw=[b"\1", b""], metadata=[{"k": 1}] * 2), "--output", path)[2]
        assert "Done: 0 answered, 0 failed, 2 answered before" in err
    first = json.loads(lines.read_text().splitlines()[0])
    passed = {"input_text": "a", "at": "1970-01-01 00:00:00.000000001", "x": None, "raw": "AQ==", "metadata": {"k": 1}}
    assert first.items() >= (passed | {"id": 1, "line": 1}).items()
    written = pq.read_table(output)
    assert written.select(["at", "raw", "metadata"]) == pq.read_table(
        tmp_path / "in.parquet", columns=["at", "raw", "metadata"]
    )
    assert (written["text"][0].as_py(), written["id"].to_pylist()) == (first["text"], [1, None])
    assert sorted(os.listdir(tmp_path)) == ["in.parquet", "out.jsonl", "out.parquet"]


def test_a_table_of_answers_is_resumed_stopped_or_finished(serve, table, tmp_path, monkeypatch):
    def stop_at_tenth(job, answer):
        record(job, answer)
        if next(calls) == 9:
            raise KeyboardInterrupt

    output, prompts, record = tmp_path / "out.parquet", [f"w{i}" for i in range(50)], Job.record
    expected = [
        (answer["text"], prompt)
        for answer, prompt in zip(serve([{"prompt": p} for p in prompts])[1], prompts, strict=True)
    ]
    monkeypatch.setattr(Job, "record", stop_at_tenth)
    for start in (25, 0):
        calls, flags = iter(range(100)), [*table(prompt=prompts[start:], label=prompts[start:]), "--output", output]
        status, _, err = serve(None, *flags)
        assert (status, f"{output}.partial.jsonl. Run the same command" in err) == (130, True)
        assert "Done: 15 answered" in serve(None, *flags)[2]
        assert rows(output, "text", "label") == expected[start:]
    assert sorted(os.listdir(tmp_path)) == ["in.parquet", "out.parquet", "requests.jsonl"]


def test_old_answers_beside_a_table_displace_none_of_its_own(serve, tmp_path):
    output = tmp_path / "out.parquet"
    for seed in (0, 1):
        noise(seed).save(tmp_path / "a.png")
        assert "Done: 1 answered" in serve([asking("a.png")], "--output", output)[2]
    (tmp_path / "out.parquet.stale.jsonl").rename(tmp_path / "out.parquet.partial.jsonl")
    assert "Done: 0 answered, 0 failed, 1 answered before" in serve(None, "--output", output)[2]


def test_lines_of_any_form_go_to_a_table(serve, tmp_path):
    batch = {"custom_id": "\ud800", "method": "POST", "url": "/v1/completions", "body": {"prompt": "w1"}}
    lines = [{"id": 1, "prompt": "w1", "n": 2, "top_logprobs": 1, "metadata": {"k": [1]}}, "", batch, "oops"]
    first, output = serve(lines)[1][0], tmp_path / "out.parquet"
    for count in (2, 0):
        assert f"Done: {count} answered, 1 failed" in serve(None, "--output", output)[2]
        assert rows(output, "line", "id", "metadata") == [(1, "1", '{"k": [1]}'), (3, r"\ud800", None), (4, None, None)]
        assert rows(output, "logprobs", "choices")[0] == (first["logprobs"], first["choices"])
        assert "line 4: the request: not valid JSON" in rows(output, "error")[2][0]


def test_a_table_that_is_not_the_job_s_own_is_left_alone(serve, table, tmp_path):
    def refused(path, *more):
        before = path.read_bytes(), sorted(os.listdir(tmp_path))
        status, _, err = serve(None, *flags, "--output", path, *more)
        assert (status, path.read_bytes(), sorted(os.listdir(tmp_path))) == (1, *before)
        return err

    flags, output = table(prompt=["w1"]), tmp_path / "out.parquet"
    serve(None, *flags, "--output", output)
    assert "is not a file of answers" in refused(tmp_path / "in.parquet")
    assert "comes from another --model" in refused(output, "--seed", 1)
    pq.write_table(pq.read_table(output).append_column("grade", [[5]]), output)
    assert "has the columns ['grade'], which this job would drop" in refused(output)
    output.write_text("notes")
    assert "cannot be read as parquet" in refused(output)


def test_an_unusable_table_gets_one_message(serve, table):
    assert "needs one of the columns prompt, " in serve(None, *table(question=["w1"]))[2]
    assert "--prompt asks about a column image or images" in serve(None, *table(photo=[b""]), "--prompt", "w1")[2]
    assert "holds no requests" in serve(None, *table(prompt=pa.array([], pa.string())))[2]


def test_memory_does_not_grow_with_a_row_group(tmp_path):
    images = pa.table({"image": [os.urandom(2**16) for _ in range(1024)]})
    pq.write_table(images, tmp_path / "in.parquet", write_batch_size=16)
    before = pa.total_allocated_bytes()
    with Table(tmp_path / "in.parquet", "w1", with_columns=True) as source:
        assert max(pa.total_allocated_bytes() for _ in source.entries()) - before < images.nbytes / 4


def test_too_many_rows_are_refused_unread(tmp_path):
    pq.write_table(pa.table({"prompt": pa.nulls(2**20 + 1)}), tmp_path / "in.parquet")
    with pytest.raises(ValueError, match="has 1048577 rows, more than the limit of 1048576"):
        Table(tmp_path / "in.parquet", None, with_columns=True)
