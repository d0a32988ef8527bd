"""The hook into transformers' engine, on small random models, against each request served alone."""

import contextlib
import dataclasses
import gc
import threading

import pytest
import torch
from prelayer import InputState, PromptAdapterModel
from prelayer.integrations.continuous_batching import InputHook, NoFreeSlotError
from prelayer.integrations.serving import Request, generate
from support.adapters import HIDDEN, VOCAB, random_model, saved_adapter


@torch.no_grad()
def alone(model, request, count=6):
    embed = model.get_input_embeddings()
    rows = [t.to(model.device) for t in (request.soft_prompt, request.prompt_embeds) if t is not None]
    ids = list(request.token_ids)
    for _ in range(count):
        embeds = torch.cat([*rows, embed(torch.tensor(ids, dtype=torch.int64, device=model.device))])
        ids.append(int(model(inputs_embeds=embeds[None]).logits[0, -1].argmax()))
    return ids[-count:]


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
    reads, read, in_use, admit = [], PromptAdapterModel.from_local_checkpoint, [], InputHook.admit

    def counting_admit(hook, *args):
        ids = admit(hook, *args)
        in_use.append(sum(slot.num_requests > 0 for slot in hook._slots))
        return ids

    monkeypatch.setattr(PromptAdapterModel, "from_local_checkpoint", lambda p, **k: (reads.append(p), read(p, **k))[1])
    monkeypatch.setattr(InputHook, "admit", counting_admit)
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


def test_steps_come_from_prepare_and_equal_rows_share_cached_blocks(monkeypatch):
    model, counts, prepare = random_model("cpu"), [], InputState.prepare
    monkeypatch.setattr(
        InputState, "prepare", lambda s, ids, *a, **k: (counts.append(len(ids)), prepare(s, ids, *a, **k))[1]
    )
    rows = torch.randn(40, HIDDEN)
    work = []
    for second in (rows.clone(), rows + 1):
        counts.clear()
        requests = [Request([1, 2], soft_prompt=rows), Request([1, 2], soft_prompt=second)]
        generate(model, requests, max_new_tokens=3, max_batch_tokens=21, page_size=4, compile=False)
        work.append(sum(counts))
    assert work[1] - work[0] == 40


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
    }
    settled = []
    *failed, last = generate(model, [*bad.values(), good], max_new_tokens=6, compile=False, on_progress=settled.append)
    assert [words in result.error for words, result in zip(bad, failed, strict=True)] == [True] * len(bad)
    assert (last.token_ids, last.error) == (alone(model, good), None)
    assert sum(settled) == 8 * 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flash_attention_is_not_taken_where_it_cannot_run(dtype, monkeypatch):
    engine = "transformers.generation.continuous_batching.continuous_api"
    monkeypatch.setattr(f"{engine}.is_flash_attn_3_available", lambda **options: True)
    model, request = random_model("cpu", dtype=dtype), Request([1, 2, 3])
    (result,) = generate(model, [request], max_new_tokens=1, compile=False)
    assert (result.token_ids, result.error) == (alone(model, request, 1), None)
    assert model.config._attn_implementation == "sdpa"


def test_generation_ends_at_eos():
    model, request = random_model("cpu"), Request([1, 2, 3])
    tokens = alone(model, request)
    (result,) = generate(model, [request], max_new_tokens=6, eos_token_id=[tokens[2]], compile=False)
    assert result.token_ids == tokens[: tokens.index(tokens[2]) + 1]


def test_a_crash_of_the_engine_is_reported():
    model = random_model("cpu")

    def crash(module, args, kwargs):
        if "cu_seq_lens_q" in kwargs:
            raise RuntimeError("out of luck")

    model.model.register_forward_pre_hook(crash, with_kwargs=True)
    (result,) = generate(model, [Request([1])], compile=False)
    assert "out of luck" in result.error


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_process_is_left_as_it_was(interrupted):
    model, threads, seen = random_model("cpu"), threading.active_count(), []

    def settings():
        return (
            torch.backends.cuda.cudnn_sdp_enabled(),
            gc.get_freeze_count() > 10_000,
            model.config._attn_implementation,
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


def test_a_marker_never_stands_for_other_rows():
    hook = InputHook(random_model("cpu"), max_batch_tokens=8, max_row_sets=1)
    a, b = torch.randn(2, 2, HIDDEN)
    first = hook.admit([1, -1, -1, 2], [(1, a)])
    assert [first[0], first[3], first[1] == first[2] >= VOCAB] == [1, 2, True]
    with pytest.raises(NoFreeSlotError, match="max_row_sets is 1"):
        hook.admit([0, 0], [(0, b)])
    hook.release(first)
    assert hook.admit([1, 0, 0, 2], [(1, a.clone())]) == first
    hook.release(first)
    assert hook.admit([1, 0, 0, 2], [(1, b)])[1] != first[1]
    with pytest.raises(ValueError, match="no request that is still admitted"):
        hook.release(first)


def test_an_embedding_that_does_more_than_look_up_is_refused():
    model = random_model("cpu")
    model.get_input_embeddings().register_forward_hook(lambda module, args, rows: rows + 1)
    with pytest.raises(ValueError, match="does more than look up"):
        InputHook(model, max_batch_tokens=8)
