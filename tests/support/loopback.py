"""A network namespace that has only loopback, so that Ray can reach nothing and nothing can reach it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from support import ROOT

# Brings loopback up (SIOCSIFFLAGS), and keeps the namespace until stdin closes.
_HOLD = """import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("up", flush=True)
sys.stdin.read()"""


class Namespace(contextlib.AbstractContextManager):
    def __init__(self):
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("needs unshare and nsenter, for a network namespace")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        for making, self._entering in ("-n", ["-n"]), ("-rn", ["-U", "-n", "--preserve-credentials"]):
            self._holder = subprocess.Popen(["unshare", making, sys.executable, "-c", _HOLD], text=True, **pipes)
            if self._holder.stdout.readline():
                self._temp = tempfile.mkdtemp(dir="/tmp")  # short enough for Ray's sockets
                return
            reason = self._holder.communicate()[1]
        pytest.skip(f"no network namespace can be made: {reason}")

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._holder.communicate()
        shutil.rmtree(self._temp, ignore_errors=True)

    def run(self, function, folder, *args):
        """Calls a function of `support.ray_jobs` in a new process, in `folder`. Gives its status, stdout and stderr."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        paths = [*filter(None, [env.get("PYTHONPATH")]), str(ROOT / "tests")]
        env |= {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"RAY_worker_niceness": "0", "TMPDIR": self._temp}
        code = f"import sys, support.ray_jobs as jobs; sys.exit(jobs.{function}(*sys.argv[1:]))"
        command = ["nsenter", "-t", str(self._holder.pid), *self._entering, sys.executable, "-c", code, *map(str, args)]
        with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
            status = subprocess.run(command, cwd=folder, env=env, stdout=out, stderr=err, timeout=900).returncode
        return status, (folder / "stdout").read_text(), (folder / "stderr").read_text()

    def processes(self):
        own, found = os.readlink(f"/proc/{self._holder.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/net") == own)
        return [process for process in found if process.pid != self._holder.pid]

    def survivors(self):
        """The processes that do not end by themselves."""
        for _ in range(1200):
            if not self.processes():
                break
            time.sleep(0.1)
        return self.processes()
