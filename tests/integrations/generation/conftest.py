import pytest
from prelayer import InputState
from support.generation import wait_for_full_steps


@pytest.fixture(autouse=True)
def _full_steps(monkeypatch):
    wait_for_full_steps(monkeypatch)


@pytest.fixture
def step_sizes(monkeypatch):
    """The number of tokens in each call of `prepare` for rows and positions, as opposed to deepstack levels."""
    sizes, prepare = [], InputState.prepare

    def counting(state, ids, *arguments, **more):
        sizes.extend([] if state.vocab_range else [len(ids)])
        return prepare(state, ids, *arguments, **more)

    monkeypatch.setattr(InputState, "prepare", counting)
    return sizes


@pytest.fixture
def preemptions(monkeypatch):
    """The requests that transformers' scheduler has sent back to their start."""
    from transformers.generation.continuous_batching.requests import RequestState

    numbers, restart = [], RequestState.create_equivalent_initial_request
    monkeypatch.setattr(
        RequestState, "create_equivalent_initial_request", lambda s: (numbers.append(s.request_id), restart(s))[1]
    )
    return numbers
