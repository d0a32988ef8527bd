"""Penalties, bans and lengths, against `model.generate` with transformers' own logits processors."""

import pytest
import torch
import transformers
from prelayer.engine import LLM
from support.chats import noise, own_answer, own_completion, showing
from support.small_tokenizers import byte_level, model_for

PROMPTS = ["tea or coffee", "a", "red red red red", "xyxyxyxy", " or", "12 12", "abcabc", "null"]
CRAMPED = {"max_cache_tokens": 64, "page_size": 4, "max_batch_tokens": 9}


def configs(plain):
    """`plain` is an answer with no config, so that each of these has something to change."""
    end = {"eos_token_id": [1, plain[2]]}
    return [
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 0.6},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": plain[:3]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3], plain[5:6], plain[6:9]]},
        {"sequence_bias": [[plain[1:3], -9.0], [[40], 2.5]], "repetition_penalty": 1.5},
        end | {"min_new_tokens": 7},
        end | {"min_length": 12},
        end | {"bad_words_ids": [[plain[2]], [9]]},
        {"forced_eos_token_id": 1},
        {"exponential_decay_length_penalty": (3, 1.6)},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
    ]


@pytest.mark.parametrize("number", range(13))
def test_the_generation_config_counts(device, number):
    model = model_for(tokenizer := byte_level(), device)
    plain = [own_completion(model, tokenizer, prompt, 30) for prompt in PROMPTS]
    model.generation_config.update(**configs(plain[0])[number])
    expected = [own_completion(model, tokenizer, prompt, 30) for prompt in PROMPTS]
    assert expected != plain
    with LLM(model, tokenizer, max_new_tokens=30, **CRAMPED) as llm:
        assert [answer.token_ids for answer in llm.generate({"prompt": prompt} for prompt in PROMPTS)] == expected


def test_a_penalty_counts_an_image_s_placeholders_as_transformers_does(llava):
    model, processor = llava
    model.generation_config.update(repetition_penalty=1.4, no_repeat_ngram_size=2)
    expected = own_answer(model, processor, showing(noise(0)), 30)
    with LLM(model, processor) as llm:
        assert llm.generate([showing(noise(0), max_tokens=30)])[0].token_ids == expected


def test_a_request_s_own_fields_in_one_batch(device):
    model, prompt = model_for(tokenizer := byte_level(), device, repetition_penalty=1.2), PROMPTS[0]
    start = len(tokenizer(prompt)["input_ids"])

    def as_openai(ids, scores):
        counts = ids[0, start:].bincount(minlength=scores.size(1))
        return scores - counts * -0.3 - (counts > 0) * 1.5

    plain = own_completion(model, tokenizer, prompt, 30)
    cases = [
        ({}, {}),
        ({"repetition_penalty": 1}, {"repetition_penalty": 1.0}),
        ({"presence_penalty": 1.5, "frequency_penalty": -0.3}, {"logits_processor": [as_openai]}),
        ({"logit_bias": {str(plain[0]): -100, "40": 3}}, {"sequence_bias": {(plain[0],): -100.0, (40,): 3.0}}),
        ({"stop_token_ids": [plain[3]]}, {"eos_token_id": [1, plain[3]]}),
        ({"stop_token_ids": [plain[3]], "min_tokens": 9}, {"eos_token_id": [1, plain[3]], "min_new_tokens": 9}),
    ]
    expected = [own_completion(model, tokenizer, prompt, 30, **options) for _, options in cases]
    assert len(set(map(tuple, expected))) == len(cases)
    with LLM(model, tokenizer, max_new_tokens=30) as llm:
        *answers, bad = llm.generate({"prompt": prompt, **f} for f, _ in [*cases, ({"logit_bias": {999: 1}}, 0)])
    assert [answer.token_ids for answer in answers] == expected
    assert "a key of logit_bias must be from 0 to" in bad.error


def test_the_tokenizer_s_end_token_ends_an_answer_too_and_decoding_stays_greedy():
    model = model_for(tokenizer := byte_level())
    plain = own_completion(model, tokenizer, "a", 9)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(plain[4])
    model.generation_config.update(do_sample=True, temperature=5.0)
    (answer,) = LLM(model, tokenizer).generate([{"prompt_token_ids": tokenizer("a")["input_ids"]}])
    assert (answer.token_ids, answer.finish_reason) == (plain[: plain.index(plain[4]) + 1], "stop")


@pytest.mark.parametrize(
    "context, generation, options, length",
    [
        (4096, {}, {}, 2048),
        (4096, {"max_new_tokens": 70, "max_length": 9}, {}, 70),
        (4096, {"max_new_tokens": 70}, {"max_new_tokens": 5}, 5),
        (4096, {"max_length": 50}, {}, 47),
        (60, {}, {}, 57),
        (60, {}, {"max_new_tokens": 100}, 57),
        (4096, {}, {"max_cache_tokens": 40}, 38),
        (4096, {}, {"defaults": {"max_completion_tokens": 4}}, 4),
    ],
)
def test_the_default_length(context, generation, options, length):
    model = model_for(tokenizer := byte_level(), length=context, **generation)
    with LLM(model, tokenizer, ignore_eos=True, **options) as llm:
        default, own = llm.generate([{"prompt": "abc"}, {"prompt": "abc", "max_tokens": 11}])
    assert (len(default.token_ids), default.finish_reason, len(own.token_ids)) == (length, "length", 11)


def test_logits_that_are_not_finite_fail_their_request(device):
    model = model_for(tokenizer := byte_level(), device).half()
    rows = torch.full((2, 32), 6.5e4)
    model.model.layers[0].self_attn.o_proj.weight.data *= 100
    with LLM(model, tokenizer, max_new_tokens=3, ignore_eos=True) as llm:
        *failed, good = llm.generate(
            [{"prompt_embeds": rows}, {"prompt_embeds": rows, "temperature": 1}, {"prompt": "a"}]
        )
    assert ["logits are not finite" in answer.error for answer in failed] == [True] * 2
    assert len(good.token_ids) == 3


def test_n_samples_share_their_prompt_and_differ(step_sizes):
    model, request = model_for(tokenizer := byte_level()), {"prompt": "x" * 33, "temperature": 2, "seed": 5}
    with LLM(model, tokenizer, max_new_tokens=8, ignore_eos=True) as llm:
        step_sizes.clear()
        (three,) = llm.generate([request | {"n": 3}])
        one, failed = llm.generate([request, request | {"n": 3, "stop": lambda tokens: tokens[5]}])
    assert step_sizes[0] == 33 + 1 + 1
    assert len({tuple(choice.token_ids) for choice in three.choices}) == 3
    assert three.token_ids == three.choices[0].token_ids == one.token_ids
    assert (failed.choices, failed.error[:22]) == ([], "stop raised IndexError")


def test_log_probabilities_are_the_model_s_own(device):
    """Before penalties, temperature and constraints."""
    model, prompt = model_for(tokenizer := byte_level(), device, repetition_penalty=1.5), "tea or"
    fields = [
        {"logprobs": True},
        {"logprobs": 3, "temperature": 3, "n": 2},
        {"logprobs": True, "top_logprobs": 20, "structured_outputs": {"regex": "é{9}"}},
        {},
    ]
    with LLM(model, tokenizer, max_new_tokens=12, ignore_eos=True, **CRAMPED) as llm:
        *answers, none = llm.generate({"prompt": prompt, **more} for more in fields)
    assert none.logprobs is None
    for count, answer in zip((0, 3, 20), answers, strict=True):
        for choice in answer.choices:
            ids = torch.tensor([tokenizer(prompt)["input_ids"] + choice.token_ids], device=device)
            expected = model(ids).logits[0, -13:-1].log_softmax(1).detach().cpu()
            own = torch.tensor([entry["logprob"] for entry in choice.logprobs])
            top = torch.tensor([[each["logprob"] for each in entry["top_logprobs"]] for entry in choice.logprobs])
            torch.testing.assert_close(own, expected[range(12), choice.token_ids], atol=1e-4, rtol=0)
            torch.testing.assert_close(top, expected.topk(count).values, atol=1e-4, rtol=0)
    assert [entry["bytes"] for entry in answers[2].logprobs] == [[0xC3], [0xA9]] * 6


def test_min_p_cuts_as_in_transformers():
    model = model_for(tokenizer := byte_level())
    scores = model(torch.tensor([[50]])).logits[0].detach() / 2
    allowed = transformers.MinPLogitsWarper(0.4)(None, scores).isfinite().nonzero()[:, 1].tolist()
    request = {"prompt_token_ids": [50], "temperature": 2, "min_p": 0.4, "max_tokens": 1, "n": 128}
    answers = LLM(model, tokenizer, seed=0).generate([request, request | {"top_k": 200}] * 2)
    assert sorted({choice.token_ids[0] for answer in answers for choice in answer.choices}) == allowed
    assert 1 < len(allowed) < 60
