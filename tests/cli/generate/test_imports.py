"""The command tells a package that is missing from one that is broken."""

import sys

import pytest
from prelayer.cli import main

COMMAND = "prelayer.batch.run"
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
    (tmp_path / "run.py").write_text(source)
    monkeypatch.setattr("prelayer.batch.__path__", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, COMMAND, raising=False)
    assert main(["generate"]) == 1
    assert capsys.readouterr().err == f"prelayer: error: {message}\n"


@pytest.mark.parametrize("flag", ["--requests", "--output"])
def test_parquet_without_pyarrow_names_the_extra(flag, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for name in ("table", "table_output"):
        monkeypatch.delitem(sys.modules, f"prelayer.batch.{name}", raising=False)
    assert main(["generate", flag, str(path := tmp_path / "x.parquet")]) == 1
    assert f"{flag} {path} needs pyarrow: install prelayer with its [parquet] extra" in capsys.readouterr().err
