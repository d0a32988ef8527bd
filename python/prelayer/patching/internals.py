"""Every name that we use and that transformers does not make public."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from torch import nn

ADD_DEEPSTACK = "_deepstack_process"  # the decoder's method that adds one level of features

_UNSET = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of this one instance, past its class's setters."""
    own = vars(owner)
    former = own.get(name, _UNSET)
    own[name] = value
    try:
        yield
    finally:
        if former is _UNSET:
            del own[name]
        else:
            own[name] = former


def attention_name(config: Any) -> str:
    name: str = config._attn_implementation
    return name


def with_attention(config: Any, name: str) -> Any:
    """A shallow copy that names another attention function."""
    twin = copy.copy(config)
    vars(twin)["_attn_implementation_internal"] = name
    return twin


@contextmanager
def attending_with(name: str, part: nn.Module, *more_configs: Any) -> Iterator[None]:
    """Sends the attention of `part` of a model to the function that is registered under `name`."""
    configs = [*more_configs, *(vars(module).get("config") for module in part.modules())]
    with ExitStack() as stack:
        for config in {id(c): c for c in configs if isinstance(c, transformers.PretrainedConfig)}.values():
            stack.enter_context(replaced(config, "_attn_implementation_internal", name))
        yield


def torch_form(function: Any) -> Any:
    """Of a function that transformers may replace with a kernel. It may have made it a module's `forward`."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)
