"""Images and video in `generate`, on tiny random models, against `model.generate` on each request alone."""

import dataclasses

import pytest
import torch
from prelayer.integrations.serving import Request, generate
from prelayer.patching.classes import unpatched_class
from support.adapters import random_model
from support.generation import alone, tokens_of
from support.vision_models import WITH_GRIDS, WITH_TILES, asking, vision_model, vision_request
from tiny_models import HIDDEN, IMAGE


def changed(request, **media):
    return dataclasses.replace(request, media={**request.media, **media})


def mixed_requests(model):
    first, rows = vision_request(model, 3, (1, 4, 5), 4), torch.randn(5, HIDDEN)
    requests = [
        first,
        vision_request(model, 9),
        vision_request(model, 1, (1, 2, 3), 2, (1, 3, 2), 5),
        vision_request(model, 2, (1, 2, 2)),
        asking(first, 7, 8, 9),
        changed(first, pixel_values=first.media["pixel_values"].flip(-1)),
        dataclasses.replace(first, soft_prompt=rows),
        Request([4, 5], soft_prompt=rows, prompt_embeds=torch.randn(7, HIDDEN)),
    ]
    if model.config.model_type in WITH_GRIDS:
        requests.append(changed(first, image_grid_thw=first.media["image_grid_thw"][:, [0, 2, 1]]))
        requests.append(video := vision_request(model, 2, (3, 2, 2), 3))
        if model.config.model_type != "glm4v":  # whose own code cannot take both
            requests.append(vision_request(model, 2, (2, 2, 3), 1, (1, 2, 2), 2, (3, 1, 2), 3))
        if model.config.model_type == "qwen2_5_vl":
            requests.append(changed(video, second_per_grid_ts=torch.tensor([2.5])))
    return requests


def encoder_calls(model):
    """The number of placeholders in each pass through the model's vision encoder."""
    counts = []

    def count(module, args, kwargs):
        if kwargs.get("pixel_values") is not None:
            counts.append(int((kwargs["input_ids"] == IMAGE).sum()))

    model.register_forward_pre_hook(count, with_kwargs=True)
    return counts


@pytest.mark.filterwarnings("error:.*without CUDA graphs")
@pytest.mark.parametrize("model_type", [*WITH_GRIDS, *WITH_TILES])
def test_a_mixed_batch_answers_as_each_request_alone(device, model_type, admissions):
    """At once; in chunks that cut through images, behind a warm prefix cache; and with too small a cache."""
    model = vision_model(model_type, device)
    if model_type.endswith("moe"):
        model.set_experts_implementation("batched_mm")  # in float32, the only one that a CUDA graph can hold
    requests = mixed_requests(model)
    expected = [alone(model, request, 16) for request in requests]
    assert len(set(map(tuple, expected))) >= len(requests) - 1  # or the answers would not show a mix-up
    for options in ({}, {"max_batch_tokens": 7, "page_size": 4}, {"max_cache_tokens": 100, "page_size": 4}):
        assert tokens_of(generate(model, requests * 2, max_new_tokens=16, **options)) == expected * 2, options
    assert len(admissions) > 3 * 2 * len(requests) + 1  # some were preempted
    assert alone(model, requests[0], 16) == expected[0]


@pytest.mark.parametrize("model_type", ["qwen3_vl", "llava"])
def test_questions_about_one_image_share_its_features_and_blocks(model_type, step_sizes):
    tower_calls = encoder_calls(model := vision_model(model_type))
    image = vision_request(model, 2, (1, 6, 4), 0)
    requests = [asking(image, 10 + i) for i in range(5)]
    generate(model, [vision_request(model, 1, (1, 1, 1))], max_new_tokens=1)
    tower_calls.clear(), step_sizes.clear()
    results = generate(model, requests, max_new_tokens=1, page_size=4)
    length = len(requests[0].token_ids)
    assert (tower_calls, step_sizes) == ([24], [length + 4 * (length - (length - 1) // 4 * 4)])
    assert tokens_of(results) == [alone(model, request, 1) for request in requests]


def test_an_image_is_shared_among_different_sets_and_towers_run_in_batches():
    tower_calls = encoder_calls(model := vision_model("qwen2_vl"))
    both = vision_request(model, 1, (1, 2, 3), 1, (1, 2, 2))
    second = changed(vision_request(model, 4, (1, 2, 2)), pixel_values=both.media["pixel_values"][24:])
    requests = [vision_request(model, 1, (1, 1, 1)), both, second, vision_request(model, 1, (1, 3, 3))]
    results = generate(model, requests, max_new_tokens=6)
    assert tower_calls == [1, 6 + 4 + 9]  # the first request with images runs alone, as the probe
    assert tokens_of(results) == [alone(model, request) for request in requests]


@pytest.mark.parametrize("first", [False, True], ids=["behind a good one", "as the probe"])
def test_bad_media_fail_alone(device, first):
    model = vision_model("qwen2_5_vl", device)
    good = vision_request(model, 2, (1, 2, 3), 2)
    pixels, grid = good.media["pixel_values"], good.media["image_grid_thw"]
    bad = {
        "cannot encode media": changed(good, pixel_values=pixels[:, :-1]),
        "must be a dict": dataclasses.replace(good, media=[pixels]),
        "has 20 patches, but image_grid_thw has 24": changed(good, pixel_values=pixels[:20]),
        "must be finite": changed(good, pixel_values=pixels * torch.nan),
        "must hold floats, got torch.uint8": changed(good, pixel_values=pixels.byte()),
        "must be a tensor, got 'cat.png'": changed(good, pixel_values="cat.png"),
        "'pixels', which Qwen2_5_VLForConditionalGeneration does not take": changed(good, pixels=pixels),
        "has no image token": Request([1, 2], media={"pixel_values": pixels, "image_grid_thw": grid}),
        "image 0": changed(good, pixel_values=pixels[:16], image_grid_thw=torch.tensor([[1, 4, 4]])),
        "has image_grid_thw, but no pixel_values": changed(good, pixel_values=None),
        "marks padding": changed(good, attention_mask=torch.arange(12) > 0),
        "for 12 token_ids": changed(good, mm_token_type_ids=torch.zeros(1, 5)),
    }
    results = generate(model, [*([] if first else [good]), *bad.values(), good], max_new_tokens=6)
    for words, result in zip(bad, results[-1 - len(bad) :], strict=False):
        assert words in result.error
    assert results[-1].token_ids == alone(model, good)


def test_a_wrong_count_of_placeholders_fails_alone_in_a_batch_of_tiles():
    model = vision_model("llava")
    good = [vision_request(model, 2, (1, 2, 1), 2) for _ in range(3)]
    more, fewer = asking(good[0], IMAGE), dataclasses.replace(good[1], token_ids=good[1].token_ids[3:])
    *served, long, short = generate(model, [*good, more, fewer], max_new_tokens=6)
    assert tokens_of(served) == [alone(model, request) for request in good]
    assert "do not match" in long.error
    assert "do not match" in short.error


def test_media_at_positions_that_we_would_not_give_go_to_model_generate_and_text_does_not():
    model = vision_model("llava")

    def double(module, args, kwargs):
        if kwargs["inputs_embeds"].size(1) == 9:
            return args, {**kwargs, "position_ids": 2 * torch.arange(9)[None]}

    model.get_decoder().register_forward_pre_hook(double, with_kwargs=True)
    requests = [vision_request(model, 2, (1, 1, 1), 3), Request([3, 4, 5]), vision_request(model, 2, (1, 1, 1), 3)]
    with pytest.warns(UserWarning, match="some requests through model.generate.*other positions") as notes:
        results = generate(model, requests, max_new_tokens=6)
    assert (tokens_of(results), len(notes)) == ([alone(model, request) for request in requests], 1)


def test_a_text_model_takes_no_images():
    (result,) = generate(random_model("cpu"), [Request([1], media={"pixel_values": torch.ones(1, 3)})])
    assert "'pixel_values', which LlamaForCausalLM does not take" in result.error


@pytest.mark.parametrize("model_type", WITH_GRIDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_job_tunes_the_tower_and_the_norms_and_then_leaves_the_model_as_it_was(model_type, dtype):
    model = vision_model(model_type).to(dtype)

    def replaced():
        changed = (name for name, part in model.named_modules() if "forward" in vars(part) or unpatched_class(part))
        return {name.rpartition(".")[2] for name in changed}

    during = []
    generate(model, [Request([1])], max_new_tokens=1, on_progress=lambda count: during.append(replaced()))
    fused = {"q_norm", "k_norm"} if model_type.startswith("qwen3") else set()
    assert during[0] >= {"attn", "self_attn", "rotary_emb", "proj", "input_layernorm", *fused}
    assert not replaced()
