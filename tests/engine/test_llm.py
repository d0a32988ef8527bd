"""`LLM`, against `model.generate` on each request alone."""

import gc
import shutil
import threading
import weakref

import peft
import pytest
import torch
from PIL import Image
from prelayer.engine import LLM, Answer
from prelayer.integrations.transformers import is_patched
from support.adapters import saved_adapter
from support.chats import asking, noise, own_answer, own_completion, showing
from tiny_folder import word_tokenizer


def test_messages_paths_and_images_give_text(llava, tiny_llava, tmp_path, device, monkeypatch, full_float32):
    model, processor = llava
    noise(0).save(tmp_path / "a.png")
    tokens, plain = own_answer(model, processor, showing(noise(0))), own_completion(model, processor.tokenizer, "w1")
    with LLM(tiny_llava, device=device, max_new_tokens=6) as llm:
        monkeypatch.chdir(tmp_path)  # after its workers have started
        requests = [showing(noise(0), id="a", metadata={"b": 1}), showing(tmp_path / "a.png"), asking("a.png")]
        first, *same, text, ids = llm.generate([*requests, {"prompt": "w1"}, {"prompt_token_ids": torch.tensor([7])}])
    words = " ".join(f"w{token - 6}" for token in tokens)
    assert (first.index, first.id, first.text, first.token_ids, first.metadata) == (0, "a", words, tokens, {"b": 1})
    assert (first.finish_reason, first.prompt_tokens, first.error) == ("length", 20, None)
    assert [(answer.index, answer.token_ids) for answer in (*same, text, ids)] == [
        (1, tokens),
        (2, tokens),
        (3, plain),
        (4, plain),
    ]


def test_an_answer_ends_at_the_model_s_end_tokens_or_at_a_stop(llava):
    model, processor = llava
    tokens = own_completion(model, processor.tokenizer, "w1", 8)
    assert len(set(tokens[:5])) == 5
    model.generation_config.eos_token_id = [tokens[4], 2]
    stops = [None, f"{tokens[1] - 6} w{tokens[2] - 6}", lambda so_far: len(so_far) == 2]
    for ignore_eos, lengths in ((False, [5, 3, 2]), (True, [8, 3, 2])):
        with LLM(model, processor, max_new_tokens=8, ignore_eos=ignore_eos) as llm:
            answers = llm.generate({"prompt": "w1", "stop": stop} for stop in stops)
        assert [answer.token_ids for answer in answers] == [tokens[:length] for length in lengths]
        assert answers[1].text == f" w{tokens[0] - 6} w"


def test_a_bad_request_fails_alone(llava):
    (closed := noise(1)).close()
    bad = {
        "a request must be a dict": "w1",
        "unknown field 'promt'; did you mean prompt?": {"promt": "w1", "id": 5},
        "stop raised ZeroDivisionError": {"prompt": "w1", "stop": lambda tokens: 1 / 0},
        "closed image": showing(closed),
        "8193 x 8192 pixels, over the limit": showing(Image.new("1", (8193, 8192))),
        "'nowhere.png' cannot be read": asking("nowhere.png"),
        "messages[0].content[0] must have a URL or a path, got 5": showing(5),
        "prompt_token_ids[0] must be from 0 to 95, got 96": {"prompt_token_ids": [96]},
        "must have shape [n, 64], got [2, 3]": {"prompt_embeds": torch.ones(2, 3)},
    }
    with LLM(*llava, max_new_tokens=6) as llm:
        *failed, good = llm.generate([*bad.values(), showing(noise(0))])
    for words, answer in zip(bad, failed, strict=True):
        assert words in answer.error
    assert (failed[1].id, good.token_ids) == (5, own_answer(*llava, showing(noise(0))))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda m, p: LLM(m), TypeError, "processor must be the model's processor or tokenizer, got None"),
        (lambda m, p: LLM(5, p), TypeError, "model must be a transformers model, got int"),
        (lambda m, p: LLM(m, p, dtype="float16"), ValueError, "a loaded model stays as it is"),
        (lambda m, p: LLM("folder", p), ValueError, "processor is for a model that is already loaded"),
        (lambda m, p: LLM("folder", dtype="int8"), ValueError, "dtype must be one of .* got 'int8'"),
        (lambda m, p: LLM(m, p, max_batch_tokens=0), ValueError, "max_batch_tokens must be from 1"),
        (lambda m, p: LLM(m, p).generate({"prompt": "w1"}), TypeError, "requests must be a list"),
    ],
)
def test_a_mistake_is_named(llava, call, error, words):
    with pytest.raises(error, match=words):
        call(*llava)


def test_the_model_is_probed_once_and_prefixes_outlast_a_call(llava, step_sizes):
    model, calls, request = llava[0], [], {"prompt": "w1 w2 " * 20, "max_tokens": 2}
    model.register_forward_hook(lambda *_: calls.append(1))
    with LLM(*llava, page_size=4) as llm:
        calls.clear(), step_sizes.clear()
        assert llm.generate([request]) == llm.generate([request])
        assert llm.generate([]) == []
    assert (step_sizes, len(calls)) == ([40, 1, 4, 1], 4)


def test_a_model_that_changes_between_calls_gives_its_new_answers(llava, device):
    model, tokenizer, prompt, seen = llava[0].to(device), llava[1].tokenizer, "w1 w2 " * 20, []

    def check():
        seen.append(llm.generate([{"prompt": prompt}])[0].token_ids)
        assert seen[-1] == own_completion(model, tokenizer, prompt)

    with LLM(model, tokenizer, max_new_tokens=6, page_size=4) as llm:
        check()
        model(torch.tensor([[7, 8]], device=device)).logits.square().sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.05).step()
        check()
        targets = ["v_proj", "up_proj"]
        lora = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, lora_alpha=64, init_lora_weights=False)
        )
        check()
        with lora.disable_adapter():
            check()
        model.double()
        with pytest.raises(ValueError, match="moved to torch.float64"):
            check()
    assert seen[0] != seen[1] == seen[3] != seen[2]


def test_an_adapter_that_is_saved_again_is_read_again(llava, tmp_path):
    rows = torch.randn(2, 20, 64)
    with LLM(*llava, max_new_tokens=6, page_size=4) as llm:
        for own in rows:
            shutil.rmtree(tmp_path / "adapter-1", ignore_errors=True)
            path = saved_adapter(tmp_path, 1, own).prompt_adapter_local_path
            embeds = torch.cat([own, llava[0].get_input_embeddings().weight[[7]].detach()])
            expected = llava[0].generate(inputs_embeds=embeds[None], max_new_tokens=6)[0].tolist()
            answers = llm.generate([{"prompt": "w1", "adapter": path}, {"prompt_embeds": embeds}])
            assert [answer.token_ids for answer in answers] == [expected] * 2


def test_draws_follow_the_request_and_not_its_place(llava):
    hot = {"prompt": "w1", "temperature": 5, "max_tokens": 12}
    requests = [hot, hot, hot | {"id": "a"}, hot | {"id": "b"}, hot | {"seed": 1}]
    with LLM(*llava, seed=3) as llm, LLM(*llava, seed=4, max_batch_tokens=1) as other:
        first = [answer.text for answer in llm.generate(requests)]
        moved = [answer.text for answer in llm.generate([*requests[:1:-1], hot | {"top_k": 9}, hot, hot])]
        reseeded = [answer.text for answer in other.generate(requests)]
    assert len(set(first)) == 5
    assert [*moved[4:], *moved[2::-1]] == first
    assert [a == b for a, b in zip(first, reseeded, strict=True)] == [False] * 4 + [True]


def test_between_calls_the_process_is_as_it_was_and_after_close_the_model_too(llava):
    model, processor = llava
    model.train()(torch.tensor([[7]]))

    def settings():
        modules = [(m.training, "forward" in vars(m), len(m._forward_pre_hooks)) for m in model.modules()]
        frozen, attention = gc.get_freeze_count() > 10_000, model.config.text_config._attn_implementation
        return torch.backends.cuda.cudnn_sdp_enabled(), frozen, attention, modules, threading.active_count()

    before = settings()
    with LLM(model, processor) as llm:
        assert (settings(), is_patched(model)) == (before, True)
        for _ in llm.stream([showing(noise(0)), {"prompt": "w1", "max_tokens": 1}]):
            assert torch.is_grad_enabled()
        assert settings() == before
    assert (settings(), is_patched(model)) == (before, False)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate([{"prompt": "w1"}])


def test_close_frees_the_weights(tiny_llava, monkeypatch):
    held, to = [], torch.nn.Module.to
    monkeypatch.setattr(torch.nn.Module, "to", lambda m, *a: (held.append(weakref.ref(m)), to(m, *a))[1])
    with LLM(tiny_llava) as llm:
        llm.generate([showing(noise(0))])
    gc.collect()
    assert held[0]() is None


def test_a_tokenizer_alone_serves_text(llava):
    with LLM(llava[0], word_tokenizer(["<pad>", "<unk>", "<end>"], ["a"]), max_new_tokens=1) as llm:
        text, image = llm.generate([{"prompt": "a"}, showing(noise(0))])
    assert (len(text.token_ids), image) == (
        1,
        Answer(1, error="the request has image parts, but the LLM was given a tokenizer, and not a processor"),
    )


@pytest.mark.gpu
def test_no_call_captures_a_graph(llava, monkeypatch, full_float32):
    model, processor, events = llava[0].cuda(), llava[1], []
    requests = [showing(noise(i), max_tokens=2 + i % 70) for i in range(300)]
    expected = [own_answer(model, processor, request, request["max_tokens"]) for request in requests[:40]]
    with LLM(model, processor, max_batch_tokens=512) as llm:
        for name in ("capture_begin", "replay"):
            own = getattr(torch.cuda.CUDAGraph, name)
            monkeypatch.setattr(
                torch.cuda.CUDAGraph, name, lambda *a, name=name, own=own, **k: (events.append(name), own(*a, **k))[1]
            )
        assert [answer.token_ids for answer in llm.generate(requests[:1])] == expected[:1]
        assert [answer.token_ids for answer in llm.generate(requests)[:40]] == expected
    assert set(events) == {"replay"}
