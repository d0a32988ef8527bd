"""Runs an attention module's own forward, with our op in the place of its rotation function.

In inference the op works in place, and also does the work of the RMSNorms of q and k, which then pass their input on.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prelayer._torch import has_hooks
from prelayer.integrations.transformers.patching import classes
from prelayer.integrations.transformers.patching.angles import Angles, noted
from prelayer.integrations.transformers.patching.pairing import HEADS_OPTION, Form, form_of, rotations
from prelayer.ops.direct import fastest
from prelayer.ops.tangents import refuse_tangents

FLOW = "prelayer_flow"  # the attention's attribute

_apply_rope = torch.ops.prelayer.apply_rope.default
_apply_rope_ = fastest("apply_rope_")
_apply_rope_and_cache_ = fastest("apply_rope_and_cache_")


class Flow(NamedTuple):
    """A way in which an attention's q and k may be overwritten."""

    sources: tuple[str, ...]  # the children whose results they are
    norms: tuple[str, ...] = ()  # of those, the ones that the op stands in for
    norm_offset: float = 0.0
    may_wait: bool = False  # nothing reads them until k is handed to the cache


class RotatingCache:
    """A KV cache to which the rotation is left, so that one launch also stores. `update` must call `rotate_`."""

    waiting: tuple[Any, ...] | None = None  # the arguments of apply_rope_

    def rotate_(self, k: Tensor, v: Tensor, rows: tuple[Tensor, Tensor, Tensor] | None = None) -> bool:
        """Runs the rotation that waits, if any. True if that stored k and v in `rows`: two caches, and the slots."""
        if self.waiting is None:
            return False
        (positions, q, waiting_k, *rest), self.waiting = self.waiting, None
        if k is not waiting_k:
            raise RuntimeError("attention no longer caches the k that it rotates, as it did at patch: patch it again")
        if rows is None:
            _apply_rope_(positions, q, k, *rest)
        else:
            _apply_rope_and_cache_(positions, q, k, v, *rows, *rest, None, None)
        return rows is not None


@dataclasses.dataclass(slots=True)
class Call:
    """One call of an attention."""

    flow: Flow | None  # None: q and k are copied
    norms: Sequence[Any] = ()
    cache: RotatingCache | None = None
    put_off: dict[int, Any] = dataclasses.field(default_factory=dict)  # norms, by the address of their input
    angles: Angles | None = None
    watcher: Callable[[list[Tensor], list[Tensor]], None] | None = None  # sees what is turned, before and after


CALL: ContextVar[Call] = ContextVar("call")


def overrides(base: Any) -> dict[str, Any]:
    return {"forward": forward_with(base, lambda scope: {})}


def forward_with(base: Any, more_globals: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[..., Any]:
    def changed(scope: dict[str, Any]) -> dict[str, Any]:
        return {**{name: functools.partial(_rotate, scope, name) for name in rotations(base)}, **more_globals(scope)}

    twin = classes.with_globals(base.forward, changed)

    @classes.outside_compiler
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        token = CALL.set(call := kwargs.pop("prelayer_call", None) or _planned(self, *args, *kwargs.values()))
        try:
            output = twin(self, *args, **kwargs)
        finally:
            CALL.reset(token)
        if call.put_off or (call.cache is not None and call.cache.waiting):
            raise RuntimeError(f"a {base.__name__} no longer treats q and k as it did at patch: patch it again")
        return output

    return forward


def norm_overrides(base: Any) -> dict[str, Any]:
    own = base.forward

    @classes.outside_compiler
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = CALL.get(None)
        if call is None or self not in call.norms or len(args) != 1 or kwargs or type(args[0]) is not Tensor:
            return own(self, *args, **kwargs)
        call.put_off[args[0].data_ptr()] = self
        return args[0]

    return {"forward": forward}


def eps_name(norm: nn.Module) -> str:
    return "variance_epsilon" if "variance_epsilon" in vars(norm) else "eps"


def _planned(attention: nn.Module, *arguments: Any) -> Call:
    if torch.is_grad_enabled():
        return Call(None)
    children: dict[str, Any] = attention._modules
    cache, has_tables = None, False  # some models hand none to their layers without positions
    for given in arguments:
        if type(given) is tuple:
            has_tables = has_tables or bool(given and noted(given[0])[0])
        elif isinstance(given, RotatingCache):
            cache = given
    for flow in vars(attention).get(FLOW, ()):
        # A checkpoint's first pass has no gradients, and must round as its second does.
        if (not flow.norms or (has_tables and not attention.training)) and _are_plain(children, flow.sources):
            return Call(flow, [children[name] for name in flow.norms], cache if flow.may_wait else None)
    return Call(None)


def _are_plain(children: dict[str, Any], names: tuple[str, ...]) -> bool:
    """A hook, an adapter or a replaced method may keep what a child returns, which must then stay as it is."""
    for name in names:
        child: Any = children.get(name)
        if (
            not (type(child) is nn.Linear or classes.is_stock(type(child)))
            or has_hooks(child)
            or "forward" in vars(child)
        ):
            return False
    return True


def _rotate(scope: dict[str, Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own function runs if other code has replaced it, or if it is called as it was not measured."""
    function, call = scope[name], CALL.get()
    if form := form_of(function):
        given = dict(zip(form.names, args, strict=False), **kwargs)
        angles = call.angles = _angles_of(form, given)
        if angles and (turn := angles.turns.get((scope["__name__"], name))):
            heads_first = dict(turn[0].heads_first).get(given.pop(HEADS_OPTION, form.heads_default))
            if heads_first is not None and len(given) == len(form.turned) + len(form.tables):
                inputs = [given[each] for each in form.turned]
                outputs = _turned(call, angles, turn, heads_first, *inputs)
                if call.watcher:
                    call.watcher(inputs, outputs)
                return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return function(*(_normed(call, x) for x in args), **{key: _normed(call, x) for key, x in kwargs.items()})


def _angles_of(form: Form, given: dict[str, Any]) -> Angles | None:
    """None unless the tables are those of one call of an embedding, each in its place."""
    found = None
    for name, part in form.tables.items():
        angles, is_part = noted(given.get(name))
        if is_part != part or found not in (None, angles):
            return None
        found = angles
    return found


def _normed(call: Call, x: Any) -> Any:
    norm = call.put_off.pop(x.data_ptr(), None) if call.put_off and isinstance(x, Tensor) else None
    return x if norm is None else classes.own_class(norm).forward(norm, x)


def _turned(call: Call, angles: Angles, turn: Any, heads_first: bool, q: Any, k: Any = None) -> list[Any]:
    width, (q_weight, eps), (k_weight, k_eps) = q.size(-1), _norm_of(call, q), _norm_of(call, k)
    if k is not None and (k.dtype != q.dtype or k.size(-1) != width or eps != k_eps):
        return [_turned(call, angles, turn, heads_first, x)[0] for x in (q, k)]
    pairing, frequencies, axes = turn
    offset = width - 2 * len(pairing.indices) if pairing.at_tail else 0
    arguments = angles.positions, q, k, frequencies, axes, width, *pairing.adjacent, offset, angles.scale, heads_first
    if call.flow is None:
        refuse_tangents(q=q, k=k)
        return list(_apply_rope(*arguments)[: 1 + (k is not None)])
    in_place = *arguments, q_weight, k_weight, eps, call.flow.norm_offset
    if call.cache is not None and k is not None and heads_first and not call.cache.waiting:
        call.cache.waiting = in_place
    else:
        _apply_rope_(*in_place)
    outputs = [q] if k is None else [q, k]
    for x in outputs if call.put_off else ():
        call.put_off.pop(x.data_ptr(), None)
    return outputs


def _norm_of(call: Call, x: Tensor | None) -> tuple[Tensor | None, float]:
    """The weight and eps of the norm that was put off for x."""
    norm = call.put_off.get(x.data_ptr()) if call.put_off and x is not None else None
    return (None, 0.0) if norm is None else (norm.weight, getattr(norm, eps_name(norm)))
