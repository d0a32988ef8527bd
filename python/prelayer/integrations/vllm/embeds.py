"""A prompt of rows and token ids as vLLM's engine takes it, and what its worker needs of one."""

import mmap
from typing import Any

import torch
from torch import Tensor

from prelayer._checks import as_sequence, bounded_each
from prelayer.positions.inputs.arrays import checked_mask
from prelayer.state.rows import check_rows

PLACEHOLDER_ID = 0  # vLLM puts this at a row's place, whatever it is given
# One of vLLM and transformers multiplies a prompt's rows by this field, and the other only the tokens that it looks up.
_SCALED_OTHERWISE = {
    "falcon_h1": "embedding_multiplier",
    "granite4_vision": "embedding_multiplier",
    "hrm_text": "embedding_scale",
}


def check_scaling(config: Any) -> None:
    """Refuses a model that would not read a soft prompt as it did under PEFT. `config` is transformers'."""
    field = _SCALED_OTHERWISE.get(config.model_type)
    if field and (factor := getattr(config.get_text_config(), field, None)) != 1:
        raise ValueError(
            f"--prompt-adapters cannot serve model_type {config.model_type!r}: vLLM and transformers differ in whether "
            f"its {field}, {factor}, applies to a soft prompt"
        )


def padded(rows: Tensor, num_tokens: int) -> tuple[Tensor, list[bool]]:
    """A row for every token of a prompt that starts with `rows`, and the mask of those that vLLM looks up itself.

    Their zeros are pages that nothing has touched, so a long prompt takes no time to fill and no memory.
    """
    pages = mmap.mmap(-1, num_tokens * rows.size(1) * rows.itemsize, access=mmap.ACCESS_COPY)
    embeds = torch.frombuffer(pages, dtype=rows.dtype).view(num_tokens, -1)
    embeds[: len(rows)] = rows
    return embeds, [False] * len(rows) + [True] * (num_tokens - len(rows))


def checked_embeds(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Integers are cast, as vLLM's worker casts them."""
    rows = rows.detach().to(dtype)
    check_rows("prompt_embeds", rows, width)
    return rows


def checked_tokens(ids: Any, mask: Any, num_rows: int, vocab_size: int) -> tuple[list[int] | None, list[bool] | None]:
    """The ids and the mask that come with `num_rows` rows, as plain lists. An id at a row's place may be any."""
    if mask is not None and not (type(mask) is list and len(mask) == num_rows and set(map(type, mask)) == {bool}):
        mask = checked_mask("prompt_is_token_ids", mask, num_rows).tolist()
    if ids is None:
        return None, mask
    ids = as_sequence("prompt_token_ids", ids)
    if len(ids) != num_rows:
        raise ValueError(f"prompt_token_ids has {len(ids)} ids, but prompt_embeds has {num_rows} rows")
    try:
        return bounded_each("prompt_token_ids", ids, 0, vocab_size - 1), mask
    except ValueError:
        if mask is None:
            raise
    looked_up = [token if is_token else PLACEHOLDER_ID for token, is_token in zip(ids, mask, strict=True)]
    return bounded_each("prompt_token_ids", looked_up, 0, vocab_size - 1), mask
