"""A later release of a library runs if the names that we rely on stand, and otherwise stops us with a message."""

from types import SimpleNamespace

import pytest
from prelayer.integrations.compatibility import Replaces, Uses, require

ENGINE = """
from .base import Base as Parent
LIMIT = 3
class Engine(Parent[int]):
    size: int
    async def step(self, batch, count=1, *, sync=False): ...
class State:
    def __init__(self, size): ...
    def add(self, request):
        self._note(request.rows)
    def _note(self, rows): ...
"""
BASE = """
class Base:
    def __init__(self):
        self.queue = []
    def stop(self): ...
"""
NEEDS = (
    Uses("lib.engine", ("LIMIT", "Engine.size", "Engine.queue", "Engine.stop()", "async Engine.step(batch, *, sync)")),
    Replaces("lib.engine", "State", ("__init__(size)", "add(request)", "request.rows")),
)


def check(folder, version, old="", new=""):
    (package := folder / "lib").mkdir()
    assert old in ENGINE + BASE
    for name, text in (("engine", ENGINE), ("base", BASE)):
        (package / f"{name}.py").write_text(text.replace(old, new))
    require(SimpleNamespace(__name__="lib", __version__=version, __path__=[package]), "1.2.0", NEEDS, "this")


@pytest.mark.parametrize("version", ["1.2.1", "1.2.0rc1", "2.0", "dev"])
@pytest.mark.parametrize("old, new", [("", ""), ("stop(self)", "stop(self, wait=True)"), ("_note", "_keep")])
def test_another_release_passes_if_the_names_stand(version, old, new, tmp_path):
    check(tmp_path, version, old, new)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("LIMIT", "MOST", "lib.engine.LIMIT is gone"),
        ("size: int", "length: int", "Engine.size is gone"),
        ("self.queue", "self.waiting", "Engine.queue is gone"),
        ("from .base", "from .gone", "Engine.queue is gone; lib.engine.Engine.stop is gone"),
        ("stop(self)", "stop(self, wait)", r"Engine.stop\(\) in lib.engine is now stop\(wait\)"),
        ("stop(self)", "stop(self, *, wait)", r"is now stop\(\*, wait\)"),
        ("def stop(self): ...", "stop = None", "is now no function"),
        ("batch, count=1", "count=1, batch=None", r"is now async step\(count, batch"),
        ("sync=False", "block=False", r"is now async step\(batch, count, \*, block\)"),
        ("async def", "def", r"is now step\("),
        ("class State", "class Other", "lib.engine.State is gone"),
        ("self, size)", "self, size, free=False)", r"State now has __init__\(size, free\)"),
        ("def _note", "def note", r"State now has note\(rows\)"),
        ("request.rows", "request.rows[request.offset :]", "State now has request.offset"),
    ],
)
def test_a_change_is_named(old, new, words, tmp_path):
    with pytest.raises(ImportError, match=f"this cannot run on lib 1.3: .*{words}.*Install lib==1.2.0"):
        check(tmp_path, "1.3", old, new)


def test_an_earlier_series_is_refused(tmp_path):
    with pytest.raises(ImportError, match="this needs lib 1.2 or later, but this is 1.1.9"):
        check(tmp_path, "1.1.9")
