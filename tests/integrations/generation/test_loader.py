"""The worker threads that prepare prompts."""

import threading
import time

import pytest
from prelayer.integrations.serving import Request
from prelayer.integrations.transformers.generation.job import Job
from prelayer.integrations.transformers.generation.requests import Options
from support.adapters import random_model


def run(tasks, count, on_result=lambda number, result: None, **options):
    Job(random_model("cpu"), Options(max_new_tokens=2, **options), on_result, lambda count: None).run(tasks, count)


def test_others_pass_a_request_that_is_slow_to_read(monkeypatch):
    monkeypatch.undo()
    order, others_are_done = [], threading.Event()

    def slow():
        others_are_done.wait(120)
        return Request([1])

    def keep(number, result):
        order.append((number, len(result.token_ids)))
        if len(order) == 3:
            others_are_done.set()

    run(enumerate([slow, *[lambda: Request([2])] * 3]), 4, keep)
    assert sorted(order[:3]) + order[3:] == [(1, 2), (2, 2), (3, 2), (0, 2)]


def test_requests_are_read_shortly_before_their_turn():
    read, ahead = [], []

    def keep(number, result):
        time.sleep(0.001)  # time for the workers to run ahead, if they would
        ahead.append(len(read) - len(ahead))

    tasks = ((i, lambda i=i: (read.append(i), Request([i] * 16))[1]) for i in range(200))
    run(tasks, 200, keep, max_batch_tokens=32)
    assert len(ahead) == 200
    assert max(ahead) <= 16


def test_a_fault_of_the_file_itself_ends_the_job():
    def tasks():
        yield 0, lambda: Request([1])
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        run(tasks(), 2)
