"""`prelayer show`."""

import json

import pytest
from prelayer.cli import main
from support import P


def test_show_prints_the_spans_of_p(capsys):
    arguments = ["show", "qwen2_vl", "--text", "1", "--image", "84x56", "--text", "1"]
    assert main(arguments) == 0
    assert capsys.readouterr().out.splitlines() == [
        "qwen2_vl: 10 tokens, delta -3",
        "tokens  kind   shape  time  height  width",
        "0..1    text   2      0..1  0..1    0..1",
        "2..7    image  2 x 3  2     2..3    2..4",
        "8..9    text   2      5..6  5..6    5..6",
    ]
    assert main([*arguments, "--json"]) == 0
    for span in json.loads(capsys.readouterr().out)["spans"]:
        assert span["ranges"] == [[min(row), max(row)] for row in P[:, span["start"] : span["stop"]].tolist()]


@pytest.mark.parametrize(
    "arguments, kinds",
    [
        ("qwen2_5_omni --video 4x56x56@1+audio", "text video video audio audio text"),
        ("qwen3_vl --video 4x64x64", "text video text video text"),
        ("glm_image --text 2 --target 64x64", "text generated generated"),
        ("minicpmv4_7 --image 128x128", "text image text"),
    ],
)
def test_show_knows_each_kind_of_part(capsys, arguments, kinds):
    assert main(["show", *arguments.split(), "--json"]) == 0
    assert sorted(span["kind"] for span in json.loads(capsys.readouterr().out)["spans"]) == sorted(kinds.split())


def test_show_plots(tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["show", "qwen2_5_vl", "--video", "4x56x56", "--plot", str(tmp_path / "axes.svg")]) == 0
    assert all(word in (tmp_path / "axes.svg").read_text() for word in ("time", "height", "width", "token index"))
