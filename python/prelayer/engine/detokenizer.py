"""Turns a sequence's tokens into text, and finds its stop strings as they appear."""

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase


class Detokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: list[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._stream, self._tail = DecodeStream(skip_special_tokens=True), ""

    def has_stop(self, token_ids: list[int]) -> bool:
        """Call it after each new token."""
        if not self._stops:
            return False
        if self._backend is None:  # a tokenizer that is not the tokenizers library's decodes only whole texts
            self._tail = self._decode(token_ids)
        else:
            self._tail = self._tail[-max(map(len, self._stops)) :]
            self._tail += self._stream.step(self._backend, token_ids[-1]) or ""
        return any(stop in self._tail for stop in self._stops)

    def text(self, token_ids: list[int]) -> str:
        """Up to the first stop string."""
        text = self._decode(token_ids)
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)]

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        return text
