"""Features of images and videos, taken from the model's own forward pass, which is stopped where it calls its decoder.

So whatever a model does between pixels and rows is done, with no code here for any one model. A vision encoder reads
sizes back from the GPU, so it has a thread and a CUDA stream of its own, on which those syncs hold up no step.
"""

import contextvars
import inspect
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prelayer._text import shortened
from prelayer.engine.inputs.media import Features, Media
from prelayer.engine.model import masks, probe
from prelayer.engine.model.context import launching
from prelayer.engine.model.decoder import DEEPSTACK, Keywords, before_decoder
from prelayer.engine.model.probe import Capabilities, RefusalError
from prelayer.engine.sequence import Prompt
from prelayer.patching import internals

_SERVED = ("inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", DEEPSTACK)


class Encoded(NamedTuple):
    errors: dict[Prompt, str]
    computed: torch.cuda.Event | None


class _AtDecoder(BaseException):
    """No `except Exception` in a model can keep it."""


class Encoder:
    def __init__(self, model: PreTrainedModel, capabilities: Capabilities, max_batch_tokens: int) -> None:
        self._model, self._capabilities, self._max_tokens = model, capabilities, max_batch_tokens
        self._device = model.device
        self._thread = ThreadPoolExecutor(1, "prelayer-encoder")

    def submit(self, prompts: list[Prompt]) -> Future[Encoded]:
        """Gives rows to the prompts' features, in the order of the calls."""
        future = self._thread.submit(contextvars.copy_context().run, self._encode_all, prompts)
        # On a CPU there is nothing to overlap. And the probe changes the model's attention, so no step may run.
        if self._device.type == "cpu" or any(map(self._needs_probe, prompts)):
            future.result()
        return future

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _needs_probe(self, prompt: Prompt) -> bool:
        return prompt.unprobed is not None and frozenset(prompt.unprobed.inputs) not in self._capabilities.probed_media

    def _encode_all(self, prompts: list[Prompt]) -> Encoded:
        errors: dict[Prompt, str] = {}
        with launching(self._device, is_urgent=True):
            for prompt in prompts:
                try:
                    if prompt.unprobed and self._needs_probe(prompt):
                        self._encode_and_probe(prompt.unprobed, prompt.features)
                except ValueError as error:
                    errors[prompt] = str(error)
                prompt.unprobed = None
            wanted = dict.fromkeys(f for p in prompts if p not in errors for f in p.features if f.inputs)
            batches = self._batches(wanted)
            for batch in batches:
                try:
                    self._encode(batch)
                except Exception as error:  # an encoder is given what the request says, and may raise anything
                    if len(batch) > 1:
                        batches += [[features] for features in batch]
                    else:
                        message = f"the model cannot encode media: {shortened(error)}"
                        errors = {prompt: message for prompt in prompts if batch[0] in prompt.features} | errors
            return Encoded(errors, None if self._device.type == "cpu" else torch.cuda.current_stream().record_event())

    def _batches(self, wanted: Iterable[Features]) -> list[list[Features]]:
        batches: list[list[Features]] = []
        filling: dict[object, tuple[list[Features], int]] = {}
        for features in wanted:
            batch, total = filling.get(features.group, ([], self._max_tokens))
            if total >= self._max_tokens:
                batch, total = [], 0
                batches.append(batch)
            batch.append(features)
            filling[features.group] = batch, total + features.num_tokens
        return batches

    def _encode(self, batch: list[Features]) -> None:
        """The prompt that the model sees here is nothing but the items' placeholders."""
        counts = [features.num_tokens for features in batch]
        ids = torch.full((1, sum(counts)), batch[0].token_id, device=self._device)
        joined = {name: torch.cat([features.inputs[name] for features in batch]) for name in batch[0].inputs}
        if self._device.type == "cuda":  # they were uploaded on another stream
            for tensor in (tensor for features in batch for tensor in features.inputs.values()):
                tensor.record_stream(torch.cuda.current_stream())
        given = self._at_decoder(input_ids=ids, position_ids=torch.zeros_like(ids), **joined)
        levels = [given["inputs_embeds"][0], *(given.get(DEEPSTACK) or ())]
        for features, *parts in zip(batch, *(level.split(counts) for level in levels), strict=True):
            features.rows, features.inputs = torch.cat(parts, 1), {}

    def _encode_and_probe(self, media: Media, held: list[Features]) -> None:
        """Lets the model prepare a whole prompt by itself, and checks that rows and positions say all that it does."""
        model, ids = self._model, media.token_ids.to(self._device)
        with (
            probe.attending_with(masks.NAME, model),
            masks.watching_masks() as asked,
            internals.replaced(model.base_model, "rope_deltas", None),
        ):
            try:
                given = self._at_decoder(input_ids=ids, **{n: t.to(self._device) for n, t in media.inputs.items()})
            except Exception as error:
                raise ValueError(f"the model cannot encode media: {shortened(error)}") from error
        places = torch.cat([item.places for item in media.items]).sort().values
        with probe.refusing(model, "given images"):
            if any(window is None for _, window in asked):
                raise RefusalError("its attention is two-way over them")
            self._check(given, media, places.to(self._device))
        rows = torch.cat([given["inputs_embeds"][0, places], *(given.get(DEEPSTACK) or ())], 1)
        for features, item in zip(held, media.items, strict=True):
            if features.inputs:
                features.rows, features.inputs = rows[torch.searchsorted(places, item.places)], {}
        self._capabilities.probed_media.add(frozenset(media.inputs))

    def _check(self, given: Keywords, media: Media, places: Tensor) -> None:
        decoder, ids = self._model.get_decoder(), media.token_ids.to(self._device)
        for name in inspect.signature(decoder.forward).parameters:
            if name not in _SERVED and isinstance(given.get(name), Tensor | list | tuple):
                raise RefusalError(f"its language model also takes {name}")
        if given.get(DEEPSTACK) and not hasattr(type(decoder), internals.ADD_DEEPSTACK):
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

    def _at_decoder(self, **inputs: Tensor) -> Keywords:
        given: Keywords = {}

        def stop(keywords: Keywords) -> NoReturn:
            given.update(keywords)
            raise _AtDecoder

        with before_decoder(stop), suppress(_AtDecoder):
            self._model(**inputs, use_cache=False)
        if given.get("inputs_embeds") is None:
            raise ValueError("it gives its language model no inputs_embeds")
        return given
