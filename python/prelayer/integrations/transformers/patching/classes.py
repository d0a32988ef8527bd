"""Changes the methods of one module, by moving it to a subclass of its own class.

Unlike methods set on the instance, a subclass survives copying, pickling and replication.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from prelayer._torch import has_hooks

STOCK = "transformers.models."
# Given a class, the methods that its subclass overrides.
Overrides = Callable[[Any], dict[str, Any]]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def outside_compiler(method: _Method) -> _Method:
    """Marks an override that torch.compile does not get: Inductor fuses the class's own ops with their neighbours."""
    vars(method)["is_eager"] = True
    return method


def subclass(base: type, overrides: Overrides) -> type:
    """It keeps the name of `base`, by which transformers and FSDP look a class up."""
    return _subclass(base, overrides, tuple(value for value in vars(base).values() if inspect.isfunction(value)))


@functools.cache
def _subclass(base: type, overrides: Overrides, methods_now: tuple[Any, ...]) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, overrides), self.__getstate__()

    methods = {name: _giving_way(base, name, method) for name, method in overrides(base).items()}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**methods, **names, "__reduce_ex__": reduce, "_unpatched": base})


def _giving_way(base: type, name: str, ours: Any) -> Any:
    """Trainers replace the methods of transformers' classes. Ours stand in only for the one that they were made for."""
    own, is_eager = getattr(base, name), hasattr(ours, "is_eager")

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(base, name)
        if (is_eager and torch.compiler.is_compiling()) or current is not own:
            return current(self, *args, **kwargs)
        return ours(self, *args, **kwargs)

    method.__code__ = method.__code__.replace()  # torch.compile keeps its results on the code object
    return functools.wraps(own)(method)


def _blank(base: type, overrides: Overrides) -> Any:
    return object.__new__(subclass(base, overrides))


def unpatched_class(module: nn.Module) -> type | None:
    """None unless the module's class came from `subclass`."""
    return getattr(type(module), "_unpatched", None)


def own_class(module: nn.Module) -> Any:
    return unpatched_class(module) or type(module)


def is_stock(thing: Any) -> bool:
    """Whether a class or a function comes from transformers' models."""
    return str(getattr(thing, "__module__", "")).startswith(STOCK)


def is_just(module: Any, *classes: type) -> bool:
    """Whether it is of one of these classes, as they were written, and unwatched. Then it need not be called."""
    cls: Any = type(module)
    if cls not in classes or has_hooks(module) or "forward" in vars(module):
        return False
    if not inspect.isfunction(forward := cls.forward) or hasattr(forward, "__wrapped__"):
        return False
    return (forward.__module__, forward.__qualname__) == (cls.__module__, f"{cls.__qualname__}.forward")


def check_movable(module: nn.Module, *methods: str) -> None:
    """A method that was set on the instance would hide that of any class."""
    own = vars(module)
    if "_old_forward" in own and getattr(own["_old_forward"], "__func__", None) is type(module).forward:
        methods = tuple(name for name in methods if name != "forward")  # accelerate's hook, which `move` follows
    for name in methods:
        if name in own:
            raise ValueError(
                f"model has a {type(module).__name__} whose {name} other code has replaced, with {own[name]!r:.80}"
            )


def move(module: nn.Module, cls: type) -> None:
    former, own = type(module).forward, vars(module)
    module.__class__ = cls
    for name in ("_old_forward", "forward"):  # where accelerate keeps it while a hook is on, and afterwards
        if getattr(own.get(name), "__func__", None) is former:
            own[name] = types.MethodType(type(module).forward, module)


def global_names(function: Any) -> dict[str, Any]:
    """The globals that a function reads, under its decorators."""
    inner = inspect.unwrap(function)
    scope = getattr(inner, "__globals__", {})
    return {name: scope[name] for name in inner.__code__.co_names if name in scope} if scope else {}


def with_globals(function: Any, make: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[..., Any]:
    """A twin of `function`, decorators included. `make` gets its module's globals and gives those that differ."""
    live = inspect.unwrap(function).__globals__
    changed = make(live)
    followed = [name for name in global_names(function) if name not in changed]
    # With the module's __name__, torch.compile would look the changed names up in that module.
    scope = {name: value for name, value in live.items() if name != "__name__"} | changed
    twin = _in_scope(function, scope)

    def call(*args: Any, **kwargs: Any) -> Any:
        for name in followed:
            scope[name] = live[name]
        return twin(*args, **kwargs)

    return call


def _in_scope(function: Any, scope: dict[str, Any]) -> Any:
    cells = function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        if not any(cell.cell_contents is inner for cell in cells):
            raise ValueError(f"model has a {function.__qualname__} under a decorator that patch cannot see through")
        twin_cell = types.CellType(_in_scope(inner, scope))
        cells, scope = tuple(twin_cell if cell.cell_contents is inner else cell for cell in cells), function.__globals__
    twin = types.FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__module__ = function.__kwdefaults__, function.__module__
    return twin
