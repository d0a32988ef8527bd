"""Argument checks whose errors name the argument and show its value."""

import math
import numbers
import operator
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from prelayer._text import shortened

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1
MAX_DIMS = 8  # position axes

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def show(value: object) -> str:
    """A repr that stays short however large the value is."""
    return shortened(_SHORT.repr(value))


def raise_if_out_of_memory(error: Exception) -> None:
    """torch raises RuntimeError both for an argument that it cannot convert and for a lack of memory."""
    if isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error)):
        raise error


def whole(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, got {show(value)}")


def bounded(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    number = whole(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {show(number)}")
    return number


def bounded_each(name: str, values: Iterable[Any], low: int, high: int = INT32_MAX) -> list[int]:
    """A new list. Entries get names only if one needs converting or is at fault."""
    items = list(values)
    if set(map(type, items)) == {int} and low <= min(items) and max(items) <= high:
        return items
    return [bounded(f"{name}[{i}]", value, low, high) for i, value in enumerate(items)]


def as_sequence(name: str, values: Any) -> Sequence[Any]:
    """A sequence as it is, and a tensor or an array as a list. Its entries are left to `bounded_each`."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise TypeError(f"{name} must be a sequence of integers, got {show(values)}")
    return values


def positive(name: str, value: Any) -> float:
    """A finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {show(value)}")
    number = math.inf if isinstance(value, int) and value.bit_length() > 1023 else float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be finite and above 0, got {shortened(value, 80)}")
    return number
