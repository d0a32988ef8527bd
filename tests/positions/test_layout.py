import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prelayer import Layout, Media, build_layout, place_media
from support import P_DELTA, P, read_cases, reference_positions
from support.strategies import dense_positions


@pytest.mark.parametrize("case", read_cases("positions.jsonl"), ids=lambda case: case["name"])
def test_from_dense_round_trips_what_transformers_builds(case):
    positions = torch.tensor(case["positions"])
    layout = Layout.from_dense(positions, case["delta"])
    assert layout.dense().tolist() == positions.tolist()
    assert (layout.num_dims, layout.num_tokens) == positions.shape
    if case["delta"] is not None:
        assert layout.delta == case["delta"]
        assert torch.equal(layout.dense(3, 2000), reference_positions(positions, case["delta"], 3, 1997))


@given(dims=st.integers(1, 8), shift=st.sampled_from([0, 0.1, 16777000.0]), data=st.data())
def test_from_dense_is_lossless(dims, shift, data):
    positions = data.draw(dense_positions(dims)) + shift
    layout = Layout.from_dense(positions, 5)
    first, count = data.draw(st.integers(0, 100)), data.draw(st.integers(0, 100))
    assert torch.equal(layout.dense(), positions)
    assert torch.equal(layout.dense(first, first + count), reference_positions(positions, 5, first, count))
    assert pickle.loads(pickle.dumps(layout)) == layout


def test_the_extremes_of_int32_survive():
    positions = torch.tensor([[-(2**31), 2**31 - 1] * 4 + [2**31 - 1] * 5])
    assert torch.equal(Layout.from_dense(positions, 0).dense(), positions)


def test_size_grows_with_frames_not_tokens():
    video = torch.cartesian_prod(torch.arange(1024) * 3 // 2, torch.arange(16), torch.arange(16)).T
    layout = Layout.from_dense(torch.cat([torch.arange(9).expand(3, 9), video + 9], dim=1))
    assert layout.num_spans == 1 + 1024
    assert len(pickle.dumps(layout)) < 25_000
    assert Layout.from_dense(torch.arange(10**6).expand(3, -1)).num_spans == 0


def test_text_and_the_default_delta():
    assert Layout.text(2).dense(1, 4).tolist() == [[1, 2, 3]] * 3
    assert Layout.text(5, num_dims=2) == Layout.from_dense([[0, 1, 2, 3, 4]] * 2)
    assert Layout.from_dense(P).delta == P_DELTA
    assert Layout.from_dense([[], []]) == Layout.text(0, 2)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int, torch.Tensor.byte])
@pytest.mark.parametrize("delta", [-3, np.int64(-3), torch.tensor([[-3]]), -3.0])
def test_arguments_come_in_many_forms(convert, delta):
    layout = Layout.from_dense(convert(P), delta)
    assert layout == Layout.from_dense(P)
    assert type(layout.delta) is int


def test_after_text_shifts_every_axis():
    layout = Layout.from_dense(P).after_text(3)
    assert layout.dense()[0].tolist() == [0, 1, 2, 3, 4, 5, 5, 5, 5, 5, 5, 8, 9]
    assert torch.equal(layout.dense(3), P + 3)
    assert layout.delta == -3


@given(dims=st.integers(1, 8), shift=st.sampled_from([0, 0.1]), delta=st.integers(-3, 3), data=st.data())
def test_after_text_moves_any_values(dims, shift, delta, data):
    positions, count = data.draw(dense_positions(dims)) + shift, data.draw(st.integers(0, 40))
    moved = torch.cat([torch.arange(count).expand(dims, count), positions + count], dim=1)
    assert Layout.from_dense(positions, delta).after_text(count) == Layout.from_dense(moved, delta)


@given(dims=st.integers(1, 4), shift=st.sampled_from([0.5, -7.25, 1 - 2**-24, 1 - 2**-21]), data=st.data())
def test_truncated_cuts_each_rounded_value(dims, shift, data):
    positions = data.draw(dense_positions(dims)) + shift
    layout = Layout.from_dense(reference_positions(positions, shift, 0, positions.size(1) + 40), shift)
    assert torch.equal(layout.truncated().dense(), layout.dense().long())


def test_truncated_cuts_the_prompt_and_what_follows():
    layout = Layout.from_dense([[0, 0, 0, 0, 0.75, 1.75]])
    assert layout.dense(4, 8).tolist() == [[0.75, 1.75, 2.75, 3.75]]
    assert layout.truncated().dense(4, 8).tolist() == [[0, 1, 2, 3]]
    assert layout.truncated().dtype == torch.int64


def test_a_layout_is_a_value():
    layout = Layout.from_dense(P)
    assert len({layout, copy.deepcopy(layout), Layout.from_dense(P.clone())}) == 1
    assert layout != Layout.from_dense(P, 0)
    assert layout != Layout.from_dense(P.flip(0))
    with pytest.raises(AttributeError, match="immutable"):
        layout.delta = 0
    layout.dense().zero_()
    assert torch.equal(layout.dense(), P)


# A text span of 5 tokens and a 2 x 2 grid on two axes, worked out from csrc/span.h.
FORMAT_1 = [0, 5, 0, 0, 0, 5, 5, 5, 2**31 - 1, 1, 1, 0, 0, 2, 0, 1, 1, 0]


def stored(words, version=1):
    fields = pickle.dumps((version, 2, 9, -2, (False, 2, 9, -2, np.array(words, "<i4").tobytes())), protocol=0)
    return b"cprelayer.positions.layout\n_unpickle\n" + fields[:-1] + b"R."


def test_pickles_of_format_1_stay_readable():
    expected = [[0, 1, 2, 3, 4, 5, 5, 6, 6, 7], [0, 1, 2, 3, 4, 5, 6, 5, 6, 7]]
    assert pickle.loads(stored(FORMAT_1)).dense(0, 10).tolist() == expected


@pytest.mark.parametrize("index, word", [(0, 1), (1, 9), (2, -1), (5, 6), (5, 99), (13, 0), (13, -2)])
def test_a_damaged_pickle_is_refused(index, word):
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(stored([*FORMAT_1[:index], word, *FORMAT_1[index + 1 :]]))


@pytest.mark.parametrize(
    "index, value",
    [(3, 7.0), (5, ("spiral", 3)), (5, ("audio_merged", 2)), (6, (("audio", 0, 5, 0, 0, 0, 1.0, 1, 0),))],
    ids=["delta", "rule", "axes", "item"],
)
def test_a_damaged_recipe_is_refused(index, value):
    load, fields = build_layout({"model_type": "qwen3_omni_moe"}, [0, 151646], audio_seqlens=[8]).__reduce__()
    with pytest.raises(ValueError, match="damaged"):
        load(*fields[:index], value, *fields[index + 1 :])


def test_a_pickle_from_the_future_is_refused():
    with pytest.raises(ValueError, match="format 99"):
        pickle.loads(stored(FORMAT_1, version=99))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: Layout.text(-1), ValueError, "num_tokens.*-1"),
        (lambda: Layout.text(1.5), TypeError, "num_tokens.*1.5"),
        (lambda: Layout.text(1, 9), ValueError, "num_dims.*9"),
        (lambda: Layout.from_dense(P[0]), ValueError, r"positions.*\[10\]"),
        (lambda: Layout.from_dense(P.repeat(3, 1)), ValueError, r"positions.*\[9, 10\]"),
        (lambda: Layout.from_dense(P > 0), TypeError, "positions.*bool"),
        (lambda: Layout.from_dense([[1], [1, 2]]), TypeError, "positions"),
        (lambda: Layout.from_dense([[2**31]]), ValueError, "positions.*2147483648"),
        (lambda: Layout.from_dense([[0, float("nan")]]), ValueError, "positions.*nan"),
        (lambda: Layout.from_dense([[0.1]]), ValueError, "float32.*0.1"),
        (lambda: Layout.from_dense(P, 0.5), TypeError, "delta.*0.5"),
        (lambda: Layout.from_dense(P, 2**31), ValueError, "delta.*2147483648"),
        (lambda: Layout.from_dense(P, torch.zeros(2)), TypeError, "delta"),
        (lambda: Layout.text(4).dense(5), ValueError, "start.*5"),
        (lambda: Layout.text(4).after_text(-1), ValueError, "num_tokens.*-1"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_pruned_video_before_an_image_keeps_its_coordinates():
    config = {"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}}
    whole = place_media(config, 14, [Media("video", 1, (2, 4, 4), 1.0), Media("image", 11, (1, 2, 4))])
    layout = whole.select([index not in (1 + 4, 1 + 5) for index in range(14)])
    assert layout.dense().tolist() == [
        [0, 1, 1, 1, 1, 3, 3, 4, 5, 6, 6, 8],
        [0, 1, 1, 2, 2, 2, 2, 4, 5, 6, 6, 8],
        [0, 1, 2, 1, 2, 1, 2, 4, 5, 6, 7, 8],
    ]
    assert (layout.num_tokens, layout.delta) == (12, -3)


@pytest.mark.parametrize("case", read_cases("positions.jsonl"), ids=lambda case: case["name"])
def test_select_drops_columns_and_decoding_goes_on_from_the_same_position(case):
    more = {key: value for key, value in case.items() if key not in ("name", "model_type", "config", "positions")}
    whole = build_layout({"model_type": case["model_type"], **case["config"]}, **more)
    keep = torch.rand(whole.num_tokens) < 0.6
    layout, later = whole.select(keep), whole.num_placed - whole.num_tokens + 3
    assert layout.dense().tolist() == torch.tensor(case["positions"])[:, keep].tolist()
    after = [own.dense(own.num_tokens, own.num_tokens + later) for own in (layout, whole)]
    torch.testing.assert_close(*after)
    assert pickle.loads(pickle.dumps(layout)) == layout
    assert whole.select(torch.ones_like(keep)) is whole


@pytest.mark.parametrize(
    "keep, words", [([True], r"keep must have shape \[3\]"), ([0, 1, 2], "keep must hold booleans"), ("abc", "keep")]
)
def test_select_takes_a_bool_for_each_token(keep, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Layout.text(3).select(keep)
