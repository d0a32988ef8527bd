"""Clones a function, so that a few of the globals that it reads are ours for this one caller."""

import inspect
import types
from collections.abc import Callable
from typing import Any


def global_names(function: Any) -> dict[str, Any]:
    """The globals that a function reads, under its decorators."""
    inner = inspect.unwrap(function)
    scope = getattr(inner, "__globals__", {})
    return {name: scope[name] for name in inner.__code__.co_names if name in scope} if scope else {}


def with_globals(function: Any, make: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[..., Any]:
    """A clone of `function`, decorators included. `make` gets its module's globals and gives those that differ."""
    live = inspect.unwrap(function).__globals__
    changed = make(live)
    followed = [name for name in global_names(function) if name not in changed]
    # With the module's __name__, torch.compile would look the changed names up in that module.
    scope = {name: value for name, value in live.items() if name != "__name__"} | changed
    clone = _in_scope(function, scope)

    def call(*args: Any, **kwargs: Any) -> Any:
        for name in followed:
            scope[name] = live[name]
        return clone(*args, **kwargs)

    return call


def _in_scope(function: Any, scope: dict[str, Any]) -> Any:
    cells = function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        if not any(cell.cell_contents is inner for cell in cells):
            raise ValueError(f"model has a {function.__qualname__} under a decorator that patch cannot see through")
        new_cell = types.CellType(_in_scope(inner, scope))
        cells, scope = tuple(new_cell if cell.cell_contents is inner else cell for cell in cells), function.__globals__
    clone = types.FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    clone.__kwdefaults__, clone.__module__ = function.__kwdefaults__, function.__module__
    return clone
