"""The fields of config.json as attributes, with reads that check the type and name the file."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from prelayer._checks import show, whole
from prelayer._files import without_point

# How transformers writes the floats that JSON lacks: {"__float__": "Infinity"}.
_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
SCALARS = frozenset({str, int, float, bool, type(None)})
MAX_DEPTH = 64  # which also ends a dict that holds itself
_T = TypeVar("_T")
_MAX_INT = 10**40  # transformers writes 10^30 for a length without a limit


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


class HFConfig(MutableMapping[str, Any]):
    """A view of a plain dict. As attributes, `text_config` and the other `*_config` dicts are views too.

    `get_*` give None for a field that is absent or null, and `need_*` raise.
    """

    __slots__ = ("_fields", "_prefix", "_views")
    _fields: dict[str, Any]
    _prefix: str
    _views: dict[str, "HFConfig"]

    def __init__(self, fields: dict[str, Any], prefix: str = "") -> None:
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
        if name not in self._fields:
            raise AttributeError(f"{self.label(name)} is missing")
        value = self._fields[name]
        return self.get_section(name) if name.endswith("_config") and isinstance(value, dict) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return HFConfig, (self._fields, self._prefix)

    def __repr__(self) -> str:
        return f"HFConfig({self._fields!r})"

    def as_dict(self) -> dict[str, Any]:
        """The dict behind the view, not a copy."""
        return self._fields

    def label(self, name: str) -> str:
        """A field as messages name it: 'model/config.json: text_config.head_dim'."""
        return self._prefix + name

    @contextlib.contextmanager
    def naming_source(self) -> Iterator[None]:
        """Puts the file's name before the errors of code that reads the plain dict."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(self.label(str(error))) from None

    def get_section(self, name: str) -> "HFConfig | None":
        if (fields := self._typed(name, dict, "a JSON object")) is None:
            return None
        if name not in self._views or self._views[name].as_dict() is not fields:
            self._views[name] = HFConfig(fields, f"{self.label(name)}.")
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
        if (value := self.get(name)) is None:
            return None
        number = whole(self.label(name), without_point(value))
        if number < low:
            raise ValueError(f"{self.label(name)} must be at least {low}, got {show(value)}")
        if number > _MAX_INT:
            raise ValueError(f"{self.label(name)} must be at most {_MAX_INT:.0e}, got {show(value)}")
        return number

    def get_number(self, name: str) -> float | None:
        if (value := self.get(name)) is None:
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

    def _typed(self, name: str, kind: type[_T], expected: str) -> _T | None:
        value = self.get(name)
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{self.label(name)} must be {expected}, got {show(value)}")
        return value


def hidden_per_head(hf: HFConfig, copies: int = 1) -> int:
    """The head size of attention over `copies` hidden states side by side."""
    width, heads = copies * hf.need_int("hidden_size"), hf.need_int("num_attention_heads")
    if heads > width:
        raise ValueError(f"{hf.label('num_attention_heads')} is {heads}, too many for hidden_size {hf['hidden_size']}")
    return width // heads
