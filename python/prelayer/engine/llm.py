"""The engine as its users see it: requests in, text out."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from prelayer._checks import bounded, bounded_each, show
from prelayer.adapters.embeds import load_embeds
from prelayer.adapters.schema import PromptAdapterRequest
from prelayer.engine.core import Engine
from prelayer.engine.detokenizer import Detokenizer
from prelayer.engine.inputs.chat import ChatReader
from prelayer.engine.inputs.media import MediaReader
from prelayer.engine.inputs.prefetch import Task
from prelayer.engine.inputs.sources import find_adapter, local_path
from prelayer.engine.inputs.workers import Workers
from prelayer.engine.model import loading
from prelayer.engine.openai import id_of, parse_request
from prelayer.engine.options import Options
from prelayer.engine.request import Request, SamplingParams
from prelayer.engine.seeds import Seeds
from prelayer.engine.sequence import Answer, Sequence

_MAX_WORKERS = 8

Requests = Iterable[Mapping[str, object] | Request]


class LLM(AbstractContextManager["LLM"]):
    """A model that is loaded, probed and patched once. Its KV cache, prefixes and CUDA graphs last from call to call.

    Args:
        model: A hub id, a folder, or a transformers model. One that cannot be served exactly raises ValueError.
        processor: For a model that is already loaded, its processor or tokenizer.
        device: By default, a GPU if there is one.
        dtype: "auto" is float32 on a CPU, and the model's own on a GPU.
        max_new_tokens: For requests that name no length.
        seed: Makes sampled answers repeat. torch's own generators are neither read nor changed.
        ignore_eos: Go on past the model's end tokens.
        allow_remote_media: Fetch http(s) URLs, from any host that this machine can reach.
        base_dir: Where requests' relative paths start. By default, the working directory.
        max_batch_tokens: The most tokens in a step. Longer prompts are prefilled in chunks. None fits the device.
        max_cache_tokens: The size of the KV cache. None fits the memory that the process may use.
        page_size: Tokens in a block of the KV cache, the unit in which prefixes are shared. None fits the device.
        max_adapters: Different adapters on the device at once. Requests for others wait.
        compile: Run the model's feed-forward blocks under torch.compile.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        processor: ProcessorMixin | PreTrainedTokenizerBase | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str = "auto",
        max_new_tokens: int = 32,
        seed: int | None = None,
        ignore_eos: bool = False,
        allow_remote_media: bool = False,
        base_dir: str | os.PathLike[str] = "",
        max_batch_tokens: int | None = None,
        max_cache_tokens: int | None = None,
        page_size: int | None = None,
        max_adapters: int = 64,
        compile: bool = False,
    ) -> None:
        options = Options(
            max_batch_tokens=max_batch_tokens,
            max_cache_tokens=max_cache_tokens,
            page_size=page_size,
            max_adapters=max_adapters,
            compile=compile,
        )
        self._max_new_tokens, self._base_dir = bounded("max_new_tokens", max_new_tokens, 1), Path(base_dir)
        self._seed = None if seed is None else bounded("seed", seed, 0, 2**64 - 1)
        if isinstance(model, str | os.PathLike):
            if processor is not None:
                raise ValueError(f"processor is for a model that is already loaded, but model is {show(model)}")
            loaded = loading.load(model, dtype, loading.device_of(device))
        elif (device, dtype) != (None, "auto"):
            raise ValueError(f"a loaded model stays as it is, but device is {show(device)} and dtype {show(dtype)}")
        else:
            loaded = loading.adopt(model, processor)
        self._tokenizer, self._stop_token_ids = loaded.tokenizer, frozenset() if ignore_eos else loaded.eos_token_ids
        self._chat = ChatReader(loaded.tokenizer, loaded.processor, MediaReader(loaded.model), allow_remote_media)
        self._num_threads = 2
        with ExitStack() as stack:
            if not isinstance(loaded.processor, str):
                pins = loaded.model.device.type == "cuda"
                self._workers = stack.enter_context(
                    closing(Workers(self._chat.read_media, self._chat.set_up_worker, pins))
                )
                self._num_threads = min(max(len(os.sched_getaffinity(0)), 2), _MAX_WORKERS)
            self._engine = stack.enter_context(closing(Engine(loaded.model, options, captures_graphs=True)))
            self._close = weakref.finalize(self, stack.pop_all().close)

    def generate(self, requests: Requests) -> list[Answer]:
        """An answer for each request, in order. A bad request gets an `error`, and the others go on.

        Whatever stops the call, such as a KeyboardInterrupt, carries the finished answers as its `answers`.
        """
        answers: list[Answer] = []
        try:
            with closing(self.stream(requests)) as stream:
                answers.extend(stream)
        except BaseException as error:
            vars(error)["answers"] = answers
            raise
        finally:
            answers.sort(key=lambda answer: answer.index)
        return answers

    def stream(
        self, requests: Requests, *, on_tokens: Callable[[int], object] | None = None
    ) -> Generator[Answer, None, None]:
        """Answers as they finish. Leaving early aborts the requests that have been read.

        Args:
            requests: Any iterable, even an endless one. Another thread reads it, shortly before each request's turn.
            on_tokens: Called after each step with its number of new tokens.
        """
        if isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
            raise TypeError(f"requests must be a list or another iterable of dicts, got {show(requests)}")
        yield from self._engine.stream(self._tasks(requests), self._num_threads, on_tokens)

    def close(self) -> None:
        """Frees the KV cache, ends the worker processes, and unpatches a model that it patched."""
        self._close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tasks(self, requests: Requests) -> Iterator[Task]:
        seeds, adapters = Seeds(self._seed), functools.lru_cache(4096)(find_adapter)
        for index, fields in enumerate(requests):
            answer = Answer(index)
            try:
                if isinstance(fields, Mapping):
                    answer.id, answer.metadata = id_of(fields), fields.get("metadata")
                request = fields if isinstance(fields, Request) else parse_request(fields)
                answer.id, answer.metadata = request.id, request.metadata
                yield answer, functools.partial(self._prepare, answer, request, seeds.of(request), adapters)
            except Exception as error:  # an image of the caller's may raise anything as it is loaded
                yield dataclasses.replace(answer, error=str(error)), None

    def _prepare(
        self, answer: Answer, request: Request, seed: int, adapters: Callable[..., PromptAdapterRequest]
    ) -> Sequence:
        prompts, folder = self._engine.prompts, self._base_dir.absolute()
        max_tokens, embeds, media = request.max_tokens or self._max_new_tokens, request.prompt_embeds, None
        self._chat.check(request, prompts.max_length)
        adapter = adapters(folder, request.adapter, request.task_id) if request.adapter else None
        if isinstance(embeds, str):
            embeds = load_embeds(local_path(folder, embeds), max_shape=(prompts.max_length, prompts.hidden_size))
        if request.media:
            token_ids, media = self._workers(request.model_copy(update={"stop": [], "metadata": None}), folder)
        elif request.prompt is not None or request.messages is not None:
            token_ids = self._chat.token_ids(request)
        else:
            token_ids = request.prompt_token_ids or []
        token_ids = bounded_each("prompt_token_ids", token_ids, 0, prompts.vocab_size - 1)
        prompt = prompts.make(token_ids, max_tokens, {"prompt_embeds": embeds}, adapter, media)
        stop, stops = (request.stop, []) if callable(request.stop) else (None, request.stop)
        detokenizer = Detokenizer(self._tokenizer, stops)
        sampling = SamplingParams.model_construct(
            **{name: getattr(request, name) for name in SamplingParams.model_fields}
        )
        return Sequence(answer, prompt, max_tokens, sampling, seed, self._stop_token_ids, stop, detokenizer)
