"""What a job is given, and what it gives back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from prelayer._checks import bounded
from prelayer.adapters.schema import PromptAdapterRequest


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt, in the order the model reads it: `adapter` or `soft_prompt`, `prompt_embeds`, then `token_ids`.

    Args:
        soft_prompt: Media behind these rows keep their M-RoPE positions.
        adapter: It is read from its files when its turn comes. As under PEFT, media behind it are numbered as text.
        media: What the model's processor returns beside the ids, for this prompt alone.
        max_new_tokens: By default, the job's.
        temperature: 0 is greedy.
        top_p: Sample among the likeliest tokens that together have this probability.
        top_k: Sample among this many tokens. 0 and -1 are all.
        stop: Called with the tokens so far after each new one, and ends the request by returning True.
    """

    token_ids: Sequence[int] = ()
    soft_prompt: Tensor | None = None
    prompt_embeds: Tensor | None = None
    adapter: PromptAdapterRequest | None = None
    media: Mapping[str, Any] | None = None
    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Callable[[list[int]], bool] | None = None


@dataclasses.dataclass
class Result:
    """The generated tokens, or why there are none. Results are equal if those two are."""

    token_ids: list[int] = dataclasses.field(default_factory=list)
    error: str | None = None
    finish_reason: str | None = dataclasses.field(default=None, compare=False)  # "stop" or "length"
    prompt_tokens: int = dataclasses.field(default=0, compare=False)  # rows and media included


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `generate`, which describes them."""

    max_new_tokens: int = 32
    max_batch_tokens: int | None = None
    max_cache_tokens: int | None = None
    eos_token_id: int | Sequence[int] | None = None
    compile: bool = False
    page_size: int | None = None
    max_row_sets: int = 256
    max_adapters: int = 64
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "max_row_sets", "max_adapters"):
            bounded(name, getattr(self, name), 1)
        for name, low in (("max_batch_tokens", 1), ("max_cache_tokens", 1), ("page_size", 4)):
            if getattr(self, name) is not None:
                bounded(name, getattr(self, name), low)
        if self.seed is not None:
            bounded("seed", self.seed, 0, 2**64 - 1)

    @property
    def eos_token_ids(self) -> list[int]:
        ids = self.eos_token_id
        listed = () if ids is None else ids if hasattr(ids, "__iter__") else [ids]
        return [bounded("eos_token_id", token, -1) for token in listed]
