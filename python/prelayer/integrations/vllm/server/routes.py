"""Answers a completion or a chat with a soft prompt's rows before its prompt."""

import contextlib
import copy
import functools
import importlib
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from prelayer._checks import show
from prelayer.integrations.vllm.catalogue import Catalogue
from prelayer.integrations.vllm.embeds import PLACEHOLDER_ID, padded
from prelayer.integrations.vllm.internals import bad_request, logger
from prelayer.integrations.vllm.penalties import marked


class _Route(NamedTuple):
    path: str
    handler: str  # in the app's state
    create: str
    render: str


ROUTES = (
    _Route("/v1/completions", "openai_serving_completion", "create_completion", "render_completion_request"),
    _Route("/v1/chat/completions", "openai_serving_chat", "create_chat_completion", "render_chat_request"),
)


def divert(handler: Any, route: _Route, catalogue: Catalogue) -> None:
    """A soft prompt's request goes to a copy of the handler, to which that soft prompt is the one model."""
    plain = getattr(handler, route.create)

    async def create(request: Any, raw_request: Any = None) -> Any:
        name = request.model
        # /invocations comes here too, with a name from a header, and vLLM asks it for no API key.
        if name not in catalogue.entries or raw_request is None or raw_request.scope["route"].path != route.path:
            return await plain(request, raw_request)
        _refuse_media(request)
        try:
            rows = await catalogue.rows(name)
        except (OSError, ValueError) as error:
            logger.error("prompt adapter %s cannot be loaded: %s", show(name), error)
            message = f"prompt adapter {show(name)} cannot be loaded; the server's log says why"
            return handler.create_error_response(importlib.import_module("vllm.exceptions").VLLMServerError(message))
        tuned = copy.copy(handler)
        tuned.models, tuned.engine_client = _OneModel(name), _TunedEngine(handler.engine_client, rows)
        # Bound to another copy: a cycle would keep the rows until the next collection.
        setattr(tuned, route.render, functools.partial(_render, copy.copy(tuned), route, len(rows)))
        return await getattr(type(handler), route.create)(tuned, request, raw_request)

    setattr(handler, route.create, create)


def _refuse_media(request: Any) -> None:
    """Before rendering, which would fetch an image and note it as sent to the engine."""
    from vllm.renderers.chat_utils.chat_message import has_non_text_content

    messages = getattr(request, "messages", [])
    for message in messages:
        if isinstance(message, dict) and isinstance(message.get("content"), Iterator):  # pydantic's lazy list
            message["content"] = list(message["content"])
    if has_non_text_content(messages):
        raise _only_text(request)


def _only_text(request: Any) -> Exception:
    return bad_request(f"model {show(request.model)} is a soft prompt, which takes text and token ids only", "model")


async def _render(handler: Any, route: _Route, num_rows: int, request: Any) -> Any:
    """The prompts get a placeholder id for each row, so that vLLM counts the rows and leaves them out of an echo."""
    result = await getattr(handler, route.render)(request)
    prompts = result[1] if isinstance(result, tuple) else result
    if not isinstance(prompts, list):  # vLLM's own refusal
        return result
    config = handler.model_config
    num_new = getattr(request, "max_completion_tokens", None) or request.max_tokens or 1
    for prompt in prompts:
        if prompt["type"] != "token":
            raise _only_text(request)
        handler.renderer.validate_token_ids(ids := prompt["prompt_token_ids"])
        if not ids:
            raise bad_request("the prompt cannot be empty", "prompt")
        if config.is_multimodal_model and max(ids) >= config.get_vocab_size():  # vLLM takes the tokenizer's size there
            raise bad_request(f"token id {max(ids)} is out of the model's vocabulary", "prompt")
        if num_rows + len(ids) + num_new > config.max_model_len:
            counts = f"{num_rows} virtual tokens, {len(ids)} of the prompt and {num_new} new ones"
            raise bad_request(f"{counts} exceed the maximum context length of {config.max_model_len}", "prompt")
        prompt["prompt_token_ids"] = [PLACEHOLDER_ID] * num_rows + ids
        prompt["prompt_echo_mask"] = [False] * num_rows + prompt.get("prompt_echo_mask", [])
    return result


class _OneModel:
    """In place of a handler's `models`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.lora_requests: dict[str, Any] = {}

    def is_base_model(self, name: str) -> bool:
        return name == self._name

    def model_name(self, lora_request: Any = None) -> str:
        return self._name


class _TunedEngine:
    """In place of a handler's `engine_client`. It puts the rows at the placeholders that start each prompt."""

    def __init__(self, engine: Any, rows: Tensor) -> None:
        self._engine, self._rows = engine, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        embeds, mask = padded(self._rows, len(prompt["prompt_token_ids"]))
        prompt = {**prompt, "type": "embeds", "prompt_embeds": embeds, "is_token_ids": mask, "by_prelayer": True}
        params = marked(params, prompt["prompt_token_ids"][len(self._rows) :])
        outputs = self._engine.generate(prompt, params, *args, **kwargs)
        return outputs if params.prompt_logprobs is None else self._without_logprobs_of_placeholders(outputs)

    async def _without_logprobs_of_placeholders(self, outputs: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                if output.prompt_logprobs:
                    count = len(self._rows)
                    output.prompt_logprobs = [x if i >= count else None for i, x in enumerate(output.prompt_logprobs)]
                yield output
