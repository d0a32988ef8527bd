"""`generate` on text, rows and soft prompts, with small random models, against each request served alone."""

import contextlib
import dataclasses
import gc
import threading

import peft
import pytest
import torch
from prelayer import InputState, PromptAdapterModel
from prelayer.integrations.serving import Request, Result, generate
from support.adapters import HIDDEN, VOCAB, random_model, saved_adapter
from support.generation import alone, tokens_of


def mixed_requests():
    a, b, ids = torch.randn(9, HIDDEN), torch.randn(9, HIDDEN), list(range(5, 19))
    return [
        Request(ids),
        Request(ids, soft_prompt=a),
        Request(ids, soft_prompt=b),
        Request(prompt_embeds=torch.randn(21, HIDDEN)),
        Request(prompt_embeds=torch.randn(21, HIDDEN)),
        Request(ids[:3], soft_prompt=a, prompt_embeds=b),
        Request(ids, soft_prompt=a.clone()),
        Request([7]),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_tokens": 256},
        {"max_batch_tokens": 7},
        {"max_batch_tokens": 13, "max_row_sets": 1},
        pytest.param({"max_batch_tokens": 16, "compile": True}, marks=pytest.mark.compiles),
    ],
    ids=str,
)
def test_a_mixed_batch_answers_as_each_request_alone(device, options):
    """Pages are tiny and prompts repeat, so that any wrong sharing of cached blocks would show."""
    model, requests = random_model(device), mixed_requests() * 2
    expected = [alone(model, request) for request in requests]
    assert len(set(map(tuple, expected))) == 7  # one request is there twice
    results = generate(model, requests, max_new_tokens=6, page_size=4, **{"compile": False, **options})
    assert [result.token_ids for result in results] == expected
    assert alone(model, requests[0]) == expected[0]


@pytest.mark.parametrize("max_adapters", [1, 2, 64])
def test_requests_wait_for_a_place_for_their_adapter(tmp_path, device, monkeypatch, max_adapters):
    model, rows = random_model(device), {i: torch.randn(8 + i % 2, HIDDEN) for i in range(1, 6)}
    adapters = {i: saved_adapter(tmp_path, i, rows[i]) for i in rows}
    wanted = [(i, [5, 6, 7 + turn]) for turn in range(2) for i in (1, 2, None, 3, 4, 5)]
    expected = [alone(model, Request(ids, rows.get(i))) for i, ids in wanted]
    reads, in_use, held = [], [], {}
    read, set_rows, prepare = PromptAdapterModel.from_local_checkpoint, InputState.set_rows, InputState.prepare

    def noting_rows(state, slot, given):
        held[slot] = {float(tensor.sum()) for _, tensor in given}
        set_rows(state, slot, given)

    def noting_step(*arguments, **more):
        in_use.append(len(set().union(*held.values())))
        return prepare(*arguments, **more)

    monkeypatch.setattr(PromptAdapterModel, "from_local_checkpoint", lambda p, **k: (reads.append(p), read(p, **k))[1])
    monkeypatch.setattr(InputState, "set_rows", noting_rows)
    monkeypatch.setattr(InputState, "prepare", noting_step)
    requests = [Request(ids, adapter=adapters.get(i)) for i, ids in wanted]
    results = generate(model, requests, max_new_tokens=6, page_size=4, max_adapters=max_adapters, compile=False)
    assert [result.token_ids for result in results] == expected
    assert (len(reads), max(in_use)) == (5, min(max_adapters, 5))


def test_a_bad_adapter_fails_alone(tmp_path):
    model, rows, embeds = random_model("cpu"), torch.randn(3, HIDDEN), torch.randn(2, HIDDEN)
    good, cut = saved_adapter(tmp_path, 1, rows), saved_adapter(tmp_path, 2, rows)
    (tmp_path / "adapter-2" / "adapter_model.safetensors").write_bytes(b"cut")
    bad = {
        "not a whole safetensors file": Request([1], adapter=cut),
        "adapter-3 must have shape [n, 72], got [3, 8]": Request(adapter=saved_adapter(tmp_path, 3, torch.ones(3, 8))),
        "another id": Request([1], adapter=dataclasses.replace(good, prompt_adapter_id=2)),
        "not both": Request([1], soft_prompt=rows, adapter=good),
        "must be a PromptAdapterRequest": Request([1], adapter="folder"),
    }
    requests = [*bad.values(), Request([1], prompt_embeds=embeds, adapter=good)]
    *failed, last = generate(model, requests, max_new_tokens=6, max_adapters=1, compile=False)
    assert [words in result.error for words, result in zip(bad, failed, strict=True)] == [True] * len(bad)
    assert last.token_ids == alone(model, Request([1], rows, embeds))


def test_a_model_that_scales_its_embeddings(device):
    model, requests = random_model(device, "gemma"), mixed_requests()
    results = generate(model, requests, max_new_tokens=6, compile=False)
    assert [result.token_ids for result in results] == [alone(model, request) for request in requests]


def test_steps_come_from_prepare_and_equal_rows_share_cached_blocks(step_sizes):
    model, rows, work = random_model("cpu"), torch.randn(40, HIDDEN), []
    for second in (rows, rows.clone(), rows + 1):  # the first job also warms up
        step_sizes.clear()
        requests = [Request([1, 2], soft_prompt=rows), Request([1, 2], soft_prompt=second)]
        generate(model, requests, max_new_tokens=3, max_batch_tokens=21, page_size=4, compile=False)
        work.append(sum(step_sizes))
    assert work[2] - work[1] == 40


def test_a_bad_request_fails_alone():
    model, good = random_model("cpu"), Request([1, 2, 3])
    bad = {
        r"token_ids[1] must be from 0 to 299, got 301": Request([1, VOCAB + 1]),
        "token_ids[0] must be an integer": Request([1.5]),
        "empty": Request([]),
        "must be a Request, got [1, 2]": [1, 2],
        "soft_prompt must have shape [n, 72], got [3, 8]": Request([1], soft_prompt=torch.ones(3, 8)),
        "must be finite": Request(prompt_embeds=torch.full((3, HIDDEN), 1e60, dtype=torch.float64)),
        "max_position_embeddings of 128": Request([1] * 125),
        "max_new_tokens must be from 1": Request([1], max_new_tokens=0),
        "temperature must be ": Request([1], temperature=float("nan")),
        "top_p must be greater than 0, got 0": Request([1], top_p=0),
        "top_k must be a valid integer, got 1.5": Request([1], top_k=1.5),
        "stop must be a function": Request([1], stop="."),
    }
    settled = []
    *failed, last = generate(model, [*bad.values(), good], max_new_tokens=6, compile=False, on_progress=settled.append)
    assert [words in result.error for words, result in zip(bad, failed, strict=True)] == [True] * len(bad)
    assert (last.token_ids, last.error) == (alone(model, good), None)
    assert sum(settled) == (len(bad) + 1) * 6


def test_a_request_ends_at_eos_at_its_length_or_when_it_says(device):
    model, ids = random_model(device), [1, 2, 3]
    tokens = alone(model, Request(ids), 9)
    assert tokens[5] not in tokens[:5]
    requests = [Request(ids), Request(ids, max_new_tokens=4), Request(ids, stop=lambda so_far: len(so_far) == 2)]
    settled = []
    results = generate(model, requests, max_new_tokens=9, eos_token_id=[tokens[5]], on_progress=settled.append)
    assert results == [Result(tokens[:6]), Result(tokens[:4]), Result(tokens[:2])]
    assert [(r.finish_reason, r.prompt_tokens) for r in results] == [("stop", 3), ("length", 3), ("stop", 3)]
    assert sum(settled) == 9 + 4 + 9


@pytest.mark.parametrize("max_batch_tokens", [5, 64])
def test_preempted_requests_go_on_as_they_would_have(device, admissions, max_batch_tokens):
    model, requests = random_model(device), mixed_requests() * 2
    results = generate(
        model, requests, max_new_tokens=30, page_size=4, max_cache_tokens=96, max_batch_tokens=max_batch_tokens
    )
    assert tokens_of(results) == [alone(model, request, 30) for request in requests[:8]] * 2
    assert len(admissions) > len(requests) + 1 + 3  # the warm-up has one


def test_only_a_request_that_outgrows_the_cache_fails():
    """One that asks for more than there is room for, and ends sooner, is served."""
    model, short = random_model("cpu"), Request([1, 2, 3])
    early = Request([4, 5], max_new_tokens=100, stop=lambda tokens: len(tokens) == 6)
    requests = [Request([1] * 33), Request([1] * 28), short, Request([1] * 27), early]
    long, growing, *served = generate(model, requests, max_new_tokens=6, max_cache_tokens=32)
    assert "33 tokens exceed the 32 that the KV cache has room for" in long.error
    assert "28 tokens and 5 new have filled the KV cache, short of the 6" in growing.error
    assert tokens_of(served) == [alone(model, Request(request.token_ids)) for request in requests[2:]]


def test_a_stop_function_that_raises_fails_alone():
    model, good = random_model("cpu"), Request([1, 2, 3])
    first, failed, last = generate(model, [good, Request([1], stop=lambda tokens: tokens[2]), good], max_new_tokens=6)
    assert failed == Result(error="stop raised IndexError('list index out of range')")
    assert first == last == Result(alone(model, good))


def test_more_requests_than_slots_and_longer_ones_than_the_first(device):
    model = random_model(device)
    kinds = [Request([1 + i] * (1 + i), max_new_tokens=1 + i) for i in range(4)] + [Request(list(range(120)))]
    picks = [i % 4 for i in range(768)] + [4] * 300
    expected = [alone(model, request) for request in kinds]
    results = generate(model, [kinds[i] for i in picks], max_new_tokens=6, page_size=8)
    assert tokens_of(results) == [expected[i] for i in picks]


def test_a_step_attends_over_each_request_s_own_length(monkeypatch):
    """Twice the requests are twice the work, and one long request is not paid for by the short ones."""
    model, pairs, attend = random_model("cpu"), [], torch.nn.functional.scaled_dot_product_attention

    def counting(q, k, *arguments, **more):
        pairs.append(q.shape[:3].numel() * k.size(2))
        return attend(q, k, *arguments, **more)

    def work(*lengths):
        pairs.clear()
        generate(model, [Request([i + 1] * length) for i, length in enumerate(lengths)], max_new_tokens=8)
        return sum(pairs)

    work(1)
    monkeypatch.setattr("prelayer.ops.attention.scaled_dot_product_attention", counting)
    assert work(*[10] * 16) == 2 * work(*[10] * 8) > 0
    assert work(100, *[10] * 8) == work(100) + work(*[10] * 8)


def test_a_lora_is_served_and_a_wrapped_soft_prompt_refused():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    model, request = peft.get_peft_model(random_model("cpu"), config).eval(), Request([1, 2, 3])
    assert tokens_of(generate(model, [request], max_new_tokens=6)) == [alone(model.get_base_model(), request)]
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="wrapped in a PEFT prompt"):
        generate(peft.get_peft_model(random_model("cpu"), config), [request])


def test_a_crash_of_the_engine_is_reported_and_keeps_what_is_finished():
    model, short = random_model("cpu"), Request([1], max_new_tokens=1)
    expected = alone(model, short)

    def crash(module, args, kwargs):
        if kwargs.get("position_ids") is not None and 20 in kwargs["position_ids"]:
            raise KeyError("out of luck")

    model.model.register_forward_pre_hook(crash, with_kwargs=True)
    finished, failed = generate(model, [short, Request([1])])
    assert finished == Result(expected)
    assert "out of luck" in failed.error


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_process_is_left_as_it_was(interrupted):
    model, threads, seen = random_model("cpu"), threading.active_count(), []
    model(torch.tensor([[1]]))
    model.train()

    def settings():
        return (
            torch.backends.cuda.cudnn_sdp_enabled(),
            gc.get_freeze_count() > 10_000,
            model.config._attn_implementation,
            [(type(m), m.training, sorted(vars(m))) for m in model.modules()],
            torch.get_rng_state().tolist(),
        )

    def on_progress(count):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        if interrupted:
            raise KeyboardInterrupt

    before = settings()
    with pytest.raises(KeyboardInterrupt) if interrupted else contextlib.nullcontext():
        generate(model, [Request([1])], compile=False, on_progress=on_progress)
    assert (settings(), set(seen)) == (before, {False})
    assert threading.active_count() <= threads
    assert not model._forward_pre_hooks
