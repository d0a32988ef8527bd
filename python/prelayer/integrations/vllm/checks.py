"""Has vLLM's front end refuse the prompts with embeddings that would kill a worker, or lose their media."""

import functools
from collections.abc import Callable
from typing import Any

from prelayer._checks import show
from prelayer.integrations.vllm import internals
from prelayer.integrations.vllm.embeds import checked_embeds, checked_tokens
from prelayer.integrations.vllm.internals import bad_request, width
from prelayer.integrations.vllm.on_import import when_imported


def check_requests() -> None:
    """Takes effect as vLLM is imported. A vLLM in which the checks cannot be put raises ImportError."""
    when_imported("vllm", lambda _: internals.require_names(internals.CHECKS, "prelayer's check of requests"))
    when_imported("vllm.renderers.base", lambda module: _precede(module.BaseRenderer, "_process_embeds", _no_media))
    when_imported(
        "vllm.v1.engine.input_processor",
        lambda module: _precede(module.InputProcessor, "_validate_model_input", _fit_embeds),
    )


def _precede(cls: Any, name: str, check: Callable[[Any, Any], None]) -> None:
    """The method first hands its prompt to `check`."""
    method = getattr(cls, name)
    if hasattr(method, "by_prelayer"):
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
        raise bad_request(message, "multi_modal_data")


def _fit_embeds(model_config: Any, prompt: Any) -> None:
    if prompt["type"] == "embeds" and "by_prelayer" not in prompt:  # the server checks what it makes
        try:
            rows = checked_embeds(prompt["prompt_embeds"], width(model_config), model_config.dtype)
            given = prompt.get("prompt_token_ids"), prompt.get("is_token_ids")
            ids, mask = checked_tokens(*given, len(rows), model_config.get_vocab_size())
        except (TypeError, ValueError) as error:
            raise bad_request(str(error), "prompt_embeds") from error
        checked = {"prompt_embeds": rows, "prompt_token_ids": ids, "is_token_ids": mask}
        prompt.update({key: value for key, value in checked.items() if value is not None})
