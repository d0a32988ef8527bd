"""Changes the methods of one module, by moving it to a subclass of its own class.

Unlike methods set on the instance, a subclass survives copying, pickling and replication.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

# Given a class, the methods that its subclass overrides.
Overrides = Callable[[Any], dict[str, Any]]


@functools.cache
def subclass(base: type, overrides: Overrides) -> type:
    """It keeps the name of `base`, by which transformers and FSDP look a class up."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, overrides), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**overrides(base), **names, "__reduce_ex__": reduce, "_unpatched": base})


def _blank(base: type, overrides: Overrides) -> Any:
    return object.__new__(subclass(base, overrides))


def unpatched_class(module: nn.Module) -> type | None:
    """None unless the module's class came from `subclass`."""
    return getattr(type(module), "_unpatched", None)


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


def with_global(function: Any, name: str, value: Any) -> Callable[..., Any]:
    """A twin of `function`, decorators included, in which the global `name` is `value`."""
    scope, cells = function.__globals__, function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    if inner is None and name in function.__code__.co_names:
        # With the module's __name__, torch.compile would look `name` up in that module.
        scope = {key: item for key, item in scope.items() if key != "__name__"} | {name: value}
    elif inner is not None and any(cell.cell_contents is inner for cell in cells):
        twin_cell = types.CellType(with_global(inner, name, value))
        cells = tuple(twin_cell if cell.cell_contents is inner else cell for cell in cells)
    else:
        raise ValueError(f"model has a {function.__qualname__} that does not call {name} as transformers' own does")
    # torch.compile keeps its results on the code object, so the twin gets its own.
    twin = types.FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__module__ = function.__kwdefaults__, function.__module__
    return twin
