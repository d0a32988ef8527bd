"""A sequence's changes to its logits, from its request and the model's generation config.

They are kept on the host as a few ids and values, so they cost no state on the device and survive a preemption. Their
order, and the rule of each, are those of transformers' logits processors.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from prelayer._checks import bounded
from prelayer.engine.request.schema import Request

BANNED = -1e30  # finite, so that a grammar may still ask for the token

_ByContext = dict[int, dict[tuple[int, ...], dict[int, float]]]  # by the length of the tokens before, and by those


class ModelRules:
    """What the generation config says for every request. Its sampling fields do not count: decoding stays greedy."""

    def __init__(self, config: GenerationConfig, eos_token_ids: frozenset[int], vocab_size: int) -> None:
        self.config, self.eos_token_ids, self.vocab_size = config, eos_token_ids, vocab_size
        biases = config.sequence_bias or {}
        self.biases = self._by_context(biases.items() if isinstance(biases, dict) else biases)
        bad = [ids for ids in config.bad_words_ids or () if len(ids) > 1 or ids[0] not in eos_token_ids]
        self.bans = self._by_context((ids, BANNED) for ids in [*bad, *([i] for i in config.suppress_tokens or ())])
        self.first_bans = [token for token in config.begin_suppress_tokens or () if token < vocab_size]

    def _by_context(self, entries: Iterable[tuple[list[int], float]]) -> _ByContext:
        table: _ByContext = {}
        for (*context, token), value in entries:
            if token < self.vocab_size:
                table.setdefault(len(context), {}).setdefault(tuple(context), {})[token] = value
        return table


class Penalties:
    """False if it never changes a logit. `token_ids` are those before the answer: in a decoder alone, the `prompt`."""

    def __init__(
        self,
        rules: ModelRules,
        request: Request,
        prompt: list[int],
        token_ids: list[int],
        max_tokens: int,
        ends: frozenset[int],
    ) -> None:
        config = rules.config
        for token in request.logit_bias:
            bounded("a key of logit_bias", token, 0, rules.vocab_size - 1)
        self._rules, self._logit_bias, self._prompt_len = rules, request.logit_bias, len(token_ids)
        self._presence, self._frequency = request.presence_penalty, request.frequency_penalty
        self.repetition_penalty = request.repetition_penalty or config.repetition_penalty or 1.0
        least = (config.min_length or 0) - len(token_ids) if config.min_new_tokens is None else config.min_new_tokens
        self._min_tokens = max(least, 0) if request.min_tokens is None else request.min_tokens
        self._ends = [token for token in ends if 0 <= token < rules.vocab_size]
        self._ngram_size = config.no_repeat_ngram_size or 0
        self._rare = _rare_processors(rules, prompt, len(token_ids), max_tokens)
        self._is_active = any(
            [rules.biases, rules.bans, rules.first_bans, self._logit_bias, self._presence, self._frequency, self._rare]
        ) or (self.repetition_penalty, self._min_tokens, self._ngram_size) != (1, 0, 0)
        self._token_ids = list(token_ids) if self else []
        self._seen = set(token_ids if self.repetition_penalty != 1 else ())
        self.repeated = array("q", self._seen)
        self._costs: dict[int, float] = {}  # of saying a token again
        self._ngrams: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for stop in range(self._ngram_size, len(token_ids) + 1) if self._ngram_size else ():
            self._ngrams[tuple(token_ids[stop - self._ngram_size : stop - 1])].add(token_ids[stop - 1])

    def __bool__(self) -> bool:
        return self._is_active

    def append(self, token: int) -> None:
        if self._ngram_size and len(self._token_ids) >= self._ngram_size - 1:
            self._ngrams[self._last(self._ngram_size - 1)].add(token)
        self._token_ids.append(token)
        if self.repetition_penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self.repeated.append(token)
        if self._presence or self._frequency:
            self._costs[token] = self._costs.get(token, -self._presence) - self._frequency

    def biases(self) -> list[dict[int, float]]:
        """Added before the repetition penalty."""
        return [self._logit_bias, *self._matching(self._rules.biases)]

    def costs(self) -> list[dict[int, float]]:
        """Added after it."""
        count, banned = len(self._token_ids) - self._prompt_len, list[int]()
        banned += self._ngrams.get(self._last(self._ngram_size - 1), ()) if self._ngram_size else ()
        banned += self._ends if count < self._min_tokens else ()
        banned += () if count else self._rules.first_bans
        return [self._costs, dict.fromkeys(banned, BANNED), *self._matching(self._rules.bans)]

    def apply_rare_(self, scores: Tensor, row: int) -> None:
        if self._rare:
            ids = torch.tensor([self._token_ids], dtype=torch.int64, device="cpu")
            scores[row] = self._rare(ids, scores[row, None].cpu())[0]

    def _matching(self, table: _ByContext) -> list[dict[int, float]]:
        return [contexts.get(self._last(length), {}) for length, contexts in table.items()]

    def _last(self, count: int) -> tuple[int, ...]:
        return tuple(self._token_ids[-count:]) if count else ()


def _rare_processors(
    rules: ModelRules, token_ids: list[int], start: int, max_tokens: int
) -> transformers.LogitsProcessorList:
    """Few decoders' configs have these. They are transformers' own, a sequence at a time and on the host."""
    config, processors = rules.config, transformers.LogitsProcessorList()
    if config.encoder_repetition_penalty not in (None, 1) and token_ids:
        prompt = torch.tensor([token_ids], device="cpu")
        processors.append(
            transformers.EncoderRepetitionPenaltyLogitsProcessor(config.encoder_repetition_penalty, prompt)
        )
    if config.encoder_no_repeat_ngram_size and token_ids:
        prompt = torch.tensor([token_ids], device="cpu")
        processors.append(transformers.EncoderNoRepeatNGramLogitsProcessor(config.encoder_no_repeat_ngram_size, prompt))
    if config.forced_bos_token_id is not None:
        processors.append(transformers.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
    if config.forced_eos_token_id is not None:
        length = start + max_tokens
        processors.append(transformers.ForcedEOSTokenLogitsProcessor(length, config.forced_eos_token_id))
    if config.exponential_decay_length_penalty and rules.eos_token_ids:
        decay, ends = config.exponential_decay_length_penalty, sorted(rules.eos_token_ids)
        processors.append(transformers.ExponentialDecayLengthPenalty(decay, ends, start))
    return processors
