"""A table holds addresses, so only a live one of this process is followed."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from prelayer import BatchError, InputState
from prelayer.ops.library import is_announced
from prelayer.state.tables import Table
from support import batch_of, served
from support.occupied import Occupied


def test_tables_are_in_no_state_dict(device):
    module = torch.nn.Linear(1, 1)
    module.inputs = served(device).state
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
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.copy(state)
    assert states.gives(before)


def test_a_foreign_table_is_refused_where_one_of_ours_has_been(device):
    case, embeds = served(device), torch.zeros(13, 8, device=device)
    table = case.state.row_table.clone()  # as a compiler makes
    torch.ops.prelayer.overlay_embeds(embeds, table, *case.arguments[1:])
    assert torch.equal(embeds[2:8], case.embeds[2:8])
    table[0, 4] ^= 1
    with pytest.raises(ValueError, match="row_table was not made by a state object of this process"):
        torch.ops.prelayer.overlay_embeds(embeds, table, *case.arguments[1:])


def test_a_table_is_forgotten_with_its_tensor(device):
    state = served(device).state
    same_memory = state.row_table.data
    assert is_announced(same_memory)
    del state
    gc.collect()
    assert not is_announced(same_memory)
