"""A soft prompt and a prompt as one request for vLLM's `prompt_embeds`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prelayer._checks import INT32_MAX, bounded_each, show
from prelayer.adapters.peft import load_soft_prompt
from prelayer.integrations.vllm.checks import check_requests
from prelayer.integrations.vllm.embeds import PLACEHOLDER_ID, padded
from prelayer.state.input_state import checked_scale
from prelayer.state.rows import check_rows


def soft_prompt_request(
    adapter: str | os.PathLike[str] | Tensor,
    prompt: str | Sequence[int] | Tensor,
    *,
    tokenizer: Any = None,
    task_id: int | None = None,
    embedding_weight: Tensor | nn.Module | None = None,
    embed_scale: float | Tensor | None = None,
) -> dict[str, Any]:
    """What `LLM.generate` takes as a prompt, in an engine that has `enable_prompt_embeds`.

    From the first call on, vLLM's front end in this process checks prompts with embeddings against the model's config.

    Args:
        adapter: The folder of a PEFT adapter or, to read it only once, the result of `load_soft_prompt`.
        prompt: Token ids, or text for `tokenizer`.
        task_id: As for `load_soft_prompt`.
        embedding_weight: The model's input embedding, or its [vocabulary, hidden]. With it, the request is nothing
            but `prompt_embeds`, as the completions endpoint wants. Without it, vLLM looks up the tokens itself.
        embed_scale: As for `InputState`, for a bare table of a model such as Gemma. A module applies its own.
    """
    if isinstance(adapter, Tensor) and task_id is not None:
        raise ValueError(f"task_id is {show(task_id)}, but adapter is a tensor: pass it to load_soft_prompt")
    rows = adapter if isinstance(adapter, Tensor) else load_soft_prompt(adapter, task_id)
    if rows.dim() != 2 or rows.numel() == 0:
        raise ValueError(f"adapter must have shape [virtual tokens, hidden], got {list(rows.shape)}")
    check_rows("adapter", rows, rows.size(1))
    rows = rows.detach().cpu()
    if embed_scale is not None and not isinstance(embedding_weight, Tensor):
        raise ValueError(f"embed_scale is {show(embed_scale)}, which needs embedding_weight to be a tensor")
    check_requests()

    if embedding_weight is not None:
        is_module = isinstance(embedding_weight, nn.Module)
        weight: Any = getattr(embedding_weight, "weight", None) if is_module else embedding_weight
        check_rows("embedding_weight", weight, rows.size(1))
        index = torch.tensor(_token_ids(prompt, tokenizer, len(weight) - 1), dtype=torch.int64, device=weight.device)
        with torch.no_grad():
            looked_up = embedding_weight(index) if isinstance(embedding_weight, nn.Module) else weight[index]
        if embed_scale is not None:
            looked_up *= checked_scale(embed_scale, weight.dtype)
        return {"prompt_embeds": torch.cat([rows.to(looked_up.dtype), looked_up.cpu()])}
    ids = [PLACEHOLDER_ID] * len(rows) + _token_ids(prompt, tokenizer, INT32_MAX)
    embeds, mask = padded(rows, len(ids))
    return {"prompt_embeds": embeds, "prompt_token_ids": ids, "prompt_is_token_ids": mask}


def _token_ids(prompt: Any, tokenizer: Any, largest: int) -> list[int]:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise TypeError(f"prompt is text, {show(prompt)}, which needs tokenizer=")
        prompt = tokenizer.encode(prompt)
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, Sequence) or isinstance(ids, bytes | bytearray):
        raise TypeError(f"prompt must be text or a list of token ids, got {show(prompt)}")
    return bounded_each("prompt", ids, 0, largest)
