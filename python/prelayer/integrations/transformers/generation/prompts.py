"""Checks a request and lays out its prompt. It runs in worker threads, and touches no state of the engine."""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from prelayer._checks import bounded, bounded_each, show
from prelayer.adapters.model import PromptAdapterModel
from prelayer.adapters.schema import PromptAdapterConfig, PromptAdapterRequest
from prelayer.adapters.tensor_files import check_finite
from prelayer.integrations.transformers.generation.digests import digest_of
from prelayer.integrations.transformers.generation.media import Item, Media, MediaReader
from prelayer.integrations.transformers.generation.probe import Traits
from prelayer.integrations.transformers.generation.requests import Options, Request
from prelayer.integrations.transformers.generation.sampling import Sampling, checked_sampling
from prelayer.positions.layout import Layout
from prelayer.state.rows import check_rows

_ADAPTERS_ON_HOST = 256  # as many as the loader may have in hand


class Span(NamedTuple):
    """Tokens that take other rows than their ids'."""

    runs: list[tuple[int, int]]  # offset, count
    key: bytes  # spans with equal keys, behind equal tokens, fill the KV cache alike
    source: Tensor | Item


@dataclasses.dataclass(eq=False)
class Prompt:
    number: int
    token_ids: list[int]  # with placeholders under the spans
    spans: list[Span]
    media: Media | None
    layout: Layout | None
    adapter: PromptAdapterRequest | None
    max_new_tokens: int
    sampling: Sampling | None
    stop: Callable[[list[int]], bool] | None
    features: list[Any] = dataclasses.field(default_factory=list)  # keeps those of its media, until its prefill ends

    @property
    def length(self) -> int:
        """The most tokens that it can reach."""
        return len(self.token_ids) + self.max_new_tokens

    @functools.cached_property
    def rows_key(self) -> tuple[bytes, ...]:
        return tuple(span.key for span in self.spans if isinstance(span.source, Tensor))

    @functools.cached_property
    def media_prefix(self) -> int | None:
        """Equal for prompts that are alike up to the end of their first picture."""
        for count, span in enumerate(self.spans, start=1):
            if isinstance(span.source, Item):
                return hash((*self.token_ids[: sum(span.runs[-1])], *(s.key for s in self.spans[:count])))
        return None


class PromptMaker:
    def __init__(self, model: Any, traits: Traits, options: Options, text: Layout) -> None:
        weight = model.get_input_embeddings().weight
        (self._vocab_size, self._hidden_size), self._dtype = weight.shape, weight.dtype
        self._name, self._traits, self._options = type(model).__name__, traits, options
        self._media = MediaReader(model, text)
        self._adapter_lock = threading.Lock()  # so that requests that arrive together read their adapter once
        self._adapter_rows = functools.lru_cache(max(options.max_adapters, _ADAPTERS_ON_HOST))(
            functools.partial(_read_adapter, weight.dtype)
        )

    def make(self, number: int, request: Request) -> Prompt:
        """Raises TypeError or ValueError for a bad request, and OSError for a file that cannot be read."""
        new = request.max_new_tokens
        new = self._options.max_new_tokens if new is None else bounded("max_new_tokens", new, 1)
        sampling = checked_sampling(request.temperature, request.top_p, request.top_k)
        if request.stop is not None and not callable(request.stop):
            raise TypeError(f"stop must be a function of the tokens so far, got {show(request.stop)}")
        given = request.token_ids
        ids = bounded_each("token_ids", given.tolist() if hasattr(given, "tolist") else given, 0, self._vocab_size - 1)
        rows = self._rows(request)
        offset = sum(len(tensor) for tensor in rows.values())
        self._check_length(offset + len(ids), new)
        if rows or request.media:
            self._traits.require_rows(self._name, next(iter(rows), "media"))

        spans, start = [], 0
        for name, tensor in rows.items():
            tensor = tensor.detach().to(self._dtype)
            check_finite(tensor, f"{name} as {self._dtype}")
            spans.append(Span([(start, len(tensor))], digest_of({"rows": tensor}), tensor))
            start += len(tensor)
        media = None if request.media is None else self._media.read(ids, request.media)
        # PEFT gives its model no ids to find media by, so an adapter was trained with every token at its index.
        layout = media.layout.after_text(offset) if media and media.layout and request.adapter is None else None
        spans += [_span(item, offset, layout) for item in media.items] if media else []
        return Prompt(number, [0] * offset + ids, spans, media, layout, request.adapter, new, sampling, request.stop)

    def _rows(self, request: Request) -> dict[str, Tensor]:
        rows = {"soft_prompt": request.soft_prompt, "prompt_embeds": request.prompt_embeds}
        if (adapter := request.adapter) is not None:
            if request.soft_prompt is not None:
                raise ValueError("give adapter or soft_prompt, not both")
            with self._adapter_lock:
                rows = {f"adapter {adapter.prompt_adapter_local_path}": self._adapter_rows(adapter), **rows}
        given = {name: tensor for name, tensor in rows.items() if tensor is not None}
        for name, tensor in given.items():
            check_rows(name, tensor, self._hidden_size)
        return {name: tensor for name, tensor in given.items() if len(tensor)}

    def _check_length(self, length: int, new: int) -> None:
        if not length:
            raise ValueError("the prompt is empty")
        if length + new > self._traits.max_length:
            raise ValueError(f"the prompt's {length} tokens and max_new_tokens={new} exceed {self._traits.limited_by}")


def _read_adapter(dtype: Any, adapter: PromptAdapterRequest) -> Tensor:
    return PromptAdapterModel.from_local_checkpoint(
        adapter.prompt_adapter_local_path,
        prompt_adapter_id=adapter.prompt_adapter_id,
        num_virtual_tokens=adapter.prompt_adapter_num_virtual_tokens,
        config=PromptAdapterConfig(prompt_adapter_dtype=dtype),
        task_id=adapter.task_id,
    ).prompt_embedding


def _span(item: Item, offset: int, layout: Layout | None) -> Span:
    places = item.places + offset
    cuts = [0, *((places.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(places)]
    runs = [
        (first, stop - start) for first, start, stop in zip(places[cuts[:-1]].tolist(), cuts, cuts[1:], strict=False)
    ]
    # The same pixels can lie elsewhere in time, and the text after them then moves too.
    positions = {} if layout is None else {"positions": layout.dense(runs[0][0], sum(runs[-1]) + 1)}
    return Span(runs, hashlib.sha256(item.digest + digest_of(positions)).digest(), item)
