"""Steps that cut a prompt anywhere, pass its end, or mix requests, each with its values worked out."""

import itertools

import pytest
import torch
from prelayer import InputState, Layout, RopeState
from support import P_DELTA, P, admit, batch_of


@pytest.fixture(params=["InputState", "RopeState", "dense op"])
def positions_of(request, device):
    """A step's positions, with P in slot 1 and a 3-token text prompt in slot 0."""
    lens = torch.tensor([3, 10, 0, 0], device=device)
    state = InputState(torch.zeros(1, 8, device=device), 4, 16, num_dims=3)
    state.add_request(1, Layout.from_dense(P))
    rope = RopeState(3, 4, 16, 32, device)
    admit(rope, 1, P, P_DELTA)
    admit(rope, 0, torch.arange(3).expand(3, 3), 0)

    def step(*chunks):
        mapping, starts, computed = batch = batch_of(chunks, device)
        n = int(starts[-1])
        if request.param == "InputState":
            return state.prepare(torch.zeros(n, dtype=torch.int64, device=device), *batch)[1].tolist()
        if request.param == "RopeState":
            rope.prepare_positions(mapping, starts, lens, computed)
        else:
            dense = rope.prefill_positions, rope.prefill_delta
            torch.ops.prelayer.prepare_mrope_positions(rope.positions, *dense, mapping, starts, lens, computed)
        return rope.get_positions(n).tolist()

    return step


def test_every_chunk_of_a_prompt_has_its_own_columns(positions_of):
    for start, stop in itertools.combinations(range(11), 2):
        assert positions_of((1, start, stop - start)) == P[:, start:stop].tolist()


def test_a_step_across_the_end_of_the_prompt(positions_of):
    assert positions_of((1, 8, 5)) == [[5, 6, 7, 8, 9]] * 3
    assert positions_of((1, 10, 1), (0, 0, 3)) == [[7, 0, 1, 2]] * 3


def test_rejected_drafts_leave_no_trace(positions_of):
    assert positions_of((1, 10, 3)) == [[7, 8, 9]] * 3
    assert positions_of((1, 11, 1)) == [[8]] * 3


def test_soft_prompts_in_a_batch(device):
    table, a, b = (torch.randn(count, 8, device=device) for count in (9, 2, 3))
    state = InputState(table, max_num_reqs=4, max_num_tokens=16)
    state.add_request(0, rows=[(0, a)])
    state.add_request(2, rows=[(0, b)])
    ids = torch.tensor([0, 0, 5, 6, 5, 6, 0, 0, 0, 5, 6], device=device)
    embeds, positions = state.prepare(ids, *batch_of([(0, 0, 4), (1, 0, 2), (2, 0, 5)], device))
    assert torch.equal(embeds, torch.cat([a, table[5:7], table[5:7], b, table[5:7]]))
    assert positions.tolist() == [[0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4]]
