"""Makes an update all or nothing, and records what it changed."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from prelayer.config.fields import HFConfig
from prelayer.config.schema import Change, EngineConfig

_BOOKKEEPING = {"inputs", "changes", "warnings", "hf_overrides", "config_updated", "_model"}


@contextlib.contextmanager
def all_or_nothing(config: EngineConfig) -> Iterator[None]:
    """On an error, refills every dict and list in place, so that references into the config stay good."""
    saved = [(container, container.copy()) for container in _containers(config, set())]
    try:
        yield
    except BaseException:
        for container, content in saved:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        raise


@contextlib.contextmanager
def recording(config: EngineConfig, rule: str, reason: str) -> Iterator[None]:
    """Leaves one Change for each field that ends up different. `reason` is for those not made with `config.set`."""
    before, start = _values(config), len(config.changes)
    yield
    after = _values(config)
    explained = {change.field: change for change in config.changes[start:]}
    del config.changes[start:]
    for path in {**explained, **before, **after}:
        old, new = before.get(path), after.get(path)
        if old is not new and old != new:  # `is`, because NaN differs from itself
            change = explained.get(path, Change(path, old, new, reason))
            config.changes.append(Change(path, old, new, change.reason, change.rule or rule))


def _containers(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, HFConfig):
        value = value.as_dict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item, seen)


def _values(section: Any, prefix: str = "") -> dict[str, Any]:
    """A copy of every setting, by dotted path."""
    values = {}
    is_hf = isinstance(section, HFConfig)
    for name, value in (section if is_hf else vars(section)).items():
        if is_hf and isinstance(value, dict) and str(name).endswith("_config"):
            value = section.get_section(name)
        elif not is_hf and name in _BOOKKEEPING:
            continue
        if isinstance(value, HFConfig) or dataclasses.is_dataclass(value):
            values.update(_values(value, f"{prefix}{name}."))
        else:
            values[f"{prefix}{name}"] = copy.deepcopy(value)
    return values
