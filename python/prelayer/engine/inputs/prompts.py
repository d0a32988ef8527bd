"""Lays out a prompt from ids, rows and media, and hashes its blocks. Any thread may call it."""

import itertools
import struct
import threading
import weakref

from torch import Tensor
from transformers import PreTrainedModel

from prelayer.adapters.keys import block_keys
from prelayer.adapters.managers import LRUCacheWorkerPromptAdapterManager
from prelayer.adapters.schema import PromptAdapterConfig, PromptAdapterRequest
from prelayer.adapters.tensor_files import check_finite
from prelayer.engine.cache.sizing import MAX_RUNNING, Sizes
from prelayer.engine.inputs.media import Features, Item, Media
from prelayer.engine.model.probe import Capabilities
from prelayer.engine.sequence import Prompt, Span
from prelayer.state.rows import check_rows


class PromptMaker:
    def __init__(self, model: PreTrainedModel, capabilities: Capabilities, sizes: Sizes) -> None:
        weight = model.get_input_embeddings().weight
        (self.vocab_size, self.hidden_size), self._dtype, self._device = weight.shape, weight.dtype, weight.device
        self._name, self._capabilities, self._sizes = type(model).__name__, capabilities, sizes
        self.max_length = min(capabilities.max_length, sizes.cache_tokens)  # of a prompt
        self.max_total = min(capabilities.max_length, sizes.cache_tokens + 1)  # with its answer
        # On the host. Rows go to the device for the steps that compute them.
        config = PromptAdapterConfig(MAX_RUNNING, prompt_adapter_dtype=weight.dtype)
        self._adapters = LRUCacheWorkerPromptAdapterManager(MAX_RUNNING, 1, "cpu", config)
        self._features: weakref.WeakValueDictionary[bytes, Features] = weakref.WeakValueDictionary()
        self._adapter_lock, self._features_lock = threading.Lock(), threading.Lock()

    def make(
        self,
        token_ids: list[int],
        max_tokens: int,
        rows: dict[str, Tensor | None],
        adapter: PromptAdapterRequest | None,
        media: Media | None,
    ) -> Prompt:
        """The model reads the adapter, the named `rows` in order, and then the ids. Raises for a bad request."""
        if adapter is not None:
            rows = {f"adapter {adapter.prompt_adapter_local_path}": self._adapter_rows(adapter), **rows}
        spans, placed, offset = [], [], 0
        for name, tensor in rows.items():
            if tensor is not None:
                check_rows(name, tensor, self.hidden_size)
            if tensor is not None and len(tensor):
                self._capabilities.require_rows(self._name, name)
                self.check_length(offset + len(tensor) + len(token_ids), max_tokens)
                check_finite(tensor := tensor.detach().to(self._dtype), f"{name} as {self._dtype}")
                spans.append(Span([(offset, len(tensor))], tensor))
                placed.append((offset, tensor))
                offset += len(tensor)
        self.check_length(offset + len(token_ids), max_tokens)
        prompt = Prompt([0] * offset + token_ids, [], spans, adapter=adapter and adapter.prompt_adapter_id)
        hashed = list(prompt.token_ids)
        if media is not None:
            self._capabilities.require_rows(self._name, "media")
            # PEFT gives its model no ids to find media by, so an adapter was trained with every token at its index.
            prompt.layout = media.layout.after_text(offset) if media.layout and adapter is None else None
            prompt.unprobed = None if frozenset(media.inputs) in self._capabilities.probed_media else media
            for item in media.items:
                spans.append(span := Span(_runs(item, offset), self._shared_features(item)))
                # Features are not known yet. So the digest of their pixels stands in, as ids past any vocabulary.
                stand_ins = itertools.cycle([word >> 2 | 2**62 for word in struct.unpack("4Q", item.digest)])
                for start, count in span.runs:
                    hashed[start : start + count] = itertools.islice(stand_ins, count)
        prompt.block_keys = block_keys(hashed, self._sizes.block_size, placed, prompt.layout)
        return prompt

    def check_length(self, length: int, max_tokens: int) -> None:
        if not length:
            raise ValueError("the prompt is empty")
        if length + max_tokens > self._capabilities.max_length:
            raise ValueError(
                f"the prompt's {length} tokens and {max_tokens} new exceed {self._capabilities.limited_by}"
            )
        if length > self._sizes.cache_tokens:
            raise ValueError(
                f"the prompt's {length} tokens exceed the {self._sizes.cache_tokens} that the KV cache has room for"
            )

    def _adapter_rows(self, adapter: PromptAdapterRequest) -> Tensor:
        with self._adapter_lock:
            try:
                self._adapters.add_adapter(adapter)
            except RuntimeError as error:  # it names the adapter by an id that the user may never have seen
                raise error.__cause__ or error from None
            return self._adapters.get_rows(adapter.prompt_adapter_id)

    def _shared_features(self, item: Item) -> Features:
        with self._features_lock:
            if (features := self._features.get(item.digest)) is None:
                inputs = {name: tensor.to(self._device) for name, tensor in item.inputs.items()}
                features = self._features[item.digest] = Features(item.token_id, len(item.places), item.group, inputs)
        return features


def _runs(item: Item, offset: int) -> list[tuple[int, int]]:
    places = item.places.numpy() + offset
    cuts = [0, *((places[1:] != places[:-1] + 1).nonzero()[0] + 1).tolist(), len(places)]
    return [(int(places[start]), stop - start) for start, stop in itertools.pairwise(cuts)]
