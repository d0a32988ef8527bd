"""The flags of `prelayer serve`. tests/integrations/vllm_engine/ runs the server."""

import sys

import pytest
from prelayer.cli import main
from prelayer.integrations.vllm.server import start
from support.vllm_source import vllm_mock


def test_other_flags_go_to_vllm_in_their_order(monkeypatch):
    calls = []
    monkeypatch.setattr(start, "serve", lambda *arguments: calls.append(arguments))
    ours = ["--prompt-adapters", "a=x=y", '{"name": "b", "path": "z", "task_id": 1}', "--enable-prompt-adapter"]
    theirs = ["--enable-prompt", "-tp", "2", "--lora-modules", "c=d", "--max-model-len=9", "-cc.mode=0"]
    with vllm_mock():
        assert main(["serve", "model", *ours, *theirs, "--prompt-adapters", "e=f", "--max-prompt-adapters", "3"]) == 0
    assert calls == [(["model", *theirs], [("a", "x=y", None), ("b", "z", 1), ("e", "f", None)], 3, None)]


@pytest.mark.parametrize("text", ["a", "a=", "=b", "{", '{"name": "a"}', '{"name": 1, "path": "b"}'])
def test_a_malformed_adapter_is_shown(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "model", "--prompt-adapters", text])
    assert repr(text) in capsys.readouterr().err


def test_it_needs_a_vllm_with_the_names_that_it_uses(monkeypatch, capsys):
    for version, words in (
        ("0.35.0", "needs vllm 0.36 or later, but this is 0.35.0"),
        ("0.37.0", "has_non_text_content is gone"),
    ):
        with vllm_mock(version):
            assert main(["serve", "model"]) == 1
        assert words in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["serve", "model"]) == 1
    assert "install prelayer in vLLM's environment" in capsys.readouterr().err


def test_other_commands_still_refuse_unknown_flags(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["info", "--port", "1"])
    assert "unrecognized arguments: --port 1" in capsys.readouterr().err
