"""The rules that make tables of raw addresses safe."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from prelayer import BatchError, InputState, PromptEmbedsState, RopeState
from prelayer.state.tables import Table
from support import batch_of, served
from support.occupied import Occupied
from torch.multiprocessing.reductions import StorageWeakRef


def rows_served(state, count=3):
    ids = torch.zeros(count, dtype=torch.int32, device=state.device)
    return state.prepare(ids, *batch_of([(1, 0, count)], state.device))[0].clone()


@pytest.fixture
def state(device):
    return InputState(torch.randn(5, 8, device=device), max_num_reqs=4, max_num_tokens=8)


@pytest.mark.parametrize("release", ["remove_request", "add_request", "set_rows"])
def test_borrowing_holds_the_storage_until_release(state, device, release):
    rows = torch.randn(3, 8, device=device)
    expected, storage = rows.clone(), StorageWeakRef(rows.untyped_storage())
    state.add_request(1, rows=[(0, rows)])
    rows.data = torch.zeros(1, device=device)
    del rows
    gc.collect()
    assert not storage.expired()
    assert torch.equal(rows_served(state), expected)
    getattr(state, release)(1, *([[]] if release == "set_rows" else []))
    assert storage.expired()


@pytest.mark.parametrize(
    "wrap, copy, borrowed",
    [
        (lambda t: t, False, True),
        (lambda t: t[::2], False, True),
        (lambda t: t, True, False),
        (torch.nn.Parameter, False, False),
        (lambda t: torch.nn.Parameter(t)[:3], False, False),
    ],
)
def test_what_is_borrowed_and_what_is_copied(state, device, wrap, copy, borrowed):
    rows = torch.ones(6, 8, device=device)
    state.add_request(1, rows=[(0, wrap(rows))], copy=copy)
    rows.fill_(2)
    assert rows_served(state).unique().tolist() == [2 if borrowed else 1]


def test_rows_that_prepare_returned_are_copied(state, device):
    view, _ = state.prepare(torch.tensor([4, 3, 2], device=device), *batch_of([(0, 0, 3)], device))
    state.add_request(1, rows=[(1, view)])
    assert torch.equal(rows_served(state, 4), state.embedding_weight[[0, 4, 3, 2]])


def test_the_weight_may_move(device):
    embedding = torch.nn.Embedding(5, 8, device=device).requires_grad_(False)
    state = InputState(embedding.weight, 4, 8)
    rows_served(state)
    embedding.weight.data = torch.full((5, 8), 3.0, device=device)
    assert rows_served(state).unique().tolist() == [3]


def test_prepare_refuses_what_needs_gradients(device):
    state = InputState(torch.nn.Embedding(5, 8, device=device).weight, 4, 8)
    with pytest.raises(ValueError, match="embedding_weight needs gradients"):
        rows_served(state)
    with torch.no_grad():
        assert not rows_served(state).requires_grad


def test_autograd_notices_when_a_step_overwrites_what_it_saved(device):
    case = served(device)
    embeds, positions = case.state.prepare(*case.arguments)
    losses = [(torch.ones((), device=device, requires_grad=True) * t).sum() for t in (embeds, positions)]
    case.state.prepare(*case.arguments)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_state_works_in_and_out_of_inference_mode(device):
    with torch.inference_mode():
        case = served(device)
        case.assert_unchanged()
    case.assert_unchanged()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_states_refuse_to_be_copied(state, duplicate):
    for thing in (state, RopeState(3, 2, 8, 8, "cpu"), PromptEmbedsState(2, 8, torch.float32, "cpu")):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(thing)


def test_tables_are_in_no_state_dict(state):
    module = torch.nn.Linear(1, 1)
    module.inputs = state
    assert list(module.state_dict()) == ["weight", "bias"]


def test_a_table_of_another_width_is_not_followed(device):
    case = served(device)
    wide = torch.zeros(13, 4096, device=device)

    def step():
        torch.ops.prelayer.overlay_embeds(wide, case.state.row_table, *case.arguments[1:])
        case.state.check()

    with pytest.raises((ValueError, BatchError), match="was made for"):
        step()
    assert not wide.any()
    with pytest.raises(ValueError, match=r"row_table.*\[5, 8\]"):
        torch.ops.prelayer.overlay_embeds(wide, case.state.position_table, *case.arguments[1:])


def test_a_table_that_outlives_its_state_keeps_its_rows(device):
    state, rows = InputState(torch.zeros(1, 8, device=device), 4, 16), torch.full((2, 8), 3.0, device=device)
    state.add_request(1, rows=[(0, rows)])
    table, storage, embeds = state.row_table, weakref.ref(rows.untyped_storage()), torch.zeros_like(rows)
    del state, rows
    gc.collect()
    assert storage() is not None
    torch.ops.prelayer.overlay_embeds(embeds, table, *batch_of([(1, 0, 2)], device))
    assert embeds.unique().tolist() == [3]
    del table
    gc.collect()
    assert storage() is None


def test_a_stale_copy_of_a_cpu_table_is_refused():
    state, embeds, batch = InputState(torch.zeros(1, 8), 4, 16), torch.zeros(2, 8), batch_of([(1, 0, 2)], "cpu")
    state.add_request(1, rows=[(0, torch.ones(2, 8))])
    copied = state.row_table.clone()
    torch.ops.prelayer.overlay_embeds(embeds, copied, *batch)
    assert embeds.all()
    state.remove_request(1)
    with pytest.raises(ValueError, match="row_table is a copy of a table whose state has since changed"):
        torch.ops.prelayer.overlay_embeds(embeds, copied, *batch)


def test_a_square_result_may_be_transposed_in_place(device):
    weight = torch.randn(8, 8, device=device)
    state, batch = InputState(weight, 4, 8), batch_of([(1, 0, 8)], device)
    for _ in range(2):
        assert torch.equal(state.prepare(torch.arange(8, device=device), *batch)[0].t_(), weight.T)


class Overlay(torch.nn.Module):
    def forward(self, embeds, table, *batch):
        embeds = embeds.clone()
        torch.ops.prelayer.overlay_embeds(embeds, table, *batch)
        return embeds


ELSEWHERE = """
import sys, torch, prelayer
assert not torch.cuda.is_initialized() and "transformers" not in sys.modules
program = torch.export.load(sys.argv[1])
embeds, saved_table, *batch = program.example_inputs[0]
state = prelayer.InputState(embeds, 4, 16)
state.add_request(2, rows=[(0, embeds[:1] + 5)])
print(program.module()(embeds, state.row_table, *batch)[0, 0].item())
try:
    print("stale table wrote", program.module()(embeds, saved_table, *batch).count_nonzero().item())
except ValueError as error:
    print(error)
"""


def test_a_saved_program_takes_live_tables_and_follows_no_saved_one(device, tmp_path):
    case = served(device)
    inputs = torch.zeros(13, 8, device=device), case.state.row_table, *case.arguments[1:]
    torch.export.save(torch.export.export(Overlay(), inputs), tmp_path / "overlay.pt2")
    output = subprocess.check_output([sys.executable, "-c", ELSEWHERE, tmp_path / "overlay.pt2"], text=True)
    live, stale = output.splitlines()
    assert live == "5.0"
    assert "row_table was not made by a state object of this process" in stale


@pytest.mark.gpu
def test_a_table_that_goes_bad_in_place_is_not_followed():
    case = served("cuda")
    case.state.row_table[0, 4] ^= 1
    assert not case.state.prepare(*case.arguments)[0].any()
    with pytest.raises(BatchError, match="another process"):
        case.state.check()


def saved(thing):
    torch.save(thing, io.BytesIO())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps, saved])
@pytest.mark.parametrize("name", ["inputs", "rope", "overlay"])
def test_no_copy_carries_a_table_away_from_what_it_points_at(device, name, duplicate):
    states = Occupied(device)
    before, state, module = states.results(), getattr(states, name), torch.nn.Linear(1, 1)
    module.state = state
    tables = [value for value in vars(state).values() if isinstance(value, Table)]
    for thing in (state, module, state.check, tables):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(thing)
    assert states.gives(before)
