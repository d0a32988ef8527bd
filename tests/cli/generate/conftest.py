import json

import pytest
from prelayer.cli import main
from support.generation import wait_for_full_steps


@pytest.fixture(autouse=True)
def _full_steps(monkeypatch):
    wait_for_full_steps(monkeypatch)


@pytest.fixture
def serve(tmp_path, capsys, tiny_llava):
    """Runs the command on these lines, or on the file as it is. Gives the status, the answers on stdout, and stderr."""

    def run(lines, *flags):
        path = tmp_path / "requests.jsonl"
        if lines is not None:
            path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
        capsys.readouterr()
        usual = ["--model", str(tiny_llava), "--dtype", "float32", "--max-new-tokens", "6", "--json"]
        status = main(["generate", "--requests", str(path), *usual, *map(str, flags)])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run
