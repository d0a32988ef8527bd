"""Engines and servers in process groups of their own, which end with the test, and with pytest if that is killed."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback

import httpx
import openai

PATIENCE = 900  # seconds. Only a hang takes this long, however busy the machine is
KEY = "a-key"
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,  # of the host's memory, which others may be using
    "enable_prefix_caching": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
_PR_SET_PDEATHSIG = 1

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])  # imported once, not by each


def _lead_a_group():
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _kill_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _answer(pipe, environment, function, args, kwargs):
    _lead_a_group()
    os.environ.update(environment)
    try:
        pipe.send((function(*args, **kwargs), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def apart(environment, function, *args, **kwargs):
    """The function's result, from a process in which vLLM has yet to load its plugins."""
    ours, theirs = _forks.Pipe()
    process = _forks.Process(target=_answer, args=(theirs, environment, function, args, kwargs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(PATIENCE):
            raise TimeoutError(f"{function.__name__} gave no answer in {PATIENCE} s")
        result, error = ours.recv()
    finally:
        _kill_group(process.pid)
        process.kill()
        process.join()
    if error:
        raise RuntimeError(error)
    return result


def serve_flags(port=0, **options):
    flags = ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    for name, value in (OPTIONS | options).items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return flags


class Server:
    """`prelayer serve` as a user starts it, on the loopback address."""

    def __init__(self, log, arguments, environment=(), **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.log, self.url = log, f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "prelayer", "serve", *arguments, *serve_flags(port, **options)]
        self._environment = os.environ | dict(environment)
        # A new connection for each request: one that is kept may be closed by the server just as it is used again.
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {KEY}", "Connection": "close"},
            timeout=PATIENCE,
            trust_env=False,
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=PATIENCE,
            default_headers={"Connection": "close"},
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @contextlib.contextmanager
    def running(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, preexec_fn=_lead_a_group
            )
        try:
            self._wait_for_health()
            yield self
        finally:
            self.process.terminate()  # so that it removes its sockets and shared memory
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            _kill_group(self.process.pid)
            self.process.wait()

    def _wait_for_health(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health", timeout=5).status_code == 200:
                    return
            time.sleep(0.5)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-8000:]}")
