import json

import pytest
from prelayer.cli import main
from support.generation import wait_for_full_steps


@pytest.fixture(autouse=True)
def _full_steps(monkeypatch):
    wait_for_full_steps(monkeypatch)


@pytest.fixture
def serve(tmp_path, capsys, tiny_llava):
    """Runs the command on these lines, or on the file as it is. Gives the status, the answers on stdout, and stderr.

    With `--images` among the flags it reads no file, and with `length=None` it has the command's own default.
    """

    def run(lines, *flags, length=6):
        path = tmp_path / "requests.jsonl"
        if lines is not None:
            path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
        capsys.readouterr()
        usual = ["--model", tiny_llava, "--dtype", "float32", "--json"]
        usual += ["--max-new-tokens", length] * bool(length) + ["--requests", path] * ("--images" not in flags)
        status = main(["generate", *map(str, [*usual, *flags])])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run
