"""Every name that is private to vLLM: where the plugin goes in, and how its server comes to know soft prompts."""

import contextlib
import copy
import functools
import importlib
import json
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from prelayer._checks import show
from prelayer._version import __version__
from prelayer.integrations.vllm.catalogue import Catalogue, Entry, Limits, Source, checked_entries
from prelayer.integrations.vllm.embeds import PLACEHOLDER_ID, check_scaling, checked_embeds, checked_tokens, padded
from prelayer.integrations.vllm.on_import import when_imported
from prelayer.integrations.vllm.rotary import rotary_layer
from prelayer.integrations.vllm.states import CpuRopeState, GpuRopeState, RunnerPromptEmbedsState

VERSION = "0.35.0"  # the release whose source these names were checked against
logger = logging.getLogger("vllm.prelayer")  # under vLLM's, so that it shows in the engine's log


def unknown_version() -> str | None:
    """The installed vLLM's version, unless it is the one that we know."""
    version: str = importlib.import_module("vllm").__version__
    return None if re.fullmatch(rf"{re.escape(VERSION)}(\.post\d+)?(\+.*)?", version) else version


def _width(model_config: Any) -> int:
    """OPT's embeddings are narrower than its layers."""
    return int(getattr(model_config.hf_text_config, "word_embed_proj_dim", model_config.get_hidden_size()))


def _bad_request(message: str, parameter: str) -> Exception:
    error: Exception = importlib.import_module("vllm.exceptions").VLLMValidationError(message, parameter=parameter)
    return error


# The plugin

_STATES: dict[str, tuple[str, type]] = {
    "vllm.v1.worker.gpu.mm.rope": ("RopeState", GpuRopeState),
    "vllm.v1.worker.gpu.model_states.default": ("PromptEmbedsState", RunnerPromptEmbedsState),
    "vllm.v1.worker.cpu.rope": ("RopeState", CpuRopeState),
}


def replace_states() -> None:
    def replace(module: ModuleType) -> None:
        name, replacement = _STATES[module.__name__]
        if getattr(module, name) is not replacement:
            setattr(module, name, replacement)
            logger.info("prelayer replaced %s.%s", module.__name__, name)

    for name in _STATES:
        when_imported(name, replace)


def replace_rotary() -> None:
    def replace(module: Any) -> None:
        ops = importlib.import_module("vllm.model_executor.custom_op")
        if not hasattr(ops.op_registry_oot.get("MRotaryEmbedding"), "by_prelayer"):
            layer = ops.CustomOp.register_oot(rotary_layer(module.MRotaryEmbedding), name="MRotaryEmbedding")
            layer.by_prelayer = True
            logger.info("prelayer replaced %s.MRotaryEmbedding", module.__name__)

    # vLLM keys its compiled graphs by these. Without ours, it would reuse a graph that has the other kernel.
    importlib.import_module("vllm.envs").environment_variables["PRELAYER_VLLM_ROTARY"] = lambda: __version__
    when_imported("vllm.model_executor.layers.rotary_embedding.mrope", replace)


def check_requests() -> None:
    """Has the front end refuse the prompts with embeddings that would kill a worker, or lose their media."""
    when_imported("vllm.renderers.base", lambda module: _precede(module.BaseRenderer, "_process_embeds", _no_media))
    when_imported(
        "vllm.v1.engine.input_processor",
        lambda module: _precede(module.InputProcessor, "_validate_model_input", _fit_embeds),
    )


def _precede(cls: Any, name: str, check: Callable[[Any, Any], None]) -> None:
    """On a vLLM that we know, the method first hands its prompt to `check`."""
    method = getattr(cls, name, None)
    if hasattr(method, "by_prelayer") or method is None or unknown_version() is not None:
        return

    @functools.wraps(method)
    def checked(self: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        check(self.model_config, prompt)
        return method(self, prompt, *args, **kwargs)

    vars(checked)["by_prelayer"] = True
    setattr(cls, name, checked)


def _no_media(model_config: Any, prompt: Any) -> None:
    if media := prompt.get("multi_modal_data"):
        message = f"prompt_embeds cannot come with multi_modal_data, {show(list(media))}: vLLM would drop the media"
        raise _bad_request(message, "multi_modal_data")


def _fit_embeds(model_config: Any, prompt: Any) -> None:
    if prompt["type"] == "embeds" and "by_prelayer" not in prompt:  # the server checks what it makes
        try:
            rows = checked_embeds(prompt["prompt_embeds"], _width(model_config), model_config.dtype)
            given = prompt.get("prompt_token_ids"), prompt.get("is_token_ids")
            ids, mask = checked_tokens(*given, len(rows), model_config.get_vocab_size())
        except (TypeError, ValueError) as error:
            raise _bad_request(str(error), "prompt_embeds") from error
        checked = {"prompt_embeds": rows, "prompt_token_ids": ids, "is_token_ids": mask}
        prompt.update({key: value for key, value in checked.items() if value is not None})


# The server


class _Plan(NamedTuple):
    """Travels in vLLM's arguments to each process that answers HTTP."""

    entries: dict[str, Entry]
    max_loaded: int
    clients_send_embeds: bool


class _Route(NamedTuple):
    path: str
    handler: str  # in the app's state
    create: str
    render: str


_ROUTES = (
    _Route("/v1/completions", "openai_serving_completion", "create_completion", "render_completion_request"),
    _Route("/v1/chat/completions", "openai_serving_chat", "create_chat_completion", "render_chat_request"),
)


def serve(flags: Sequence[str], sources: Sequence[Source], max_loaded: int, max_rows: int | None) -> None:
    """Runs `vllm serve` with these flags, once every adapter has been checked against the model's config."""
    if (version := unknown_version()) is not None:
        raise ImportError(f"prelayer serve needs vLLM {VERSION}, but this is {version}")
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    parser, command = FlexibleArgumentParser(prog="prelayer"), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *flags])
    configure_logging_from_args(args)
    command.validate(args)
    if sources:
        args.model = args.model_tag or args.model
        names = [*(args.served_model_name or [args.model]), *(lora.name for lora in args.lora_modules or ())]
        entries = checked_entries(sources, names, _limits(args)._replace(max_rows=max_rows))
        args.prelayer = _Plan(entries, max_loaded, args.enable_prompt_embeds)
        args.enable_prompt_embeds = True
        args.middleware = [f"{__name__}.{Middleware.__name__}", *args.middleware]
    command.cmd(args)


def _limits(args: Any) -> Limits:
    from vllm import AsyncEngineArgs, envs

    for name, is_set in (
        ("--grpc", args.grpc),
        ("VLLM_USE_RUST_FRONTEND", envs.VLLM_USE_RUST_FRONTEND),
        ("VLLM_SKIP_MODEL_NAME_VALIDATION", envs.VLLM_SKIP_MODEL_NAME_VALIDATION),
    ):
        if is_set:
            raise ValueError(f"{name} cannot go with --prompt-adapters: the base model could answer under their names")
    config = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise ValueError(f"--prompt-adapters needs a decoder that generates text, which {show(args.model)} is not")
    check_scaling(config.hf_config)
    return Limits(_width(config), config.dtype, config.max_model_len)


class Middleware:
    """For vLLM's `--middleware`. It adds the names as the server starts, and watches one route.

    An endpoint plugin would have to be listed in VLLM_PLUGINS. Setting that turns the unlisted plugins off, and
    listing them all turns on those that wait to be named, such as the one that downloads LoRAs for clients.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            try:
                _add_soft_prompts(scope["app"].state)
            except Exception as error:  # uvicorn would take it for an app with no startup, and carry on
                await send({"type": "lifespan.startup.failed", "message": f"prelayer: {error!r}"})
                raise
        elif scope["type"] == "http" and scope["path"].endswith("/invocations"):
            return await self._invocation(scope, receive, send)
        await self._app(scope, receive, send)

    async def _invocation(self, scope: Any, receive: Any, send: Any) -> None:
        """SageMaker's route overwrites `model` before any handler sees it, so the base model would answer."""
        from starlette.requests import Request
        from starlette.responses import JSONResponse
        from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

        body, name = await Request(scope, receive).body(), None
        with contextlib.suppress(AttributeError, ValueError, RecursionError):  # vLLM reports those
            name = json.loads(body).get("model")
        if isinstance(name, str) and name in scope["app"].state.args.prelayer.entries:
            await JSONResponse(create_error_response(_wrong_route(name)).model_dump(), 400)(scope, receive, send)
            return
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)


def _wrong_route(name: str) -> Exception:
    paths = " and ".join(route.path for route in _ROUTES)
    return _bad_request(f"model {show(name)} is a soft prompt, which only {paths} apply", "model")


def _add_soft_prompts(state: Any) -> None:
    plan: _Plan = state.args.prelayer
    catalogue = Catalogue(plan.entries, plan.max_loaded, state.engine_client.model_config.dtype)
    _add_names(state.openai_serving_models, plan.entries)
    for route in _ROUTES:
        _divert(getattr(state, route.handler), route, catalogue)
    if not plan.clients_send_embeds:
        _refuse_embeds_of_clients(state.engine_client.renderer)
    logger.info("prelayer serves %d soft prompts, with at most %d in memory", len(plan.entries), plan.max_loaded)


def _add_names(models: Any, entries: dict[str, Entry]) -> None:
    """Lists the names. Every route asks whether a name is the base model's, and for one of ours that now raises."""
    from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelPermission

    is_base_model, show_models = models.registry.is_base_model, models.show_available_models

    def refusing(name: str) -> Any:
        if name in entries:
            raise _wrong_route(name)
        return is_base_model(name)

    async def listing() -> Any:
        listed = await show_models()
        card = {"parent": models.model_name(), "permission": [ModelPermission()]}
        listed.data += [ModelCard(id=name, root=name, **card) for name in entries]
        return listed

    models.registry.is_base_model, models.show_available_models = refusing, listing


def _refuse_embeds_of_clients(renderer: Any) -> None:
    """We turned prompt embeddings on for the engine. The user did not ask to unpickle tensors from clients."""
    from vllm.renderers.hf import PROMPT_EMBEDS_PLACEHOLDER_TOKEN as RESERVED

    renderer.model_config = copy.copy(renderer.model_config)
    renderer.model_config.enable_prompt_embeds = False
    validate = renderer.validate_token_ids
    reserved = [] if renderer.tokenizer is None else renderer.tokenizer.encode(RESERVED, add_special_tokens=False)

    def validating(token_ids: Sequence[int], **kwargs: Any) -> None:
        """The flag has added a token to the tokenizer, for which the model has no trained row."""
        if len(reserved) == 1 and reserved[0] in token_ids:
            raise _bad_request(f"the prompt holds {RESERVED}, which vLLM reserves", "prompt")
        validate(token_ids, **kwargs)

    renderer.validate_token_ids = validating


def _divert(handler: Any, route: _Route, catalogue: Catalogue) -> None:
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
    """Before rendering, which would fetch a picture and note it as sent to the engine."""
    from vllm.renderers.chat_utils.chat_message import has_non_text_content

    messages = getattr(request, "messages", [])
    for message in messages:
        if isinstance(message, dict) and isinstance(message.get("content"), Iterator):  # pydantic's lazy list
            message["content"] = list(message["content"])
    if has_non_text_content(messages):
        raise _only_text(request)


def _only_text(request: Any) -> Exception:
    return _bad_request(f"model {show(request.model)} is a soft prompt, which takes text and token ids only", "model")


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
            raise _bad_request("the prompt cannot be empty", "prompt")
        if config.is_multimodal_model and max(ids) >= config.get_vocab_size():  # vLLM takes the tokenizer's size there
            raise _bad_request(f"token id {max(ids)} is out of the model's vocabulary", "prompt")
        if num_rows + len(ids) + num_new > config.max_model_len:
            counts = f"{num_rows} virtual tokens, {len(ids)} of the prompt and {num_new} new ones"
            raise _bad_request(f"{counts} exceed the maximum context length of {config.max_model_len}", "prompt")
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
        outputs = self._engine.generate(prompt, params, *args, **kwargs)
        return outputs if params.prompt_logprobs is None else self._without_logprobs_of_placeholders(outputs)

    async def _without_logprobs_of_placeholders(self, outputs: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                if output.prompt_logprobs:
                    count = len(self._rows)
                    output.prompt_logprobs = [x if i >= count else None for i, x in enumerate(output.prompt_logprobs)]
                yield output
