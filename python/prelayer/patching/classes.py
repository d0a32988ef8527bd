"""Changes the methods of one module, by moving it to a subclass of its own class.

Unlike methods set on the instance, a subclass survives copying and replication. A pickle gets the plain module.
"""

import abc
import copy
import copyreg
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import is_parametrized

from prelayer._torch import has_hooks
from prelayer.patching import foreign

STOCK = "transformers.models."
PREFIX = "prelayer_"  # of every attribute that `patch` sets
STATE_SETTER = f"{PREFIX}state_setter"  # the whole model's attribute: what its pickle calls with its state
_UNPICKLED_BY = f"{PREFIX}overrides"
# Given a class, the methods that its subclass overrides.
Overrides = Callable[[Any], dict[str, Any]]
_SUBCLASSES: dict[Any, type] = {}


class _Subclass(abc.ABCMeta):
    """Their type, by which pickle knows to write the plain class. As an ABCMeta, it mixes with abstract classes."""


def _reduce_class(cls: Any) -> Any:
    return (operator.getitem, ((cls._unpatched,), 0)) if _is_ours(cls) else cls.__qualname__


copyreg.pickle(_Subclass, _reduce_class)


def no_overrides(base: Any) -> dict[str, Any]:
    """For the whole model, whose pickle must call its STATE_SETTER."""
    return {}


def subclass(base: type, overrides: Overrides) -> type:
    """It keeps the name of `base`, by which transformers and FSDP look a class up."""
    key = base, overrides, *(value for value in vars(base).values() if inspect.isfunction(value))
    if key not in _SUBCLASSES or _replaced(_SUBCLASSES[key]):
        _SUBCLASSES[key] = _subclass(base, overrides)
    return _SUBCLASSES[key]


def _subclass(base: type, overrides: Overrides) -> type:
    methods = overrides(base)
    copying = {"__copy__": _copy, "__deepcopy__": _deep_copy}
    fields = {name: method for name, method in copying.items() if not hasattr(base, name)} | {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_unpatched": base,
        "_overridden": methods,
    }
    kind = _Subclass if issubclass(_Subclass, type(base)) else type
    return kind(base.__name__, (base,), methods | fields)


def _is_ours(cls: type) -> bool:
    """Whether it came from `subclass`, and is not just derived from one that did."""
    return "_unpatched" in vars(cls)


def _replaced(cls: Any) -> list[str]:
    """The methods that other code has set on a class of ours, as by `type(module).forward = f`."""
    return [
        name
        for name, value in vars(cls).items()
        if (name == "__call__" or not name.startswith("__"))
        and name != "_unpatched"
        and (callable(value) or hasattr(value, "__get__"))
        and value is not cls._overridden.get(name, inspect.getattr_static(cls._unpatched, name, None))
    ]


def _under_parametrization(module: nn.Module) -> Any:
    """Its class, less the one that torch derives to hold parametrized tensors."""
    cls = type(module)
    return cls.__base__ if is_parametrized(module) and not _is_ours(cls) else cls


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
    twin.__setstate__(copy.deepcopy(_under_parametrization(module).__getstate__(module), memo))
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
    if (now := type(module)) is not _under_parametrization(module) and not issubclass(cls, now):
        fields = {name: value for name, value in vars(now).items() if name != "_abc_impl"}
        cls = type(now.__name__, (cls,), {"__deepcopy__": _deep_copy} | fields)  # a new one: copies share the old
    module.__class__ = cls


def check_restorable(module: nn.Module) -> None:
    """Raises if `restore` would leave our methods in place, or drop those of other code."""
    if not _is_ours(cls := _under_parametrization(module)):
        if has_overrides(module):
            raise ValueError(f"model has a {type(module).__name__}, a class that was swapped in after patch")
    elif names := _replaced(cls):
        raise ValueError(
            f"{cls.__name__}.{names[0]} was set on the subclass that patch made, and would be lost with it: undo that, "
            f"and set it on the class in {cls.__module__}"
        )


def restore(module: nn.Module) -> None:
    """Takes everything of ours from one module. It keeps a class that other code has derived from ours."""
    if _is_ours(cls := _under_parametrization(module)):
        move(module, cls._unpatched)
    own = vars(module)
    for name in [name for name in own if name.startswith(PREFIX)]:
        del own[name]
