"""The examples, and every Python block of the README and docs that shows its output."""

import re
import runpy

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```", re.DOTALL)
SNIPPETS = [
    pytest.param(code, output, id=f"{page.name}-{i}")
    for page in PAGES
    for i, (code, output) in enumerate(BLOCK.findall(page.read_text()))
]


@pytest.mark.parametrize("code, output", SNIPPETS)
def test_snippets_print_what_the_page_shows(code, output, capsys):
    exec(code, {"__name__": "snippet"})
    assert capsys.readouterr().out == output


@pytest.mark.compiles
def test_compiled_model_example(device, capsys, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    runpy.run_path(str(ROOT / "examples" / "compiled_model.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[1:] == [
        "mixed: [[8, 0, 1, 1, 1, 1, 0, 0], [8, 0, 1, 1, 2, 2, 0, 0], [8, 0, 1, 2, 1, 2, 0, 0]]",
        "the image reached the layer: True",
    ]
