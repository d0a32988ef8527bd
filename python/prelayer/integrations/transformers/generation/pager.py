"""Every name that we use and that transformers does not make public."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from prelayer.integrations.compatibility import Needs, members, require

TESTED = "5.27.1"
SAFETY_MARGIN = 0.05  # the share of the cache that the scheduler keeps from new requests

_BATCHING = "transformers.generation.continuous_batching"
_ALLOCATOR = (
    "get_write_indices(request_id, past_length, query_length)",
    "get_read_indices(request_id, past_length, query_length)",
    "update(key_states, value_states, layer_idx, read_index, write_index)",
    *("block_table", "block_physical_stride", "_kv_token_views", "_kv_page_views"),
)

ATTENTION_NAMES: Needs = (
    members("transformers.configuration_utils", "PreTrainedConfig", "_attn_implementation_internal"),
)
PAGER_NAMES: Needs = (
    members(
        "transformers.generation.configuration_utils",
        "ContinuousBatchingConfig",
        *("page_size", "num_blocks", "max_batch_tokens", "max_blocks_per_request"),
    ),
    members(
        f"{_BATCHING}.cache",
        "PagedAttentionCache",
        "__init__(config, continuous_batching_config, device, cached_tensor_meta, dtype)",
        *("can_store_request_tokens(state, request_len)", "mark_complete_blocks(state, complete_blocks)"),
        "layer_to_allocator",
    ),
    members(f"{_BATCHING}.cache_allocators.full_attention", "FullAttentionCacheAllocator", *_ALLOCATOR),
    members(f"{_BATCHING}.cache_allocators.sliding_attention", "SlidingAttentionCacheAllocator", *_ALLOCATOR),
    members(f"{_BATCHING}.cache_allocators.compressed_latents", "MLACacheAllocator", *_ALLOCATOR),
    members(f"{_BATCHING}.distributed", "DistributedHelper", "__init__(device_mesh, cpu_group_timeout)"),
    members(
        f"{_BATCHING}.offloading_manager",
        "OffloadingManager",
        "__init__(cache, scheduler, cpu_offload_space_gib, safety_threshold, compute_stream, distributed_helper)",
        "offload_requests()",
    ),
    members(
        f"{_BATCHING}.requests",
        "RequestState",
        *("request_id", "initial_tokens", "max_new_tokens", "position_offset", "tokens_to_process"),
        *("generated_tokens", "status"),
    ),
    members(f"{_BATCHING}.requests", "RequestStatus", "FINISHED"),
    members(f"{_BATCHING}.requests", "FutureRequestState", "state", "has_new_token", "complete_blocks", "query_length"),
    members(
        f"{_BATCHING}.scheduler",
        "FIFOScheduler",
        *("__init__(cache, safety_margin, max_requests_per_batch)", "schedule_batch(token_budget, cache_budget)"),
        *("add_waiting_request(state)", "set_request_cancellation(request_id)", "clear_cancelled_requests()"),
        *("active_requests", "waiting_requests", "starved_requests", "block_new_requests"),
    ),
)


def require_names(needs: Needs) -> None:
    """Raises ImportError if this transformers is too old, or is a later one in which these names have changed."""
    require(transformers, TESTED, needs, "prelayer's generation")


class CachedLayer(NamedTuple):
    """What one call of `cache.update` stores for a token."""

    key_shape: tuple[int, int]  # heads, width
    value_shape: tuple[int, int]
    window: int  # 0 is full attention


class Chunk(NamedTuple):
    """One request's share of a step."""

    number: int
    past: int  # tokens before it
    length: int
    token_ids: list[int]  # of a prompt. It is empty in decoding, where the token is the one that came last
    yields_token: bool
    state: Any  # a preempted request gets another
    completed_blocks: Any


class Pager:
    """transformers' scheduler, paged KV cache and preemption, a step at a time.

    The manager that transformers puts around them also builds a step's inputs, and knows neither rows nor axes.
    """

    def __init__(
        self, layers: Sequence[CachedLayer], like: Tensor, page_size: int, num_tokens: int, max_running: int
    ) -> None:
        from transformers.generation.continuous_batching import (
            cache,
            distributed,
            offloading_manager,
            requests,
            scheduler,
        )

        types = ["sliding_attention" if layer.window else "full_attention" for layer in layers]
        is_latent = layers[0].key_shape != layers[0].value_shape and layers[0].key_shape[0] == 1
        config = SimpleNamespace(
            layer_types=types,
            sliding_window=max(layer.window for layer in layers),
            kv_lora_rank=layers[0].key_shape[1] if is_latent else None,
        )
        stored = {
            index: [((1, heads, 1, width), like.dtype, like.device) for heads, width in layer[:2]]
            for index, layer in enumerate(layers)
        }
        sizes = transformers.ContinuousBatchingConfig(
            page_size=page_size, num_blocks=-(-num_tokens // page_size), max_batch_tokens=1, max_blocks_per_request=0
        )
        self._cache = cache.PagedAttentionCache(config, sizes, like.device, stored, like.dtype)
        self._scheduler = scheduler.FIFOScheduler(self._cache, SAFETY_MARGIN, max_running)
        alone = distributed.DistributedHelper(None, None)
        self._preempt = offloading_manager.OffloadingManager(
            self._cache, self._scheduler, 0.0, 1.0, None, alone
        ).offload_requests
        self._of_layer = [self._cache.layer_to_allocator[index] for index in range(len(layers))]
        self._of_window = {layer.window: allocator for layer, allocator in zip(layers, self._of_layer, strict=True)}
        self._new_state, self._preempted = requests.RequestState, requests.RequestStatus.FINISHED
        self.windows = list(self._of_window)
        self.page_size = page_size
        self._pages: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, number: int, token_ids: list[int]) -> None:
        state = self._new_state(request_id=str(number), initial_tokens=token_ids, max_new_tokens=None)
        self._scheduler.add_waiting_request(state)

    def end(self, number: int) -> None:
        """Frees a request's blocks. Steps that are already queued may still use them."""
        self._scheduler.set_request_cancellation(str(number))
        self._scheduler.clear_cancelled_requests()
        self._scheduler.block_new_requests = False  # set by a preemption

    def schedule(self, max_tokens: int) -> list[Chunk]:
        if (chunks := self._decoding_only(max_tokens)) is not None:
            return chunks
        while (scheduled := self._scheduler.schedule_batch(max_tokens, 2**62)[0]) is None:
            if not self._preempt():
                raise RuntimeError("the KV cache is full, and no request can make room")
        if scheduled and self._scheduler.starved_requests:
            self._preempt()
        chunks = []
        for share in scheduled:
            state, past = share.state, share.state.position_offset
            ids = state.tokens_to_process if past < len(state.initial_tokens) else []
            number, length = int(state.request_id), share.query_length
            chunks.append(Chunk(number, past, length, ids, share.has_new_token, state, share.complete_blocks))
        return chunks

    def _decoding_only(self, max_tokens: int) -> list[Chunk] | None:
        """The step in which the scheduler has nothing to choose. Asking it takes longer than a GPU needs to decode."""
        states, page_size = self._scheduler.active_requests.values(), self.page_size
        if self._scheduler.waiting_requests or len(states) > max_tokens:
            return None
        chunks = []
        for state in states:
            past = state.position_offset
            if past < len(state.initial_tokens):
                return None
            if not past % page_size and not self._cache.can_store_request_tokens(state, 1):
                return None
            chunks.append(Chunk(int(state.request_id), past, 1, [], True, state, None))
        return chunks

    def advance(self, chunks: Iterable[Chunk]) -> None:
        """Call it once the chunks' step is queued. Their prompt blocks are then offered to later steps."""
        for chunk in chunks:
            chunk.state.position_offset += chunk.length
            if chunk.token_ids:
                self._cache.mark_complete_blocks(chunk.state, chunk.completed_blocks)
                chunk.state.tokens_to_process = [0]  # the scheduler counts it

    def record(self, chunk: Chunk, token: int) -> bool:
        """Keeps the token for a preemption. False if one came first: the token will then be generated again."""
        if chunk.state.status is self._preempted:
            return False
        chunk.state.generated_tokens.append(token)
        return True

    def blocks(self, window: int, chunk: Chunk) -> list[int]:
        blocks: list[int] = self._of_window[window].block_table[chunk.state.request_id]
        return blocks

    def rows_written(self, window: int, chunk: Chunk) -> list[int]:
        rows: list[int] = self._of_window[window].get_write_indices(chunk.state.request_id, chunk.past, chunk.length)
        return rows

    def rows_read(self, window: int, chunk: Chunk) -> list[int]:
        """Those of the keys that the chunk sees, its own last. Row 0 is never written, and serves as padding."""
        rows: list[int] = self._of_window[window].get_read_indices(chunk.state.request_id, chunk.past, chunk.length)
        return rows

    def exchange(self, layer: int, k: Tensor, v: Tensor, written: Tensor, read: Tensor) -> tuple[Tensor, Tensor]:
        """Stores k and v, [tokens, heads, width]. Returns the rows `read`, or k and v if there are none."""
        keys, values = self._of_layer[layer].update(k, v, layer, read, written)
        return keys, values

    def rows(self, layer: int) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, each [rows, heads, width]."""
        keys, values = self._of_layer[layer]._kv_token_views[layer]
        return keys, values

    def pages(self, layer: int) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, each [blocks, page, heads, width]."""
        if layer not in self._pages:
            allocator = self._of_layer[layer]
            keys, values = allocator._kv_page_views[layer]
            step = allocator.block_physical_stride // self.page_size
            self._pages[layer] = keys[::step], values[::step]
        return self._pages[layer]
