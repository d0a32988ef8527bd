"""The command tells a package that is missing from one that is broken."""

import sys

import pytest
from prelayer.cli import main

COMMAND = "prelayer.batch.job"
LAZY = "raise ModuleNotFoundError('Could not import module') from "  # as transformers does


@pytest.mark.parametrize(
    "source, message",
    [
        ("import absent", "No module named 'absent': install prelayer with its [generate] extra"),
        (LAZY + "ModuleNotFoundError('no PIL', name='PIL')", "no PIL: install prelayer with its [generate] extra"),
        (LAZY + "RuntimeError('no torchvision::nms')", "an installed package fails to load: no torchvision::nms"),
    ],
)
def test_a_failed_import_names_its_cause(source, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "job.py").write_text(source)
    monkeypatch.setattr("prelayer.batch.__path__", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, COMMAND, raising=False)
    assert main(["generate"]) == 1
    assert capsys.readouterr().err == f"prelayer: error: {message}\n"
