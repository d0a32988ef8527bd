"""Makes the soft prompts' names known to a server that is starting."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from prelayer._checks import show
from prelayer.integrations.vllm.catalogue import Catalogue, Entry
from prelayer.integrations.vllm.internals import bad_request, logger
from prelayer.integrations.vllm.server.routes import ROUTES, divert


class Plan(NamedTuple):
    """Travels in vLLM's arguments to each process that answers HTTP."""

    entries: dict[str, Entry]
    max_loaded: int
    clients_send_embeds: bool


def wrong_route(name: str) -> Exception:
    paths = " and ".join(route.path for route in ROUTES)
    return bad_request(f"model {show(name)} is a soft prompt, which only {paths} apply", "model")


def add_soft_prompts(state: Any) -> None:
    plan: Plan = state.args.prelayer
    catalogue = Catalogue(plan.entries, plan.max_loaded, state.engine_client.model_config.dtype)
    _add_names(state.openai_serving_models, plan.entries)
    for route in ROUTES:
        divert(getattr(state, route.handler), route, catalogue)
    if not plan.clients_send_embeds:
        _refuse_embeds_of_clients(state.engine_client.renderer)
    logger.info("prelayer serves %d soft prompts, with at most %d in memory", len(plan.entries), plan.max_loaded)


def _add_names(models: Any, entries: dict[str, Entry]) -> None:
    """Lists the names. Every route asks whether a name is the base model's, and for one of ours that now raises."""
    from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelPermission

    is_base_model, show_models = models.registry.is_base_model, models.show_available_models

    def refusing(name: str) -> Any:
        if name in entries:
            raise wrong_route(name)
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
            raise bad_request(f"the prompt holds {RESERVED}, which vLLM reserves", "prompt")
        validate(token_ids, **kwargs)

    renderer.validate_token_ids = validating
