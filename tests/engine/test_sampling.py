"""Sampling, against the distribution that transformers' logits processors leave."""

import pytest
import torch
from prelayer.engine import sampler
from prelayer.engine.answer import Answer
from prelayer.engine.request.schema import SamplingParams
from prelayer.engine.scheduler import Chunk
from prelayer.engine.sequence import Prompt, Sequence
from prelayer.integrations.serving import Request, generate
from support.adapters import random_model
from support.generation import alone, tokens_of
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@pytest.mark.parametrize(
    "settings", [(1.0, 1.0, 0), (0.5, 1.0, 0), (2.0, 0.7, 0), (1.5, 1.0, 5), (1.3, 0.6, 9), (1.0, 1.0, 99)]
)
def test_evenly_spread_draws_follow_the_distribution(device, settings, monkeypatch):
    logits, count = 2 * torch.randn(1, 40, device=device), 4000
    temperature, top_p, top_k = settings
    scores = TopKLogitsWarper(top_k or 40)(None, TemperatureLogitsWarper(temperature)(None, logits))
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    tokens = torch.full((count + 1,), -1, device=device)
    params = SamplingParams(temperature=temperature, top_p=top_p, top_k=top_k)
    chunks = [Chunk(Sequence(Answer(i), Prompt([1], []), 1, params), 0, 1, True, True, False) for i in range(count)]
    monkeypatch.setattr(sampler, "_uniform", lambda sequence: (sequence.answer.index + 1) / count)
    sampler.sample(tokens, logits.expand(count, -1), chunks)
    assert tokens[-1] == -1
    shares = tokens[:-1].bincount(minlength=40) / count
    assert torch.allclose(shares, expected, atol=1.01 / count)
    assert not shares[expected == 0].any()


def test_draws_are_uniform_over_requests_and_over_tokens():
    def uniform(seed, index):
        sequence = Sequence(Answer(0), Prompt([1], []), 1, seed=seed)
        sequence.choice.token_ids = range(index)
        return sampler._uniform(sequence)

    for values in ([uniform(i, 0) for i in range(4000)], [uniform(0, i) for i in range(4000)]):
        assert (torch.tensor(values).sort().values - torch.arange(4000) / 4000).abs().max() < 0.03  # Kolmogorov's bound


def test_a_seed_gives_the_same_answers_however_they_are_batched(device, admissions):
    model, ids = random_model(device), [1, 2, 3]
    requests = [Request(ids), Request(ids, temperature=5, top_k=1), *[Request(ids, temperature=3.0, top_p=0.9)] * 6]
    first = tokens_of(generate(model, requests, max_new_tokens=20, seed=7))
    assert first[:2] == [alone(model, Request(ids), 20)] * 2
    assert len(set(map(tuple, first))) == 7
    cramped = {"max_batch_tokens": 5, "page_size": 4, "max_cache_tokens": 48}
    assert tokens_of(generate(model, requests, max_new_tokens=20, seed=7, **cramped)) == first
    assert len(admissions) > 2 * len(requests) + 1  # some were preempted
    others = [tokens_of(generate(model, requests, max_new_tokens=20, seed=seed))[2] for seed in (8, None, None)]
    assert len({tuple(tokens) for tokens in [first[2], *others]}) == 4
