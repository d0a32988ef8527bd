"""The views that `prepare` returns, under autograd and in the hands of a caller."""

import pytest
import torch
from prelayer import InputState
from support import batch_of, served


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


@pytest.mark.parametrize("n", [1, 3, 8, 2000], ids=lambda n: f"{n} tokens")  # 3 and 8 give squares
@pytest.mark.parametrize("which", [0, 1], ids=["embeds", "positions"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.requires_grad_(),
        lambda t: t.add_(torch.ones((), device=t.device, requires_grad=True)),
        lambda t: t.unsqueeze_(0),
        lambda t: t.t_(),
        lambda t: t.as_strided_(t.shape, (0, 0)),
        lambda t: t.set_(torch.zeros_like(t)),
        lambda t: setattr(t, "data", t.half()),
    ],
)
def test_what_is_done_to_a_result_does_not_reach_the_next(device, n, which, change):
    weight, ids = torch.randn(5, 8, device=device), torch.arange(n, device=device) % 5
    state = InputState(weight, 4, 2000, num_dims=3, position_dtype=torch.float32)
    for first in range(3):
        results = state.prepare(ids, *batch_of([(1, first, n)], device))
        expected = weight[ids], torch.arange(first, first + n, device=device).float().expand(3, n)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert not any(t.requires_grad for t in (*results, state.embeds, state.positions))
        change(results[which])
