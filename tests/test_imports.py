"""The direction of imports, and where torch's private names may stand."""

import ast
import graphlib
import re
from pathlib import Path

import prelayer

SOURCE = Path(prelayer.__file__).parent
# A package may import those before it. The modules at the top whose names start with _ come before all.
ORDER = ["registry", "config", "ops", "positions", "rotary", "state", "adapters", "testing", "patching"]
ORDER += ["engine", "batch", "integrations", "cli"]
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "*.pyi")
    for path in SOURCE.rglob(pattern)
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


def imported(module):
    """Every name that a module imports, also inside a function or only for typing."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(module):
    names = (name for name in imported(module) if name.partition(".")[0] == "prelayer")
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def rank(module):
    if module in ("prelayer", "prelayer.__main__"):
        return len(ORDER)
    package = module.split(".")[1]
    return -1 if package.startswith("_") else ORDER.index(package)


def test_imports_point_one_way():
    assert [(module, other) for module in FILES for other in ours(module) if rank(other) > rank(module)] == []


def test_only_the_command_line_imports_testing():
    importers = (module for module in FILES if any(other.startswith("prelayer.testing") for other in ours(module)))
    assert [module for module in importers if not module.startswith(("prelayer.cli", "prelayer.testing"))] == []


def test_imports_form_no_cycle():
    order = list(graphlib.TopologicalSorter({module: ours(module) for module in FILES}).static_order())
    assert sorted(order) == sorted(FILES)


def test_torchs_private_names_are_in_one_file():
    def has_private_name(module):
        attributes = (ast.unparse(node) for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute))
        names = (name.split(".") for name in (*attributes, *imported(module)))
        return any(first == "torch" and any(re.match("_[^_]", part) for part in rest) for first, *rest in names)

    assert list(filter(has_private_name, FILES)) == ["prelayer._torch"]
