"""Changes the methods of one module, by moving it to a subclass of its own class.

Unlike methods set on the instance, a subclass survives copying and replication. A pickle gets the plain module.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from prelayer._torch import has_hooks
from prelayer.integrations.transformers.patching import foreign

STOCK = "transformers.models."
PREFIX = "prelayer_"  # of every attribute that `patch` sets
STATE_SETTER = f"{PREFIX}state_setter"  # the whole model's attribute: what its pickle calls with its state
_UNPICKLED_BY = f"{PREFIX}overrides"
# Given a class, the methods that its subclass overrides.
Overrides = Callable[[Any], dict[str, Any]]


def no_overrides(base: Any) -> dict[str, Any]:
    """For the whole model, whose pickle must call its STATE_SETTER."""
    return {}


def subclass(base: type, overrides: Overrides) -> type:
    """It keeps the name of `base`, by which transformers and FSDP look a class up."""
    return _subclass(base, overrides, tuple(value for value in vars(base).values() if inspect.isfunction(value)))


@functools.cache
def _subclass(base: type, overrides: Overrides, methods_now: tuple[Any, ...]) -> type:
    methods = overrides(base)
    copying = {"__copy__": _copy, "__deepcopy__": _deep_copy}
    fields = {name: method for name, method in copying.items() if not hasattr(base, name)} | {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_unpatched": base,
        "_overridden": tuple(methods),
    }
    return type(base.__name__, (base,), methods | fields)


def overriding(base: type, name: str, ours: Any, compiled: Any = None) -> dict[str, Any]:
    """Trainers replace the methods of transformers' classes. Ours stand in only for the one that they were made for.

    torch.compile gets `compiled`, if given: Inductor fuses plain ops with their neighbours, and could not so fuse ours.
    """
    own, compiled = getattr(base, name), compiled or ours

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (current := getattr(base, name)) is not own:
            return current(self, *args, **kwargs)
        return (compiled if is_compiling() else ours)(self, *args, **kwargs)

    method.__code__ = method.__code__.replace()  # torch.compile keeps its results on the code object
    return {name: functools.wraps(own)(method)}


def _copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    twin.__setstate__(module.__getstate__())
    return twin


def _deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    base, state = own_class(module), module.__getstate__()
    if (overrides := state.get(_UNPICKLED_BY)) is not None:  # its model does not know how to repatch
        return _blank, (base, overrides), state
    state = {name: value for name, value in state.items() if not name.startswith(PREFIX)}
    state |= foreign.kept_forwards(module, base)
    return object.__new__, (base,), state, None, None, vars(module).get(STATE_SETTER)


def _blank(base: type, overrides: Overrides) -> Any:
    """Older pickles name this, the functions that give overrides, and the classes of what the probes found."""
    module: Any = object.__new__(subclass(base, overrides))
    vars(module)[_UNPICKLED_BY] = overrides
    return module


def unpatched_class(module: nn.Module) -> type | None:
    """None unless the module's class came from `subclass`."""
    return getattr(type(module), "_unpatched", None)


def has_overrides(module: nn.Module) -> bool:
    return bool(getattr(type(module), "_overridden", ()))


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


def check_movable(module: nn.Module, cls: Any) -> None:
    """A method that was set on the instance would hide that of any class, unless `move` can follow it."""
    own = vars(module)
    for name in cls._overridden:
        is_followed = name == "forward" and foreign.kept_forwards(module, cls)
        if name in own and not is_followed:
            raise ValueError(
                f"model has a {type(module).__name__} whose {name} other code has replaced, with {own[name]!r:.80}"
            )


def move(module: nn.Module, cls: type) -> None:
    vars(module).update(foreign.kept_forwards(module, cls))
    module.__class__ = cls


def restore(module: nn.Module) -> None:
    """Takes everything of ours from one module. It keeps a class that other code has derived from ours."""
    if (cls := unpatched_class(module)) is type(module).__base__ and cls is not None:
        move(module, cls)
    own = vars(module)
    for name in [name for name in own if name.startswith(PREFIX)]:
        del own[name]
