"""Soft prompts as PEFT saves them. PEFT itself is not needed."""

import os
from pathlib import Path

from torch import Tensor

from prelayer._checks import show
from prelayer._files import read_object
from prelayer.adapters.tensor_files import checked_file_rows, read_safetensors


def load_soft_prompt(path: str | os.PathLike[str], task_id: int | None = None) -> Tensor:
    """[virtual tokens, hidden] from the folder of a PEFT prompt-tuning adapter."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the path of an adapter's folder, got {show(path)}")
    folder = Path(path)
    config = read_object(folder / "adapter_config.json")
    if (kind := config.get("peft_type")) != "PROMPT_TUNING":
        raise ValueError(f"{folder} has peft_type {show(kind)}, but only PROMPT_TUNING adapters can be loaded")
    if task_id is not None:
        raise ValueError(f"task_id is {show(task_id)}, but {folder} is not a multitask adapter")

    file = folder / "adapter_model.safetensors"
    tensors = read_safetensors(file.read_bytes(), file)
    if set(tensors) != {"prompt_embeddings"}:
        raise ValueError(f"{file} must hold 'prompt_embeddings' and nothing else, got {show(sorted(tensors))}")
    rows = checked_file_rows(tensors["prompt_embeddings"], file)
    expected = [config.get("num_virtual_tokens"), config.get("token_dim") or rows.size(1)]
    if list(rows.shape) != expected:
        raise ValueError(
            f"{file} holds shape {list(rows.shape)}, but num_virtual_tokens and token_dim say {show(expected)}"
        )
    return rows
