"""A media token whose features were never set is a fault of its slot."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prelayer import BatchError, InputState, Layout, Media, build_layout, place_media
from support import assert_same_bits, batch_of, read_cases, reference_overlay

QWEN = {"model_type": "qwen2_5_vl"}
LAYOUT = place_media(QWEN, 14, [Media("image", 1, (1, 4, 4)), Media("image", 7, (1, 4, 6))])
MEDIA = [*range(1, 5), *range(7, 13)]


def check_step(device, spans, first=0, count=14, raises_at_once=None):
    """Slot 1 has rows at these (offset, length), and slot 0 decodes text beside it."""
    weight, ids = torch.randn(20, 8, device=device), torch.arange(1 + count, device=device)
    rows = [(offset, torch.randn(length, 8, device=device)) for offset, length in spans]
    state = InputState(weight, 4, 16, num_dims=3)
    state.add_request(1, LAYOUT, rows)
    covered = {i for offset, length in spans for i in range(offset, offset + length)}
    missing = [i - first for i in MEDIA if first <= i < first + count and i not in covered]
    batch = batch_of([(0, 9, 1), (1, first, count)], device)
    if missing and (device.type == "cpu" if raises_at_once is None else raises_at_once):
        with pytest.raises(BatchError, match=f"token {first + missing[0]} of slot 1 is media") as caught:
            state.prepare(ids, *batch)
    else:
        embeds, positions = state.prepare(ids, *batch)
        expected = reference_overlay(weight[ids[1:]], rows, first)
        expected[missing] = 0
        assert_same_bits(embeds, torch.cat([weight[:1], expected]))
        assert_same_bits(positions[:, 1:], LAYOUT.dense(first, first + count))
        if not missing:
            return state.check()
        with pytest.raises(BatchError, match="media whose features are not set") as caught:
            state.check()
    assert caught.value.slots == [1]


@given(edges=st.lists(st.integers(0, 14), max_size=8), first=st.integers(0, 14), count=st.integers(1, 14))
def test_any_rows_and_any_chunk(device, edges, first, count):
    edges = sorted(edges)
    check_step(device, [(a, b - a) for a, b in zip(edges[::2], edges[1::2], strict=False)], first, count)


@pytest.mark.parametrize("spans", [[], [(1, 4)], [(1, 4), (7, 5)], [(1, 4), (7, 6)], [(0, 14)]])
def test_no_features_some_and_all(device, spans):
    check_step(device, spans)


def test_features_come_late_and_are_freed(device):
    state, features = InputState(torch.randn(20, 8, device=device), 4, 16, num_dims=3), torch.randn(13, 8)

    def step(first, count):
        embeds, _ = state.prepare(
            torch.zeros(count, dtype=torch.int64, device=device), *batch_of([(1, first, count)], device)
        )
        state.check()
        return embeds

    state.add_request(1, LAYOUT)
    state.set_rows(1, [(1, features)])
    assert_same_bits(step(1, 13), features)
    state.set_rows(1, [])
    assert_same_bits(step(13, 2), state.embedding_weight[[0, 0]])
    with pytest.raises(BatchError):
        step(12, 2)
    state.remove_request(1)
    assert_same_bits(step(12, 2), state.embedding_weight[[0, 0]])


def test_an_engine_that_merges_features_itself(device):
    weight, ids = torch.randn(20, 8, device=device), torch.arange(14, device=device)
    state = InputState(weight, 4, 16, num_dims=3, check_media=False)
    state.add_request(1, LAYOUT)
    embeds, positions = state.prepare(ids, *batch_of([(1, 0, 14)], device))
    state.check()
    assert_same_bits(embeds, weight[:14])
    assert_same_bits(positions, LAYOUT.dense())
    with pytest.raises(TypeError, match="check_media must be True or False, got 0"):
        InputState(weight, 4, 16, check_media=0)


def tokens_of(layout):
    return [i for start, stop in layout.media for i in range(start, stop)]


@pytest.mark.one_way
@pytest.mark.parametrize("case", read_cases("positions.jsonl"), ids=lambda case: case["name"])
def test_every_family_marks_the_tokens_that_transformers_fills(case):
    """It scatters features to the media ids. GLM-Image looks its images up, and a marker may share their id."""
    outputs = {key: value for key, value in case.items() if key not in ("config", "input_ids", "positions")}
    layout = build_layout({"model_type": case["model_type"], **case["config"]}, case["input_ids"], **outputs)
    fields = case["config"].get("thinker_config", case["config"])
    ids = {fields.get(f"{kind}_token_{end}") for kind in ("image", "video", "audio") for end in ("id", "index")}
    placeholders = [i for i, token in enumerate(case["input_ids"]) if token in ids]
    if case["model_type"] == "glm_image":
        placeholders = []
    elif case["model_type"] == "neomme":
        placeholders = placeholders[1:]
    elif case["model_type"] == "hunyuan_vl":
        assert len(placeholders) - len(tokens_of(layout)) in (0, 2 * len(layout.media))
        placeholders = sorted({*placeholders} & {*tokens_of(layout)})
    assert tokens_of(layout) == placeholders
    assert tokens_of(layout.after_text(3)) == [i + 3 for i in placeholders]
    assert pickle.loads(pickle.dumps(layout)).media == layout.truncated().media == layout.media


@pytest.mark.one_way
def test_pruned_layouts_and_models_with_one_axis():
    assert LAYOUT.select([i not in (0, 1, 2, 3, 4, 8) for i in range(14)]).media == ((2, 7),)
    assert Layout.from_dense(LAYOUT.dense()).media == ()
    ids, llava = [1, 9, 9, 9, 2, 9], {"model_type": "llava", "image_token_index": 9}
    assert build_layout(llava, ids).media == ((1, 4), (5, 6))
    assert build_layout(llava | {"model_type": "mllama"}, ids).media == ()
    media = [Media("image", 5, (1, 1, 1)), Media("image", 1, (1, 1, 1), num_rows=3)]
    assert place_media(llava, 6, media).media == ((1, 4), (5, 6))
    with pytest.raises(ValueError, match="offset 1 has 3 tokens, but another starts at 3"):
        place_media(llava, 6, [media[1], media[0]._replace(offset=3)])


@pytest.mark.one_way
@pytest.mark.parametrize("media", [((1, 5), (4, 6)), ((1, 15),), ((1,),), [(1, 5)]])
def test_a_pickle_with_damaged_media_is_refused(media):
    load, (version, *fields, _) = LAYOUT.__reduce__()
    with pytest.raises(ValueError, match="damaged: its media"):
        load(version, *fields, media)
