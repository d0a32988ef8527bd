"""Positions of every family, against the values that transformers 5.27.1 gave."""

import base64
import inspect
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from prelayer import (
    InputState,
    Layout,
    Media,
    RopeState,
    build_layout,
    known_families,
    place_media,
    position_ids,
    sequence_boundaries,
)
from prelayer.config import load_config, reader
from prelayer.positions import build
from prelayer.positions.rules import rule_of
from prelayer.testing.cases import random_case
from prelayer.testing.writers import kinds_of, synthetic
from support import FIXTURES, P_DELTA, FixedModel, P, batch_of, read_cases, reference_positions

CASES = read_cases("positions.jsonl")
NAMED = {case["name"]: case for case in CASES}
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
QWEN = {"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}}
IMAGE = 151655
P_IDS, P_GRID = [1, 2, *[IMAGE] * 6, 3, 4], [[1, 4, 6]]


def config_of(case):
    return {"model_type": case["model_type"], **case["config"]}


def inputs_of(case):
    return {key: value for key, value in case.items() if key not in ("config", "positions")}


def expected_of(case, count):
    """The prompt's positions and those of `count` tokens after it."""
    prompt = torch.tensor(case["positions"])
    if "decode_positions" in case:
        return torch.cat([prompt, torch.tensor(case["decode_positions"])], dim=1)
    return prompt if case["delta"] is None else reference_positions(prompt, case["delta"], 0, prompt.size(1) + count)


@pytest.fixture(params=["as the device picks", "through the op"])
def either_path(request, monkeypatch):
    """The op that expands a batch on a GPU runs on the CPU too."""
    if request.param == "through the op":
        monkeypatch.setattr(build, "fill_on_host", build.fill_on_device)


@each_case
def test_build_layout(case):
    inputs = inputs_of(case)
    layout = build_layout(config_of(case), **inputs)
    assert layout.dense().tolist() == case["positions"]
    assert layout.dtype == (torch.float32 if case["model_type"] == "qwen3_omni_moe" else torch.int64)
    assert case["delta"] in (None, layout.delta)
    assert pickle.loads(pickle.dumps(layout)) == layout == build_layout(load_config(config_of(case)), **inputs)
    for optional in ("mm_token_type_ids", "use_audio_in_video", "image_grid_hw", "images_per_sample"):
        inputs.pop(optional, None)
    assert build_layout(config_of(case), **inputs) == layout


def test_every_case_without_transformers_or_numpy():
    code = f"""
import json, sys
sys.modules["transformers"] = sys.modules["numpy"] = None
import prelayer
cases = [json.loads(line) for line in open({str(FIXTURES / "positions.jsonl")!r})]
layouts = [prelayer.build_layout({{"model_type": c["model_type"], **c.pop("config")}}, **c) for c in cases]
print(sum(layout.dense().tolist() == c["positions"] for layout, c in zip(layouts, cases)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "162\n"


def test_position_ids_of_every_case(device, either_path):
    for case in CASES:
        inputs = {k: torch.tensor(v, device=device) if isinstance(v, list) else v for k, v in inputs_of(case).items()}
        positions, deltas = position_ids(config_of(case), **inputs)
        assert positions[:, 0].tolist() == case["positions"], case["name"]
        assert case["delta"] is None or deltas.tolist() == [[case["delta"]]]
        assert (positions.device.type, deltas.device.type, deltas.dtype) == (device.type, device.type, positions.dtype)


@pytest.mark.parametrize("case", {c["model_type"]: c for c in CASES}.values(), ids=lambda case: case["model_type"])
def test_the_op_expands_random_batches_as_the_host_does(device, case, monkeypatch):
    rng, config, fill_on_host = random.Random(case["name"]), config_of(case), build.fill_on_host
    model = rule_of(config, True)
    for _ in range(8):
        rows, pad_left = random_case(rng, model, kinds_of(model), max_rows=4)
        inputs = synthetic(model, rows).inputs(pad_left)
        monkeypatch.setattr(build, "fill_on_host", fill_on_host)
        expected = position_ids(config, index_row=True, **inputs)
        # A batch on a GPU must never come to the host's loop.
        monkeypatch.setattr(build, "fill_on_host", build.fill_on_device if device.type == "cpu" else None)
        inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
        for got, wanted in zip(position_ids(config, index_row=True, **inputs), expected, strict=True):
            assert (got.device.type, got.dtype, got.tolist()) == (device.type, wanted.dtype, wanted.tolist())


@pytest.mark.parametrize("frames", [128, 188, 189, 600])
def test_long_videos_reach_the_device(device, frames):
    """Up to 188 frames ride among the arguments of a GPU launch."""
    state = InputState(torch.zeros(1, 8, device=device), 4, 1024, num_dims=3, check_media=False)
    rows = torch.randn(3, 8, device=device)
    layout = place_media(QWEN, frames + 2, [Media("video", 1, (frames, 2, 2), 1.5)])
    state.add_request(1, layout, [(2 * i, rows[i, None]) for i in range(3)])
    ids = torch.zeros(frames + 2, dtype=torch.int64, device=device)
    embeds, positions = state.prepare(ids, *batch_of([(1, 0, frames + 2)], device))
    assert positions[0].tolist() == [0, *range(1, 3 * frames, 3), 3 * frames - 1]
    assert torch.equal(embeds[:6:2], rows)


def test_every_case_in_random_chunks_and_on_into_decode(device):
    rng = random.Random(0)
    for case in CASES:
        layout, expected = build_layout(config_of(case), **inputs_of(case)), expected_of(case, 40)
        state = InputState(
            torch.zeros(1, 8, device=device), 4, 64, layout.num_dims, position_dtype=layout.dtype, check_media=False
        )
        state.add_request(2, layout)
        first = 0
        while first < expected.size(1):
            count = min(rng.choice([1, rng.randint(1, 64)]), expected.size(1) - first)
            ids = torch.zeros(count, dtype=torch.int64, device=device)
            got = state.prepare(ids, *batch_of([(2, first, count)], device))[1]
            assert got.tolist() == expected[:, first : first + count].tolist(), case["name"]
            first += count


@pytest.mark.parametrize(
    "case", [c for c in CASES if known_families()[c["model_type"]].rule == "grid"], ids=lambda case: case["name"]
)
def test_place_media(case):
    types, video = case["mm_token_type_ids"], case.get("video_grid_thw", [])
    if known_families()[case["model_type"]].video in ("frames", "image_frames"):
        video = [(1, h, w) for t, h, w in video for _ in range(t)]
    images, videos = iter(case.get("image_grid_thw", [])), iter(video)
    seconds = iter(case.get("second_per_grid_ts", []))
    media = [
        Media("image", i, next(images)) if kind == 1 else Media("video", i, next(videos), next(seconds, 1.0))
        for i, kind in enumerate(types)
        if kind and [0, *types][i] != kind
    ]
    layout = place_media(config_of(case), len(types), reversed(media))
    assert (layout.dense().tolist(), layout.delta) == (case["positions"], case["delta"])


def test_place_media_on_two_axes():
    layout = place_media({"model_type": "neomme"}, 12, [Media("image", 2, (1, 2, 4))])
    assert layout.dense().tolist() == NAMED["neomme/wide_image"]["positions"]


@pytest.mark.parametrize(
    "num_tokens, media, times, delta",
    [
        (6, Media("video", 1, (4, 2, 2), 0.75), [0, 1, 2, 4, 5, 6], 1),
        (10, Media("video", 2, (3, 2, 4), 2), [0, 1, 2, 2, 6, 6, 10, 10, 11, 12], 3),
        (5, Media("video", 1, (3, 2, 2), 0), [0, 1, 1, 1, 2], -2),
    ],
    ids=["fractional time", "longer than wide", "no time"],
)
def test_video_times(num_tokens, media, times, delta):
    layout = place_media(QWEN, num_tokens, [media])
    assert (layout.dense()[0].tolist(), layout.delta) == (times, delta)


def test_no_token_ids():
    assert place_media(QWEN, 5, []).dense().tolist() == [[0, 1, 2, 3, 4]] * 3
    assert place_media(QWEN, 10, [Media("image", 2, (1, 4, 6), num_rows=6)]) == Layout.from_dense(P, P_DELTA)


@pytest.mark.parametrize(
    "packing",
    [
        {"attention_mask": [[1] * 10 + [2] * 3]},
        {"cu_seqlens": [0, 10, 13]},
        {"cu_seq_lens_q": torch.tensor([0, 10, 13])},
        {"seq_idx": [[0] * 10 + [1] * 3]},
        {"position_ids": [[*range(10), *range(3)]]},
    ],
    ids=lambda packing: next(iter(packing)),
)
def test_packing(device, either_path, packing):
    ids = torch.tensor([[*P_IDS, 5, 6, 7]], device=device)
    positions, deltas = position_ids(QWEN, ids, image_grid_thw=P_GRID, index_row=True, **packing)
    assert positions[:, 0].tolist() == [[*row, 0, 1, 2] for row in [range(10), *P.tolist()]]
    assert deltas.tolist() == [[0]]
    assert sequence_boundaries([[1] * 10 + [2] * 3]).tolist() == [0, 10, 13]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"position_ids_start": 2},
        {"return_tensors": "np"},
        {"return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_seq_idx": True},
    ],
    ids=str,
)
def test_a_batch_from_transformers_packing_collator(options):
    from transformers import DataCollatorWithFlattening

    if not options.keys() <= inspect.signature(DataCollatorWithFlattening).parameters.keys() | {"return_tensors"}:
        pytest.skip("this release's collator lacks the option")
    batch = DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in ([8], P_IDS, [5, 6, 7])])
    positions, _ = position_ids(QWEN, **batch, image_grid_thw=P_GRID, index_row=True)
    assert positions[:, 0].tolist() == [[0, *row, 0, 1, 2] for row in [range(10), *P.tolist()]]
    with pytest.raises(ValueError, match=r"one prompt.*holds 3"):
        build_layout(QWEN, **batch, image_grid_thw=P_GRID)


def test_given_positions_cut_only_where_real_tokens_restart():
    mask, given = [[0, 1, 0, 1, 1], [1, 1, 1, 0, 0]], [[1, 0, 1, 1, 0], [4, 5, 6, 1, 1]]
    positions, _ = position_ids(QWEN, [[7] * 5] * 2, mask, position_ids=given)
    assert positions[0].tolist() == [[0, 0, 0, 1, 0], [0, 1, 2, 0, 0]]
    for axes in (P, P[:, None], P.float() / 2):
        assert torch.equal(build_layout(QWEN, P_IDS, image_grid_thw=P_GRID, position_ids=axes).dense(), P)


@pytest.mark.parametrize("real", [[0, 1, 2], [7, 8, 9], [1, 4, 5]], ids=["right", "left", "holes"])
def test_padding_changes_no_real_token(device, either_path, real):
    mask = torch.ones(3, 10, dtype=torch.bool, device=device)
    mask[1:], mask[1, real] = False, True
    ids = torch.tensor([P_IDS, [IMAGE] * 10, [IMAGE] * 10], device=device)
    ids[1, real] = 5
    positions, deltas = position_ids(QWEN, ids, mask, image_grid_thw=P_GRID, index_row=True)
    assert positions[:, mask].tolist() == [[*row, 0, 1, 2] for row in [range(10), *P.tolist()]]
    assert not positions[:, ~mask].any()
    assert deltas.tolist() == [[-3], [0], [0]]
    assert sequence_boundaries(mask).tolist() == [0, 10, 13]


def test_a_hole_inside_an_image():
    ids, mask = [*P_IDS[:4], 0, *P_IDS[4:]], [1] * 4 + [0] + [1] * 6
    assert torch.equal(build_layout(QWEN, ids, attention_mask=mask, image_grid_thw=P_GRID).dense(), P)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_an_empty_batch(device, either_path, shape):
    positions, deltas = position_ids(QWEN, torch.zeros(shape, dtype=torch.int64, device=device))
    assert (positions.shape, deltas.tolist()) == ((3, *shape), [[0]] * shape[0])
    assert build_layout(QWEN, []) == Layout.text(0)


def test_a_generated_placeholder_is_text():
    layout = build_layout(QWEN, [*P_IDS, IMAGE], mm_token_type_ids=[0, 0, *[1] * 6, 0, 0, 0], image_grid_thw=P_GRID)
    assert layout.dense(10).tolist() == [[7]] * 3


def test_images_that_touch_are_told_apart_by_their_grids():
    layout = build_layout(QWEN, [IMAGE] * 4, image_grid_thw=[[1, 2, 4], [1, 4, 2]])
    assert layout.dense().tolist() == [[0, 0, 2, 2], [0, 0, 2, 3], [0, 1, 2, 2]]


def test_a_soft_prompt_before_an_image():
    layout = build_layout(QWEN, P_IDS, image_grid_thw=P_GRID).after_text(3)
    assert (layout.dense()[0].tolist(), layout.delta) == ([0, 1, 2, 3, 4, 5, 5, 5, 5, 5, 5, 8, 9], -3)


@pytest.mark.compiles
def test_another_grid_needs_no_second_graph(device):
    state = InputState(torch.zeros(1, 8, device=device), 4, 16, num_dims=3, check_media=False)
    step = torch.compile(lambda *batch: state.prepare(*batch)[1] + 0, fullgraph=True, backend="aot_eager")
    batch = torch.zeros(10, dtype=torch.int64, device=device), *batch_of([(0, 0, 10)], device)
    state.add_request(0, build_layout(QWEN, P_IDS, image_grid_thw=P_GRID))
    assert step(*batch).tolist() == P.tolist()
    state.add_request(0, build_layout(QWEN, P_IDS, image_grid_thw=[[1, 6, 4]]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert step(*batch)[1:].tolist() == [[0, 1, 2, 2, 3, 3, 4, 4, 5, 6], [0, 1, 2, 3, 2, 3, 2, 3, 5, 6]]


@each_case
def test_after_text_is_as_if_rebuilt(case):
    inputs = inputs_of(case)
    layout = pickle.loads(pickle.dumps(build_layout(config_of(case), **inputs)))
    for count in (1, 7, 1000):
        longer = {key: [0] * count + inputs[key] for key in ("input_ids", "mm_token_type_ids") if key in inputs}
        rebuilt = build_layout(config_of(case), **inputs | longer)
        assert layout.after_text(count) == rebuilt == layout.after_text(1).after_text(count - 1)


def test_fractions_need_a_float_buffer_or_truncation(device):
    case = NAMED["qwen3_omni_moe/two_videos_two_scales"]
    layout = build_layout(config_of(case), **inputs_of(case))
    state = InputState(torch.zeros(1, 8, device=device), 4, 64, num_dims=3, check_media=False)
    with pytest.raises(ValueError, match=r"fractional.*truncated\(\)"):
        state.add_request(0, layout)
    state.add_request(0, layout.truncated())
    got = state.prepare(torch.zeros(60, dtype=torch.int64, device=device), *batch_of([(0, 0, 60)], device))[1]
    assert got.tolist() == expected_of(case, 60)[:, :60].long().tolist()


def test_rope_state_refuses_generated_grids():
    case = NAMED["glm_image/text_to_image"]
    model = FixedModel(build_layout(config_of(case), **inputs_of(case)), 0)
    with pytest.raises(ValueError, match="InputState"):
        RopeState(3, 1, 8, 99, "cpu").init_prefill_positions(0, model, case["input_ids"], [])


def test_size_grows_with_frames_not_tokens():
    layout = place_media(QWEN, 2**30, [Media("video", 5, (8, 2**14, 2**14))]).after_text(3)
    assert layout.num_spans == 1 + 8
    assert layout.dense(8 + 2**26 + 1, 8 + 2**26 + 2).tolist() == [[10], [8], [9]]


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        lambda value: np.array(value[::-1], np.int32)[::-1],
        lambda value: torch.tensor(value).int(),
        lambda value: [torch.tensor(row) for row in value],
        tuple,
    ],
)
def test_arguments_come_in_many_forms(convert):
    inputs = {"input_ids": [P_IDS], "image_grid_thw": P_GRID, "attention_mask": [[1] * 10]}
    inputs = {name: convert(value) for name, value in inputs.items()}
    assert torch.equal(build_layout(QWEN, **inputs, pixel_values=object(), video_grid_thw=None).dense(), P)


def test_the_names_of_the_omni_processor():
    case = NAMED["qwen2_5_omni/audio_in_video"]
    inputs = {
        "video_grid_thw": case["video_grid_thw"],
        "video_second_per_grid": case["second_per_grids"],
        "feature_attention_mask": torch.arange(900)[None] < 400,
    }
    assert build_layout(config_of(case), [case["input_ids"]], **inputs).dense().tolist() == case["positions"]


def test_a_config_is_read_anew_at_each_call(tmp_path):
    config, media = {"model_type": "qwen2_vl", "vision_config": {}}, [Media("image", 0, (1, 2, 2))]
    assert place_media(config, 5, media).delta == 0
    config["vision_config"]["spatial_merge_size"] = 1
    assert place_media(config, 5, media).delta == -2
    (tmp_path / "config.json").write_text('{"model_type": "qwen2_vl"}')
    assert place_media(tmp_path, 5, media).delta == 0


def test_a_loaded_config_is_not_parsed_again_and_never_stale(monkeypatch):
    config, media = load_config({"model_type": "qwen2_vl", "vision_config": {}}), [Media("image", 0, (1, 2, 2))]
    monkeypatch.setattr(reader, "read_with_source", None)
    assert place_media(config, 5, media).delta == 0
    config.model_config.hf_config.vision_config.spatial_merge_size = 1
    assert place_media(config, 5, media).delta == -2
    config.model_config.hf_config.model_type = "llama"
    assert place_media(config, 5, []).num_dims == 1


def test_whole_numbers_may_be_spelt_as_floats():
    config = {"model_type": "qwen2_vl", "image_token_id": float(IMAGE), "vision_config": {"spatial_merge_size": 2.0}}
    assert torch.equal(build_layout(config, P_IDS, image_grid_thw=P_GRID).dense(), P)


@pytest.mark.parametrize(
    "config",
    [{"model_type": "llama"}, {"model_type": "qwen3_5_text", "rope_parameters": {"mrope_section": [11, 11, 10]}}],
)
def test_a_text_model_has_one_axis(config):
    assert build_layout(config, P_IDS) == place_media(config, 10, []) == Layout.text(10, 1)
    assert position_ids(config, [[7, 7, 7]], [[0, 1, 1]])[0].tolist() == [[[0, 0, 1]]]


def test_pickles_of_the_first_release_open_and_are_still_written_the_same():
    formats = set()
    for stored in read_cases("layouts.jsonl"):
        case, data = NAMED[stored["name"]], base64.b64decode(stored["pickle"])
        layout, inputs = pickle.loads(data), inputs_of(case)
        expected = expected_of(case, 5)
        assert layout.dense(0, expected.size(1)).tolist() == expected.tolist(), case["name"]
        (_, (version, *old)), (_, (_, *new)) = (
            each.__reduce__() for each in (layout, build_layout(config_of(case), **inputs))
        )
        assert old == (new if version == 2 else new[:4])  # format 3 adds the media to format 1
        longer = {key: [0] * 7 + inputs[key] for key in ("input_ids", "mm_token_type_ids") if key in inputs}
        assert layout.after_text(7) == build_layout(config_of(case), **inputs | longer)
        formats.add(version)
    assert formats == {1, 2}
