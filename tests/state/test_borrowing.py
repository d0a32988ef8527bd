"""Which rows a state borrows, which it copies, and how long it holds them."""

import gc

import pytest
import torch
from prelayer import InputState
from support import batch_of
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
