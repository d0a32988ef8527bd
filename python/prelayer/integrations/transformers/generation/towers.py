"""Features of pictures and videos, taken from the model's own forward pass, which is stopped at its decoder's door.

So whatever a model does between pixels and rows is done, with no code here for any one model.
"""

import inspect
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from prelayer._text import shortened
from prelayer.integrations.transformers.generation import masks, probe
from prelayer.integrations.transformers.generation.media import Item, Media
from prelayer.integrations.transformers.generation.probe import RefusalError, Traits
from prelayer.integrations.transformers.generation.prompts import Prompt
from prelayer.integrations.transformers.generation.setting import side_stream
from prelayer.patching import internals

_DEEPSTACK = "deepstack_visual_embeds"
_SERVED = ("inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", _DEEPSTACK)


class Features:
    """Of one item, shared by all prompts that show it, and freed with the last of them."""

    def __init__(self, item: Item) -> None:
        self.item = item
        self.uploaded: dict[str, Tensor] | None = None
        self.rows: Tensor | None = None  # [tokens, hidden], and then any deepstack levels
        self.leaders: dict[int | None, int] = {}  # for each prefix, the request that brought it into the KV cache


class _AtDecoder(BaseException):
    """No `except Exception` in a model can keep it."""


class Towers:
    def __init__(self, model: Any, traits: Traits, max_batch_tokens: int) -> None:
        self._model, self._traits, self._max_tokens = model, traits, max_batch_tokens
        self._device = model.device
        self._live: weakref.WeakValueDictionary[bytes, Features] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def hold(self, prompt: Prompt) -> None:
        """Sets `prompt.features`, and sends new pixels on their way. Any thread may call it."""
        for item in prompt.media.items if prompt.media else ():
            with self._lock:
                features = self._live.setdefault(item.digest, fresh := Features(item))
            if features is fresh:
                features.uploaded = self._on_device(item.inputs)
            prompt.features.append(features)

    def encode(self, prompts: Iterable[Prompt]) -> dict[int, str]:
        """Gives rows to the features that the prompts hold. Returns the errors, by the number of the request."""
        with ExitStack() as stack:
            if self._device.type == "cuda":
                # A tower reads sizes back from the GPU. On a stream of its own, it then waits for no step.
                stream, steps = side_stream(self._device, is_urgent=True), torch.cuda.current_stream(self._device)
                stack.callback(steps.wait_stream, stream)
                stack.enter_context(torch.cuda.stream(stream))
            return self._encode_all(prompts)

    def _encode_all(self, prompts: Iterable[Prompt]) -> dict[int, str]:
        errors: dict[int, str] = {}
        users: dict[Features, list[int]] = defaultdict(list)
        for prompt in prompts:
            try:
                if prompt.media and frozenset(prompt.media.inputs) not in self._traits.checked_media:
                    self._encode_and_check(prompt.media, prompt.features)
            except ValueError as error:
                errors[prompt.number] = str(error)
                continue
            for features in prompt.features:
                users[features].append(prompt.number)
        batches = self._batches(features for features in users if features.rows is None)
        for batch in batches:
            try:
                self._encode(batch)
            except Exception as error:  # a tower is given what the request says, and may raise anything
                if len(batch) > 1:
                    batches += [[features] for features in batch]
                else:
                    errors |= dict.fromkeys(users[batch[0]], f"the model cannot encode media: {shortened(error)}")
        return errors

    def _batches(self, wanted: Iterable[Features]) -> list[list[Features]]:
        batches: list[list[Features]] = []
        filling: dict[object, tuple[list[Features], int]] = {}
        for features in wanted:
            group, count = features.item.group, len(features.item.places)
            batch, total = filling.get(group, ([], self._max_tokens))
            if total >= self._max_tokens:
                batch, total = [], 0
                batches.append(batch)
            batch.append(features)
            filling[group] = batch, total + count
        return batches

    def _encode(self, batch: Sequence[Features]) -> None:
        """The prompt that the model sees here is nothing but the items' placeholders."""
        inputs = [features.uploaded or self._on_device(features.item.inputs) for features in batch]
        counts = [len(features.item.places) for features in batch]
        ids = torch.full((1, sum(counts)), batch[0].item.token_id, device=self._device)
        joined = {name: torch.cat([own[name] for own in inputs]) for name in inputs[0]}
        if self._device.type == "cuda":  # they were uploaded on another stream
            for tensor in (tensor for own in inputs for tensor in own.values()):
                tensor.record_stream(torch.cuda.current_stream(self._device))
        given = self._at_decoder(input_ids=ids, position_ids=torch.zeros_like(ids), **joined)
        levels = [given["inputs_embeds"][0], *(given.get(_DEEPSTACK) or ())]
        for features, *parts in zip(batch, *(level.split(counts) for level in levels), strict=True):
            features.rows, features.uploaded = torch.cat(parts, 1), None

    def _encode_and_check(self, media: Media, held: Sequence[Features]) -> None:
        """Lets the model prepare a whole prompt by itself, and checks that rows and positions say all that it does."""
        model, ids = self._model, media.token_ids.to(self._device)
        with (
            probe.attending_with(masks.NAME, model),
            masks.watching_masks() as asked,
            internals.replaced(model.base_model, "rope_deltas", None),
        ):
            try:
                given = self._at_decoder(input_ids=ids, **self._on_device(media.inputs))
            except Exception as error:
                raise ValueError(f"the model cannot encode media: {shortened(error)}") from error
        places = torch.cat([item.places for item in media.items]).sort().values
        with probe.refusing(model, "given pictures"):
            if any(window is None for _, window in asked):
                raise RefusalError("its attention is two-way over them")
            self._check(given, media, places.to(self._device))
        rows = torch.cat([given["inputs_embeds"][0, places], *(given.get(_DEEPSTACK) or ())], 1)
        for features, item in zip(held, media.items, strict=True):
            features.rows, features.uploaded = rows[torch.searchsorted(places, item.places)], None
        self._traits.checked_media.add(frozenset(media.inputs))

    def _check(self, given: dict[str, Any], media: Media, places: Tensor) -> None:
        decoder, ids = self._model.get_decoder(), media.token_ids.to(self._device)
        for name in inspect.signature(decoder.forward).parameters:
            if name not in _SERVED and isinstance(given.get(name), Tensor | list | tuple):
                raise RefusalError(f"its language model also takes {name}")
        if given.get(_DEEPSTACK) and not hasattr(decoder, internals.ADD_DEEPSTACK):
            raise RefusalError("it adds deepstack features in a way of its own")
        is_text = torch.ones_like(ids, dtype=torch.bool).index_fill_(1, places, False)
        embeds = given["inputs_embeds"]
        if embeds.shape[:2] != ids.shape or not embeds[is_text].equal(decoder.get_input_embeddings()(ids[is_text])):
            raise RefusalError("it changes more of a prompt than the rows under its placeholder tokens")
        indices = torch.arange(ids.size(1), device=self._device)[None]
        ours = indices if media.layout is None else media.layout.dense().to(self._device)
        theirs = indices if given.get("position_ids") is None else given["position_ids"]
        # Before its axes, a model may put each token's index.
        axes = theirs.reshape(-1, ids.size(1))[-len(ours) :]
        if (theirs.dim() == 3 and media.layout is None) or not (axes == ours).all():
            raise RefusalError("it gives their tokens other positions than prelayer does")

    def _at_decoder(self, **inputs: Tensor) -> dict[str, Any]:
        """The keywords with which the model calls its decoder."""
        given: dict[str, Any] = {}

        def stop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> NoReturn:
            given.update(kwargs)
            raise _AtDecoder

        with self._model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), suppress(_AtDecoder):
            self._model(**inputs, use_cache=False)
        if given.get("inputs_embeds") is None:
            raise ValueError("it gives its language model no inputs_embeds")
        return given

    def _on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}
