"""Checks that a release of another library still has the private names that we rely on.

It reads the source and imports nothing: vLLM's modules may be imported only in their own process and order.
"""

import ast
import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Uses(NamedTuple):
    """Names in one module: `name`, `Class.attribute`, or a call such as `async Class.method(a, b, *, c)`."""

    module: str
    names: tuple[str, ...]


class Replaces(NamedTuple):
    """A class, and all that ours supports: each public `method(a, b)`, and each `argument.field` of a record."""

    module: str
    name: str
    interface: tuple[str, ...]


Needs = tuple[Uses | Replaces, ...]


def members(module: str, cls: str, *names: str) -> Uses:
    return Uses(module, tuple(re.sub("^(async )?", rf"\1{cls}.", name) for name in names))


def require(package: ModuleType, tested: str, needs: Needs, user: str) -> None:
    """Raises ImportError for a series before that of the `tested` release, and for any other that lacks `needs`."""
    name, version, series = package.__name__, package.__version__, Version(tested).release[:2]
    wanted = "{}.{}".format(*series)
    with contextlib.suppress(InvalidVersion):  # a build with no number is judged by its source
        if Version(version).public == tested:
            return
        if Version(version).release < series:
            raise ImportError(f"{user} needs {name} {wanted} or later, but this is {version}")
    if changes := differences(Path(package.__path__[0]).parent, needs):
        advice = f"Install {name}=={tested}, or a later prelayer"
        raise ImportError(f"{user} cannot run on {name} {version}: {'; '.join(changes)}. {advice}")


@functools.cache
def differences(root: Path, needs: Needs) -> tuple[str, ...]:
    """`root` is the folder that holds the package."""
    source, changes = _Source(root), list[str]()
    for need in needs:
        changes += _of_uses(source, need) if isinstance(need, Uses) else _of_replaced(source, need)
    return tuple(changes)


class _Found(NamedTuple):
    module: str
    node: ast.AST


class _Source:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._parsed: dict[str, tuple[str, list[ast.AST]]] = {}

    def find(self, module: str, name: str) -> _Found | None:
        """Follows imports and base classes, so a name may move as long as it can be reached."""
        first, _, member = name.partition(".")
        if member:
            return (owner := self.find(module, first)) and self._member(owner, member)
        package, nodes = self._parse(module)
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    if (alias.asname or alias.name) == name and origin != module:
                        return self.find(origin, alias.name)
            elif _binds(node, name):
                return _Found(module, node)
        return None

    def _member(self, owner: _Found, name: str) -> _Found | None:
        if not isinstance(owner.node, ast.ClassDef):
            return None
        attributes = (node for node in ast.walk(owner.node) if isinstance(node, ast.Attribute))
        stored = (node for node in attributes if node.attr == name and isinstance(node.ctx, ast.Store))
        if node := next((node for node in _scope(owner.node) if _binds(node, name)), None) or next(stored, None):
            return _Found(owner.module, node)
        bases = (ast.unparse(base).partition("[")[0] for base in owner.node.bases)
        return next(filter(None, (self.find(owner.module, f"{base}.{name}") for base in bases)), None)

    def _parse(self, module: str) -> tuple[str, list[ast.AST]]:
        """The package that its relative imports start from, and its top level. That is empty if it is gone."""
        if module not in self._parsed:
            stem = self._root.joinpath(*module.split("."))
            path, package = (stem / "__init__.py", module)
            if not path.exists():
                path, package = stem.with_suffix(".py"), module.rpartition(".")[0]
            self._parsed[module] = package, list(_scope(ast.parse(path.read_bytes()))) if path.exists() else []
        return self._parsed[module]


def _scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _Function | ast.ClassDef):
            yield from _scope(child)


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return isinstance(node, _Function | ast.ClassDef) and node.name == name


def _of_uses(source: _Source, uses: Uses) -> Iterator[str]:
    for use in uses.names:
        name = use.removeprefix("async ").partition("(")[0]
        if (found := source.find(uses.module, name)) is None:
            yield f"{uses.module}.{name} is gone"
        elif use.endswith(")") and not (isinstance(found.node, _Function) and _takes(found.node, use)):
            now = _signature(found.node) if isinstance(found.node, _Function) else "no function"
            yield f"{use} in {uses.module} is now {now}"


def _takes(function: _Function, call: str) -> bool:
    """Whether the parameters of `call` lead in the same order, and any others have defaults."""
    before, _, after = call.partition("(")[2].removesuffix(")").partition("*")
    positional, keywords = (part.replace(",", " ").split() for part in (before, after))
    args, own = function.args, _positional(function)
    required = own[: len(own) - len(args.defaults)]
    required += [arg.arg for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default is None]
    return (
        isinstance(function, ast.AsyncFunctionDef) == call.startswith("async ")
        and own[: len(positional)] == positional
        and {*keywords} <= {*own, *(arg.arg for arg in args.kwonlyargs)}
        and {*required} <= {*positional, *keywords}
    )


def _of_replaced(source: _Source, replaces: Replaces) -> Iterator[str]:
    name = f"{replaces.module}.{replaces.name}"
    if (found := source.find(replaces.module, replaces.name)) is None or not isinstance(found.node, ast.ClassDef):
        yield f"{name} is gone"
        return
    functions = (node for node in found.node.body if isinstance(node, _Function))
    methods = [_signature(node) for node in functions if node.name == "__init__" or not node.name.startswith("_")]
    records = {item.partition(".")[0] for item in replaces.interface if "(" not in item}
    reads = (node for node in ast.walk(found.node) if isinstance(node, ast.Attribute))
    fields = sorted({ast.unparse(node) for node in reads if ast.unparse(node.value) in records})
    yield from (f"{name} now has {item}" for item in (*methods, *fields) if item not in replaces.interface)


def _positional(function: _Function) -> list[str]:
    return [arg.arg for arg in (*function.args.posonlyargs, *function.args.args) if arg.arg not in ("self", "cls")]


def _signature(function: _Function) -> str:
    keywords = [arg.arg for arg in function.args.kwonlyargs]
    start = "async " if isinstance(function, ast.AsyncFunctionDef) else ""
    return f"{start}{function.name}({', '.join([*_positional(function), *(['*', *keywords] if keywords else ())])})"
