import pytest
from prelayer import InputState
from support.generation import wait_for_full_steps
from transformers import AutoModelForImageTextToText, AutoProcessor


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
def admissions(monkeypatch):
    """An entry for each time that a sequence gets a slot: once, and again after each preemption."""
    slots, add = [], InputState.add_request
    monkeypatch.setattr(InputState, "add_request", lambda state, *a: (slots.append(a[0]), add(state, *a))[1])
    return slots


@pytest.fixture
def llava(tiny_llava):
    """The tiny model and its processor. It never says an end token."""
    return AutoModelForImageTextToText.from_pretrained(tiny_llava), AutoProcessor.from_pretrained(tiny_llava)


@pytest.fixture
def step_ids(monkeypatch):
    """The token ids of each step."""
    steps, prepare = [], InputState.prepare
    monkeypatch.setattr(
        InputState, "prepare", lambda s, ids, *a, **k: (steps.append(ids.tolist()), prepare(s, ids, *a, **k))[1]
    )
    return steps
