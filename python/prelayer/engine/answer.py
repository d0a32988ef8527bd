"""What a request gives."""

import dataclasses
from typing import TypedDict


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """As in OpenAI's chat completions."""

    top_logprobs: list[TopLogprob]


@dataclasses.dataclass(kw_only=True)
class Choice:
    """One sample.

    Attributes:
        token_ids: The new tokens, with the one that ended them.
        finish_reason: "stop" or "length".
        logprobs: If they were asked for, an entry for each of `token_ids`.
    """

    text: str = ""
    token_ids: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[TokenLogprob] | None = None


@dataclasses.dataclass
class Answer(Choice):
    """The first sample of a request, or else its `error`.

    Attributes:
        index: The request's place among those of its call, from 0.
        prompt_tokens: Media and soft prompts included.
        choices: All `n` samples.
    """

    index: int
    id: str | int | None = None
    prompt_tokens: int = 0
    metadata: object = None
    error: str | None = None
    choices: list[Choice] = dataclasses.field(default_factory=list, repr=False)
