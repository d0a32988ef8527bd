"""A soft prompt and a prompt as one request for vLLM's `prompt_embeds`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prelayer._checks import INT32_MAX, bounded_each, show
from prelayer.adapters.peft import load_soft_prompt
from prelayer.state.rows import check_rows


def soft_prompt_request(
    adapter: str | os.PathLike[str] | Tensor,
    prompt: str | Sequence[int] | Tensor,
    *,
    tokenizer: Any = None,
    task_id: int | None = None,
    embedding_weight: Tensor | None = None,
) -> dict[str, Any]:
    """What `LLM.generate` takes as a prompt, in an engine that has `enable_prompt_embeds`.

    Args:
        adapter: The folder of a PEFT adapter or, to read it only once, the result of `load_soft_prompt`.
        prompt: Token ids, or text for `tokenizer`.
        task_id: As for `load_soft_prompt`.
        embedding_weight: The model's [vocabulary, hidden]. With it, the request is nothing but `prompt_embeds`, as
            the completions endpoint wants. Without it, vLLM looks up the prompt's tokens itself.
    """
    if isinstance(adapter, Tensor) and task_id is not None:
        raise ValueError(f"task_id is {show(task_id)}, but adapter is a tensor: pass it to load_soft_prompt")
    rows = adapter if isinstance(adapter, Tensor) else load_soft_prompt(adapter, task_id)
    if rows.dim() != 2 or rows.numel() == 0:
        raise ValueError(f"adapter must have shape [virtual tokens, hidden], got {list(rows.shape)}")
    check_rows("adapter", rows, rows.size(1))
    rows = rows.detach().cpu()

    if embedding_weight is not None:
        check_rows("embedding_weight", embedding_weight, rows.size(1))
        looked_up = embedding_weight.detach()[_token_ids(prompt, tokenizer, len(embedding_weight) - 1)].cpu()
        return {"prompt_embeds": torch.cat([rows.to(looked_up.dtype), looked_up])}
    ids = _token_ids(prompt, tokenizer, INT32_MAX)
    return {
        "prompt_embeds": torch.cat([rows, rows.new_zeros(len(ids), rows.size(1))]),
        "prompt_token_ids": [0] * len(rows) + ids,
        "prompt_is_token_ids": [False] * len(rows) + [True] * len(ids),
    }


def _token_ids(prompt: Any, tokenizer: Any, largest: int) -> list[int]:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise TypeError(f"prompt is text, {show(prompt)}, which needs tokenizer=")
        prompt = tokenizer.encode(prompt)
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, Sequence) or isinstance(ids, bytes | bytearray):
        raise TypeError(f"prompt must be text or a list of token ids, got {show(prompt)}")
    return bounded_each("prompt", ids, 0, largest)
