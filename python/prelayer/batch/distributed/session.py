"""The command's connection to Ray: the cluster of RAY_ADDRESS, or else a private one that ends with the job."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from prelayer._text import note, shortened

# Ray reads these as it is imported. Despite its name, the first binds Ray's servers to loopback on Linux too.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}

_MAX_TEMP_PATH = 20  # Ray adds up to 70 bytes to our folder, and a socket's path holds 107


@contextmanager
def connected() -> Iterator[None]:
    """Import Ray only inside."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise ValueError(f"RAY_ADDRESS must be auto or HOST:PORT, on a node of the cluster, got {address!r}")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a late call from one of its threads would start another Ray
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # it logs an error for every pool of Ray Data's
        if address == "local":
            os.environ.update(PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
            os.environ.setdefault("RAY_worker_niceness", "0")  # the engines would yield to every other program
        import ray
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # the job reports its own progress and errors
        stack.enter_context(mock.patch("ray._private.worker.print_to_stdstream", _to_stderr))
        options = _private_options(stack) if address == "local" else {}
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            with _keeping_sigterm():
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise OSError(f"Ray at {address} cannot be reached: {error}") from error
        yield


def _private_options(stack: ExitStack) -> dict[str, Any]:
    from ray._private.utils import get_num_cpus

    # Even with no dashboard and no statistics, this process would ask the clouds' metadata servers where it runs.
    stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH else "/tmp"
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True))
    # The added CPU is for Ray Data's own tasks, so that each core can have a worker.
    return {"include_dashboard": False, "num_cpus": get_num_cpus() + 1, "_temp_dir": folder}


def _to_stderr(message: Mapping[str, Any], ignore_prefix: bool) -> None:
    """Ray would print its warnings among the answers. It has one for each batch that it retries."""
    for line in message["lines"]:
        if "the task will be retried" not in line:
            note(f"Ray: {shortened(' '.join(line.split()))}")


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
