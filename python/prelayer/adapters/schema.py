"""What an engine tells an adapter manager, under vLLM's names."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

import torch

from prelayer._checks import INT32_MAX, as_sequence, bounded, bounded_each, show
from prelayer.adapters.peft import read_adapter_config
from prelayer.state.rows import ROW_DTYPES
from prelayer.state.tables import MAX_SIZE

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in ROW_DTYPES}


def _store_bounded(record: object, name: str, low: int, high: int = INT32_MAX) -> None:
    object.__setattr__(record, name, bounded(name, getattr(record, name), low, high))


@dataclass(frozen=True)
class PromptAdapterConfig:
    """Limits of an adapter manager.

    Args:
        max_prompt_adapters: Adapters on the device, and so in one batch.
        max_prompt_adapter_token: The most virtual tokens in an adapter. None is no limit.
        max_cpu_prompt_adapters: Adapters in host memory, those on the device included. By default, no others.
        prompt_adapter_dtype: What rows are rounded to. "auto" leaves that to the model.
    """

    max_prompt_adapters: int = 1
    max_prompt_adapter_token: int | None = None
    max_cpu_prompt_adapters: int | None = None
    prompt_adapter_dtype: torch.dtype | str = "auto"

    def __post_init__(self) -> None:
        _store_bounded(self, "max_prompt_adapters", 1, MAX_SIZE - 1)
        if self.max_prompt_adapter_token is not None:
            _store_bounded(self, "max_prompt_adapter_token", 1)
        if self.max_cpu_prompt_adapters is None:
            object.__setattr__(self, "max_cpu_prompt_adapters", self.max_prompt_adapters)
        _store_bounded(self, "max_cpu_prompt_adapters", self.max_prompt_adapters)
        if self.prompt_adapter_dtype not in ("auto", *_DTYPES, *ROW_DTYPES):
            raise ValueError(
                f"prompt_adapter_dtype must be auto, {', '.join(_DTYPES)}, got {show(self.prompt_adapter_dtype)}"
            )

    @property
    def dtype(self) -> torch.dtype | None:
        """`prompt_adapter_dtype` as a torch dtype. None is "auto"."""
        dtype = self.prompt_adapter_dtype
        return _DTYPES.get(dtype) if isinstance(dtype, str) else dtype


@dataclass(frozen=True)
class PromptAdapterRequest:
    """Names an adapter. The id is positive, and stands for one path (and task) for as long as it is loaded."""

    prompt_adapter_name: str
    prompt_adapter_id: int
    prompt_adapter_local_path: str | os.PathLike[str]
    prompt_adapter_num_virtual_tokens: int
    task_id: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt_adapter_name, str):
            raise TypeError(f"prompt_adapter_name must be a string, got {show(self.prompt_adapter_name)}")
        if not isinstance(self.prompt_adapter_local_path, str | os.PathLike):
            raise TypeError(f"prompt_adapter_local_path must be a path, got {show(self.prompt_adapter_local_path)}")
        _store_bounded(self, "prompt_adapter_id", 1, 2**63 - 1)
        _store_bounded(self, "prompt_adapter_num_virtual_tokens", 1)
        if self.task_id is not None:
            _store_bounded(self, "task_id", 0)

    @classmethod
    def from_path(
        cls,
        path: str | os.PathLike[str],
        prompt_adapter_id: int,
        task_id: int | None = None,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> "PromptAdapterRequest":
        """Takes the number of virtual tokens from the adapter's config. The weights are not read.

        With a `revision` or a `subfolder` the request names a local folder, into which a hub's weights are fetched now.
        """
        saved = read_adapter_config(path, task_id, revision=revision, subfolder=subfolder)
        name = os.path.basename(os.path.abspath(os.path.join(path, subfolder or "")))
        path = saved.folder.weights().parent if revision or subfolder else path
        return cls(name, prompt_adapter_id, path, saved.num_virtual_tokens, task_id)

    def check_same_adapter(self, known: "PromptAdapterRequest") -> None:
        """Raises unless this and `known`, which has the same id, ask for the same rows."""
        if self is known:
            return
        for name in ("prompt_adapter_local_path", "prompt_adapter_num_virtual_tokens", "task_id"):
            new, old = getattr(self, name), getattr(known, name)
            if new != old and not (name.endswith("path") and os.path.realpath(new) == os.path.realpath(old)):
                raise ValueError(
                    f"prompt_adapter_id {self.prompt_adapter_id} has {name} {old}, but is now requested with {new}; "
                    "give another adapter another id"
                )


@dataclass(frozen=True)
class PromptAdapterMapping:
    """Which tokens of the flattened batch are virtual. Lists and tensors are stored as tuples.

    Args:
        index_mapping: For each token, its adapter's id if it is a virtual token, and otherwise 0.
        prompt_mapping: For each request, its adapter's id or 0. Embeddings do not depend on it.
        row_mapping: For each token, its row of the adapter; ignored where `index_mapping` is 0. Without it, a
            run of one id takes that adapter's rows in order, again and again.
    """

    index_mapping: Sequence[int]
    prompt_mapping: Sequence[int]
    row_mapping: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("index_mapping", "prompt_mapping"):
            object.__setattr__(self, name, _integers(name, getattr(self, name), 0))
        if self.row_mapping is not None:
            object.__setattr__(self, "row_mapping", rows := _integers("row_mapping", self.row_mapping, -(2**63)))
            if len(rows) != len(self.index_mapping):
                raise ValueError(
                    f"row_mapping has {len(rows)} entries, but index_mapping has {len(self.index_mapping)}"
                )


_Record = TypeVar("_Record", PromptAdapterConfig, PromptAdapterRequest, PromptAdapterMapping)


def as_record(cls: type[_Record], name: str, value: Any) -> _Record:
    """`value`, or a checked copy if it is an engine's own object with the same fields."""
    if isinstance(value, cls):
        return value
    required = [field.name for field in fields(cls) if field.default is MISSING] or [fields(cls)[0].name]
    if not all(hasattr(value, field) for field in required):
        raise TypeError(f"{name} must be a {cls.__name__}, or have {', '.join(required)}; got {show(value)}")
    given = {field.name: getattr(value, field.name, None) for field in fields(cls)}
    return cls(**{key: item for key, item in given.items() if item is not None or key in required})  # type: ignore[arg-type]


def _integers(name: str, values: Any, low: int) -> tuple[int, ...]:
    return tuple(bounded_each(name, as_sequence(name, values), low, 2**63 - 1))
