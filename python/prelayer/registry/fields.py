"""The fields of config.json as attributes, with reads that check the type and name the file."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeVar

from prelayer._checks import show, whole
from prelayer._files import without_point

# How transformers writes the floats that JSON lacks: {"__float__": "Infinity"}.
_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
SCALARS = frozenset({str, int, float, bool, type(None)})
MAX_DEPTH = 64  # which also ends a dict that holds itself
_T = TypeVar("_T")

Assumed = Callable[[dict[str, Any], str], Any]  # a section's fields, and the name of one that it lacks
_MAX_INT = 10**40  # transformers writes 10^30 for a length without a limit


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `plain_copy` would only copy."""
    if type(value) is dict and "__float__" not in value:
        value = value.values()
    elif type(value) is not list:
        return type(value) in SCALARS
    return depth < MAX_DEPTH and (
        SCALARS.issuperset(map(type, value)) or all(type(x) in SCALARS or is_plain(x, depth + 1) for x in value)
    )


def plain_copy(value: Any, source: str = "config", depth: int = 0) -> Any:
    """A deep copy made of dicts and lists, with tagged floats decoded and torch dtypes by name."""
    if type(value) in SCALARS:
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(f"{source} is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        if len(value) == 1 and isinstance(tag := value.get("__float__"), str) and tag in _TAGGED_FLOATS:
            return _TAGGED_FLOATS[tag]
        return {key: x if type(x) in SCALARS else plain_copy(x, source, depth + 1) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [x if type(x) in SCALARS else plain_copy(x, source, depth + 1) for x in value]
    if callable(getattr(value, "to_dict", None)):
        return plain_copy(value.to_dict(), source, depth + 1)
    if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        return str(value).removeprefix("torch.")
    return copy.deepcopy(value)


class _Naming(NamedTuple):
    """A class, since a generator would cost several times what it guards."""

    prefix: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{self.prefix}{error}") from None


class HFConfig(MutableMapping[str, Any]):
    """A view of a plain dict. As attributes, `text_config` and the other `*_config` dicts are views too.

    As a mapping it holds what the file does. Attributes, `get_*` and `need_*` also know what `assumed` says of an
    absent field. Failing that, `get_*` give None, as they do for a null, and the others raise.
    """

    __slots__ = ("_assumed", "_fields", "_prefix", "_views")
    _fields: dict[str, Any]
    _prefix: str
    _assumed: Assumed | None
    _views: dict[str, "HFConfig"]

    def __init__(self, fields: dict[str, Any], prefix: str = "", assumed: Assumed | None = None) -> None:
        object.__setattr__(self, "_assumed", assumed)
        object.__setattr__(self, "_fields", fields)
        object.__setattr__(self, "_prefix", prefix)
        object.__setattr__(self, "_views", {})

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name] = plain_copy(value, name)

    def __delitem__(self, name: str) -> None:
        del self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getattr__(self, name: str) -> Any:
        if (value := self._value(name)) is None and name not in self._fields:
            raise AttributeError(f"{self.label(name)} is missing")
        return self.get_section(name) if name.endswith("_config") and isinstance(value, dict) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if self._fields.pop(name, self) is self:
            raise AttributeError(f"{self.label(name)} is missing")

    def __reduce__(self) -> tuple[Any, ...]:
        return HFConfig, (self._fields, self._prefix, self._assumed)

    def __repr__(self) -> str:
        return f"HFConfig({self._fields!r})"

    def as_dict(self) -> dict[str, Any]:
        """The dict behind the view, not a copy."""
        return self._fields

    def label(self, name: str) -> str:
        """A field as messages name it: 'model/config.json: text_config.head_dim'."""
        return self._prefix + name

    def naming_source(self) -> contextlib.AbstractContextManager[None]:
        """Puts the file's name before the errors of code that reads the plain dict."""
        return _Naming(self._prefix)

    def get_section(self, name: str) -> "HFConfig | None":
        if name not in self._fields or (fields := self._typed(name, dict, "a JSON object")) is None:
            return None
        if name not in self._views or self._views[name].as_dict() is not fields:
            self._views[name] = HFConfig(fields, f"{self.label(name)}.", self._assumed)
        return self._views[name]

    def get_str(self, name: str) -> str | None:
        return self._typed(name, str, "a string")

    def get_bool(self, name: str) -> bool | None:
        return self._typed(name, bool, "true or false")

    def get_strings(self, name: str) -> list[str] | None:
        value: list[str] | None = self._typed(name, list, "a list of strings")
        if value and not all(isinstance(item, str) for item in value):
            raise TypeError(f"{self.label(name)} must be a list of strings, got {show(value)}")
        return value

    def get_int(self, name: str, low: int = 1) -> int | None:
        if (value := self._value(name)) is None:
            return None
        number = whole(self.label(name), without_point(value))
        if number < low:
            raise ValueError(f"{self.label(name)} must be at least {low}, got {show(value)}")
        if number > _MAX_INT:
            raise ValueError(f"{self.label(name)} must be at most {_MAX_INT:.0e}, got {show(value)}")
        return number

    def get_number(self, name: str) -> float | None:
        if (value := self._value(name)) is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"{self.label(name)} must be a number, got {show(value)}")
        if not 0 < value < 1e100:
            raise ValueError(f"{self.label(name)} must be positive and finite, got {show(value)}")
        return value

    def need_int(self, name: str, low: int = 1) -> int:
        if (value := self.get_int(name, low)) is None:
            raise self.missing(name, "an integer")
        return value

    def need_number(self, name: str) -> float:
        if (value := self.get_number(name)) is None:
            raise self.missing(name, "a number")
        return value

    def missing(self, name: str, expected: str) -> ValueError:
        return ValueError(f"{self.label(name)} is {'null' if name in self else 'missing'}; expected {expected}")

    def _value(self, name: str) -> Any:
        if name in self._fields or self._assumed is None or name.startswith("_"):
            return self._fields.get(name)
        return self._assumed(self._fields, name)

    def _typed(self, name: str, kind: type[_T], expected: str) -> _T | None:
        value = self._value(name)
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{self.label(name)} must be {expected}, got {show(value)}")
        return value


def hidden_per_head(hf: HFConfig, copies: int = 1) -> int:
    """The head size of attention over `copies` hidden states side by side."""
    width, heads = copies * hf.need_int("hidden_size"), hf.need_int("num_attention_heads")
    if heads > width:
        raise ValueError(f"{hf.label('num_attention_heads')} is {heads}, too many for hidden_size {hf['hidden_size']}")
    return width // heads
