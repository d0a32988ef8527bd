"""A bad argument gets an error that names it and its value. A bad request harms no other."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prelayer import BatchError, InputState, Layout, PromptEmbedsState, RopeState
from support import P, batch_of, input_batch, new_request, served

ROWS = torch.ones(3, 8)


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"embedding_weight": torch.zeros(8)}, ValueError, r"embedding_weight.*\[8\]"),
        ({"embedding_weight": ROWS.double()}, TypeError, "embedding_weight.*float64"),
        ({"embedding_weight": ROWS.to("meta")}, ValueError, "device.*meta"),
        ({"embedding_weight": torch.nn.Embedding(2, 2)}, TypeError, "embedding_weight.*Embedding"),
        ({"max_num_reqs": 0}, ValueError, "max_num_reqs.*0"),
        ({"max_num_tokens": "8"}, TypeError, "max_num_tokens.*'8'"),
        ({"num_dims": 9}, ValueError, "num_dims.*9"),
        ({"embed_scale": float("nan")}, ValueError, "embed_scale.*nan"),
        ({"embed_scale": 1e300}, ValueError, "embed_scale.*1e.300"),
        ({"position_dtype": torch.float16}, TypeError, "position_dtype.*float16"),
        ({"vocab_range": (2, 9)}, ValueError, r"vocab_range\[1\].*9"),
        ({"stream": 3}, ValueError, "stream.*3"),
    ],
)
def test_constructor(options, error, words):
    with pytest.raises(error, match=words):
        InputState(**{"embedding_weight": ROWS, "max_num_reqs": 2, "max_num_tokens": 8, **options})


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"slot": 4}, IndexError, "slot.*4"),
        ({"slot": -1}, IndexError, "slot.*-1"),
        ({"slot": True}, TypeError, "slot.*True"),
        ({"layout": P}, TypeError, "layout.*tensor"),
        ({"layout": Layout.text(3, 2)}, ValueError, "layout has 2 axes.*num_dims=3"),
        ({"layout": Layout.from_dense(P + 0.25)}, ValueError, r"layout.*0\.25.*truncated\(\)"),
        ({"rows": ROWS}, TypeError, "rows.*Tensor"),
        ({"rows": [ROWS]}, TypeError, r"rows\[0\].*pair"),
        ({"rows": [(0, ROWS), (5, torch.ones(3, 7))]}, ValueError, r"rows\[1\].*\[3, 7\]"),
        ({"rows": [(0, torch.ones(3, 16))]}, ValueError, r"rows\[0\].*\[3, 16\]"),
        ({"rows": [(0, torch.ones(8))]}, ValueError, r"rows\[0\].*\[8\]"),
        ({"rows": [(0, ROWS.int())]}, TypeError, r"rows\[0\].*int32"),
        ({"rows": [(-1, ROWS)]}, ValueError, r"offset of rows\[0\].*-1"),
        ({"rows": [(2**31 - 2, ROWS)]}, ValueError, r"offset of rows\[0\].*2147483646"),
        ({"rows": [(2, ROWS), (0, ROWS)]}, ValueError, r"rows\[1\].*overlaps rows\[0\] at offset 2"),
        ({"rows": [(0, ROWS), (3, ROWS.clone().requires_grad_())]}, ValueError, r"rows\[1\] needs gradients"),
    ],
)
def test_a_refused_admission_changes_nothing(device, options, error, words):
    case = served(device)
    with pytest.raises(error, match=words):
        case.state.add_request(**{"slot": 2, "layout": Layout.from_dense(P + 1), "rows": [(0, ROWS)], **options})
    case.assert_unchanged()


@pytest.mark.parametrize(
    "index, change, error, words",
    [
        (0, lambda t: t.repeat(2), ValueError, "input_ids has 26 tokens.*max_num_tokens is 16"),
        (0, lambda t: t[None], ValueError, r"input_ids.*\[1, 13\]"),
        (0, lambda t: t.float(), ValueError, "input_ids.*float32"),
        (0, lambda t: t.tolist(), TypeError, r"input_ids.*\[0, 1"),
        (0, lambda t: t.to("meta"), ValueError, "input_ids.*meta"),
        (1, lambda t: t.short(), ValueError, "idx_mapping.*int16"),
        (1, lambda t: t.tolist(), TypeError, r"idx_mapping.*\[2, 0\]"),
        (1, lambda t: None, (TypeError, ValueError), "idx_mapping.*None"),
        (1, lambda t: t.to("meta"), ValueError, "idx_mapping.*meta"),
        (2, lambda t: t[:2], ValueError, r"query_start_loc.*\[3\].*\[2\]"),
        (3, lambda t: t[:2], ValueError, r"num_computed_tokens is indexed by slot.*4.*\[2\]"),
    ],
)
def test_a_refused_step_changes_nothing(device, index, change, error, words):
    case = served(device)
    result = case.state.prepare(*case.arguments)
    with pytest.raises(error, match=words):
        case.state.prepare(*(change(t) if i == index else t for i, t in enumerate(case.arguments)))
    case.assert_matches(result)
    case.assert_unchanged()


@pytest.mark.parametrize(
    "change, error, words",
    [
        (lambda e, p: e, TypeError, "out must be a pair"),
        (lambda e, p: (e.half(), p), TypeError, "out.*float16"),
        (lambda e, p: (e[:, :7], p), ValueError, r"out.*\[16, 7\]"),
        (lambda e, p: (e, p[:2]), ValueError, r"out.*\[2, 17\]"),
        (lambda e, p: (e[:5], p), ValueError, r"13 tokens.*embeds.*\[5, 8\]"),
        (lambda e, p: (e, p[:, :5]), ValueError, r"13 tokens.*positions.*\[3, 5\]"),
    ],
)
def test_wrong_out_buffers(device, change, error, words):
    case = served(device)
    with pytest.raises(error, match=words):
        case.state.prepare(*case.arguments, out=change(case.state.embeds, case.state.positions))


@pytest.mark.gpu
@pytest.mark.parametrize("index, name", [*enumerate(["input_ids", "idx_mapping", "query_start_loc", "num_computed"])])
def test_an_argument_on_the_wrong_device(index, name):
    case = served("cuda")
    with pytest.raises(ValueError, match=f"{name}.* is on device cpu.*cuda:0"):
        case.state.prepare(*(t.cpu() if i == index else t for i, t in enumerate(case.arguments)))


# Each spoils the second request, which is in slot 0: (argument, element, value, words, slots, tokens hit).
BAD_VALUES = [
    (0, 11, 20, "input_ids", [0], [11]),
    (0, 12, -1, "input_ids", [0], [12]),
    (0, 10, 2**32 + 1, "input_ids", [0], [10]),
    (1, 1, 4, "idx_mapping.* 4", [], [10, 11, 12]),
    (1, 1, -1, "idx_mapping.* -1", [], [10, 11, 12]),
    (1, 1, 2**32, "idx_mapping.* 4294967296", [], [10, 11, 12]),
    (2, 2, 14, "query_start_loc", [0], [10, 11, 12]),
    (2, 2, 2**32 + 13, "query_start_loc", [0], [10, 11, 12]),
    (3, 0, -1, "num_computed_tokens", [0], [10, 11, 12]),
    (3, 0, 2**63 - 1, "num_computed_tokens", [0], [10, 11, 12]),
]


def spoiled(case, argument, element, value):
    arguments = [t.long().clone() for t in case.arguments]
    arguments[argument][element] = value
    return arguments


@pytest.mark.parametrize("argument, element, value, words, slots, tokens", BAD_VALUES)
def test_a_bad_value_raises_on_the_cpu_before_any_write(argument, element, value, words, slots, tokens):
    case = served("cpu")
    with pytest.raises(BatchError, match=words) as caught:
        case.state.prepare(*spoiled(case, argument, element, value))
    assert f"[{element}] is {value}" in str(caught.value)
    assert caught.value.slots == slots
    assert not case.state.embeds.any()
    assert not case.state.positions.any()
    case.assert_unchanged()


@pytest.mark.gpu
@pytest.mark.parametrize("argument, element, value, words, slots, tokens", BAD_VALUES)
def test_a_bad_value_is_padding_on_a_gpu_until_check(argument, element, value, words, slots, tokens):
    case = served("cuda")
    case.state.embeds.fill_(7), case.state.positions.fill_(7)
    embeds, positions = case.state.prepare(*spoiled(case, argument, element, value))
    hit = torch.tensor(tokens, device="cuda")
    assert torch.equal(embeds, case.embeds.index_fill(0, hit, 0))
    assert torch.equal(positions, case.positions.index_fill(1, hit, 0))
    with pytest.raises(BatchError, match=words) as caught:
        case.state.check()
    assert caught.value.slots == slots
    case.assert_unchanged()


def test_per_token_of_another_type_is_named_only_if_torch_refuses_it():
    state, arguments = InputState(ROWS, 4, 8), list(map(torch.tensor, ([3], [2], [0, 1], [0])))
    with pytest.raises(TypeError, match="per_token.*'a'"):
        state.prepare(*arguments, per_token="a")
    with pytest.raises(BatchError) as caught:
        state.prepare(*arguments, per_token=1)
    assert caught.value.slots == [2]


@pytest.mark.gpu
def test_a_fault_stays_with_its_request():
    case = served("cuda")
    for change, slots in [(lambda: case.state.set_rows(0, []), [0]), (lambda: case.state.add_request(0), [])]:
        case.state.prepare(*spoiled(case, 0, 11, 20))
        change()
        with pytest.raises(BatchError) as caught:
            case.state.check()
        assert caught.value.slots == slots


def test_int32_positions_never_wrap(device):
    state = InputState(ROWS.to(device), 4, 4, position_dtype=torch.int32)
    ids = torch.zeros(2, dtype=torch.int32, device=device)
    assert state.prepare(ids, *batch_of([(1, 2**31 - 2, 2)], device))[1].tolist() == [[2**31 - 2, 2**31 - 1]]
    with pytest.raises(BatchError, match="overflows int32") as caught:
        _ = state.prepare(ids, *batch_of([(1, 2**31 - 1, 2)], device)), state.check()
    assert caught.value.slots == [1]


wild = st.one_of(st.integers(-2, 18), st.sampled_from([-(2**63), -(2**31), 2**31, 2**32 + 2, 2**63 - 1]))


@given(changes=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12), wild), min_size=1, max_size=3))
def test_requests_that_are_not_blamed_are_served_right(device, changes):
    """Whatever the batch holds. Under compute-sanitizer, this is also the search for stray accesses."""
    weight = torch.randn(9, 8, device=device)
    state, rope = InputState(weight, 4, 12), RopeState(3, 4, 12, 6, device)
    overlay = PromptEmbedsState(4, 8, torch.float32, device)
    state.add_request(3, rows=[(0, weight[:1]), (2, weight[2:3])])
    overlay.add_request(3, new_request("a", weight[:3], [False, True, False]))
    ids = torch.tensor([0, 1, 2] * 4, device=device)
    batch = batch_of([(slot, 0, 3) for slot in range(4)], device, dtype=torch.int64)
    for argument, element, value in changes:
        target = (ids, *batch)[argument]
        target[element % len(target)] = value
    mapping, starts, computed = batch
    dense = torch.zeros(12, 6, dtype=torch.int32, device=device), computed
    for call in (
        lambda: (rope.prepare_positions(mapping, starts, ids[:4], computed), rope.check()),
        lambda: (overlay.apply(input_batch(batch), computed, torch.zeros(12, 8, device=device)), overlay.check()),
        lambda: torch.ops.prelayer.prepare_mrope_positions(rope.positions, *dense, mapping, starts, ids[:4], computed),
    ):
        with contextlib.suppress(IndexError):
            call()

    blamed = []
    try:
        state.prepare(ids, *batch)
        state.check()
    except BatchError as error:
        if device.type == "cpu":
            assert not state.embeds.any()
            return
        blamed = error.slots
    for b, slot in enumerate(mapping.tolist()):
        start, stop = starts[b : b + 2].tolist()
        if slot not in blamed and 0 <= slot < 4 and stop != start:
            indices = torch.arange(stop - start, device=device) + computed[slot]
            rows = torch.where((slot == 3) & ((indices == 0) | (indices == 2)), indices, ids[start:stop])
            assert torch.equal(state.embeds[start:stop], weight[rows])
            assert torch.equal(state.positions[0, start:stop], indices)
