"""A server's soft prompts by name. All are checked at the start, and the recently used stay in memory."""

import asyncio
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelayer._checks import show
from prelayer._text import describe
from prelayer.adapters.digests import row_digests
from prelayer.adapters.managers import LRUCacheWorkerPromptAdapterManager
from prelayer.adapters.model import PromptAdapterModel
from prelayer.adapters.peft import load_soft_prompt
from prelayer.adapters.schema import PromptAdapterConfig, PromptAdapterRequest
from prelayer.adapters.tensor_files import check_finite

_READERS = 4  # threads of our own, so that a slow disk takes none of vLLM's


class Source(NamedTuple):
    name: str
    path: str
    task_id: int | None = None


class Limits(NamedTuple):
    """What an adapter must fit."""

    width: int
    dtype: torch.dtype
    max_model_len: int
    max_rows: int | None = None


class Entry(NamedTuple):
    request: PromptAdapterRequest
    digest: bytes  # of the rows at the start: a name must not change its meaning when it is evicted


def checked_entries(sources: Iterable[Source], taken: Iterable[str], limits: Limits) -> dict[str, Entry]:
    """Reads each adapter in turn, and keeps none. `taken` are the names of the model and its LoRAs."""
    entries: dict[str, Entry] = {}
    taken = set(taken)
    for name, path, task_id in sources:
        try:
            if name in entries or name in taken:
                raise ValueError("the model or another adapter has that name")
            rows = load_soft_prompt(path, task_id)
            _check_fit(rows, limits)
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"prompt adapter {show(name)}: {describe(error)}") from error
        entries[name] = Entry(PromptAdapterRequest(name, len(entries) + 1, path, len(rows), task_id), _digest(rows))
    return entries


def _check_fit(rows: Tensor, limits: Limits) -> None:
    count, width = rows.shape
    if width != limits.width:
        raise ValueError(f"its rows have width {width}, but the model's have {limits.width}")
    if limits.max_rows is not None and count > limits.max_rows:
        raise ValueError(f"it has {count} virtual tokens, but --max-prompt-adapter-token is {limits.max_rows}")
    if count + 2 > limits.max_model_len:
        raise ValueError(f"its {count} virtual tokens leave no room in --max-model-len {limits.max_model_len}")
    check_finite(rows.to(limits.dtype), f"its rows as {limits.dtype}")


def _digest(rows: Tensor) -> bytes:
    return hashlib.sha256(row_digests(rows)).digest()


def _read(entry: Entry) -> Tensor:
    rows = load_soft_prompt(entry.request.prompt_adapter_local_path, entry.request.task_id)
    if _digest(rows) != entry.digest:
        raise ValueError(f"{entry.request.prompt_adapter_local_path} has changed since the server started")
    return rows


class Catalogue:
    """Use it from one event loop. Only that touches the manager; files are read in other threads."""

    def __init__(self, entries: dict[str, Entry], max_loaded: int, dtype: torch.dtype) -> None:
        self.entries = entries
        self._arrived: dict[int, Tensor] = {}
        self._loading: dict[str, asyncio.Task[Tensor]] = {}
        self._readers = ThreadPoolExecutor(_READERS, "prelayer-adapters")
        arrived = self._arrived

        class AlreadyRead(PromptAdapterModel):
            @classmethod
            def from_local_checkpoint(cls, path: Any, prompt_adapter_id: int, *_: Any, **__: Any) -> PromptAdapterModel:
                rows = arrived.pop(prompt_adapter_id)
                return cls(prompt_adapter_id, len(rows), rows)

        config = PromptAdapterConfig(max_loaded, prompt_adapter_dtype=dtype)
        self._manager = LRUCacheWorkerPromptAdapterManager(1, 1, "cpu", config, AlreadyRead)

    async def rows(self, name: str) -> Tensor:
        """Requests that wait for the same adapter share one read, which goes on if some of them hang up."""
        entry = self.entries[name]
        if entry.request.prompt_adapter_id in self._manager.list_adapters():
            return self._use(entry.request)
        if name not in self._loading:
            self._loading[name] = asyncio.create_task(self._load(entry))
        return await asyncio.shield(self._loading[name])

    async def _load(self, entry: Entry) -> Tensor:
        try:
            rows = await asyncio.get_running_loop().run_in_executor(self._readers, _read, entry)
            self._arrived[entry.request.prompt_adapter_id] = rows
            return self._use(entry.request)
        finally:
            del self._loading[entry.request.prompt_adapter_name]

    def _use(self, request: PromptAdapterRequest) -> Tensor:
        self._manager.add_adapter(request)
        return self._manager.get_rows(request.prompt_adapter_id)
