"""http: URLs, from a server on loopback."""

import http.server
import io
import queue
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from prelayer.engine import LLM, Answer
from prelayer.engine.inputs import prefetch, sources
from support.chats import asking, noise, own_answer, showing

noise(0).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
PATIENCE = 60  # seconds, which only a failing test waits


@pytest.fixture
def server(monkeypatch):
    """A path such as /503/drop/200 gives these answers in turn. /held answers once `release` is set."""
    state = SimpleNamespace(asked=[], release=threading.Event(), holding=threading.Semaphore(0))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            steps = self.path.split("/")[1:]
            step = steps[min(state.asked.count(self.path), len(steps) - 1)]
            state.asked.append(self.path)
            if step == "drop":
                return
            self.send_response(int(step) if step.isdigit() else 200)
            self.send_header("Location", "/200")
            if length := {"cut": len(PNG) + 1, "declared": 2**28 + 1}.get(step):
                self.send_header("Content-Length", length)
            self.end_headers()
            if step == "held":
                state.holding.release()
                while not state.release.wait(0.1):
                    self.wfile.write(b"x" * (self.path == "/held/dripping"))
            self.wfile.write(PNG * 4 if step == "long" else PNG)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sources, "RETRY_PAUSES", (0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.handle_error = lambda *_: None
        threading.Thread(target=running.serve_forever, daemon=True).start()
        state.address = f"http://127.0.0.1:{running.server_port}"
        yield state
        state.release.set()
        running.shutdown()


def test_nothing_is_fetched_without_the_flag(llava, server):
    with LLM(*llava) as llm:
        assert "needs --allow-remote-media" in llm.generate([asking(f"{server.address}/200")])[0].error
    assert not server.asked


def test_transient_failures_are_tried_three_times(llava, server, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FETCH_BYTES", 2 * len(PNG))
    good = ["/302", "/503/200", "/429/drop/200", "/cut/500/200", "/a b é.png", "/c%20d.png#page=1"]
    bad = {
        "/404/200": (1, "the server answers 404 Not Found"),
        "/503/502/500/200": (3, "the server answers 500 Internal Server Error, at the last of 3 tries"),
        "/cut": (3, "without sending complete message body"),
        "/declared": (1, "larger than the limit"),
        "/long": (1, "larger than the limit"),
    }
    expected = own_answer(*llava, showing(noise(0)))
    with LLM(*llava, max_new_tokens=6, allow_remote_media=True) as llm:
        answers = llm.generate([asking(server.address + path) for path in [*good, *bad]])
    assert [answer.error or answer.token_ids for answer in answers[: len(good)]] == [expected] * len(good)
    assert {"/a%20b%20%C3%A9.png", "/c%20d.png"} < set(server.asked)
    for (path, (tries, reason)), answer in zip(bad.items(), answers[len(good) :], strict=True):
        assert f"{path}' cannot be read" in answer.error
        assert reason in answer.error
        assert server.asked.count(path) == tries


def test_the_time_limit_holds_for_all_tries_together(llava, server, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FETCH_SECONDS", 2.0)
    monkeypatch.setattr(sources, "RETRY_PAUSES", (PATIENCE, PATIENCE))
    with LLM(*llava, allow_remote_media=True) as llm:
        for answer in llm.generate([asking(server.address + path) for path in ("/held/dripping", "/503/200")]):
            assert "takes more than the limit of 2 seconds" in answer.error


def test_slow_urls_hold_up_no_other_request(llava, server, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_FETCHING", 3)
    slow, others = [asking(f"{server.address}/held")] * 20, [{"prompt": "w1"}, showing(noise(1))]
    with LLM(*llava, max_new_tokens=6, allow_remote_media=True) as llm, closing(llm.stream(slow + others)) as stream:
        assert {(answer.index, answer.error) for answer in (next(stream), next(stream))} == {(20, None), (21, None)}
        assert all(server.holding.acquire(timeout=PATIENCE) for _ in range(3))
        assert len(server.asked) == 3
        server.release.set()
        answers = [answer.error or answer.token_ids for answer in stream]
    assert answers == [own_answer(*llava, showing(noise(0)))] * 20


def test_remote_requests_are_read_and_prepared_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_FETCHING", 2)
    monkeypatch.setattr(prefetch, "MAX_REMOTE", 5)
    read, started, release = queue.SimpleQueue(), queue.SimpleQueue(), threading.Event()

    def prepare():
        started.put(threading.current_thread())
        release.wait(PATIENCE)
        return [SimpleNamespace(prompt_len=10)]

    def tasks():
        for index in range(100):
            read.put(index)
            yield Answer(index), prefetch.Remote(prepare)

    with closing(prefetch.Prefetcher(tasks(), max_tokens=10, num_threads=1)) as prefetcher:
        assert [read.get(timeout=PATIENCE) for _ in range(5)] == list(range(5))
        threads = [started.get(timeout=PATIENCE) for _ in range(2)]
        release.set()
        for thread in threads:
            thread.join(PATIENCE)
        assert (read.qsize(), started.qsize()) == (0, 0)
        taken = []
        while not prefetcher.is_done:
            taken += prefetcher.take(10, is_idle=True)
        assert len(taken) == 100
