"""One loaded adapter. Subclass it to read another format."""

import os

import torch
from torch import Tensor

from prelayer.adapters.peft import load_soft_prompt
from prelayer.adapters.schema import PromptAdapterConfig
from prelayer.adapters.tensor_files import check_finite


class PromptAdapterModel:
    """An adapter's `id` and its rows, `prompt_embedding`, of shape [num_virtual_tokens, hidden]."""

    def __init__(self, prompt_adapter_id: int, num_virtual_tokens: int, prompt_embedding: Tensor) -> None:
        self.id = prompt_adapter_id
        self.num_virtual_tokens = num_virtual_tokens
        self.prompt_embedding = prompt_embedding

    @classmethod
    def from_local_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prompt_adapter_id: int,
        num_virtual_tokens: int,
        config: PromptAdapterConfig,
        device: torch.device | str = "cpu",
        task_id: int | None = None,
    ) -> "PromptAdapterModel":
        """Reads what `load_soft_prompt` reads. A manager passes `task_id` only if the request has one."""
        rows = load_soft_prompt(path, task_id)
        check_row_count(path, len(rows), num_virtual_tokens, config)
        if config.dtype not in (None, rows.dtype):
            rows = rows.to(config.dtype)
            check_finite(rows, f"{path} as {config.dtype}")
        return cls(prompt_adapter_id, num_virtual_tokens, rows.to(device))


def check_row_count(path: object, count: int, num_virtual_tokens: int, config: PromptAdapterConfig) -> None:
    if count != num_virtual_tokens:
        raise ValueError(f"{path} has {count} virtual tokens, but the request says {num_virtual_tokens}")
    if (limit := config.max_prompt_adapter_token) is not None and count > limit:
        raise ValueError(f"{path} has {count} virtual tokens, but max_prompt_adapter_token is {limit}")
