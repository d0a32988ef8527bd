"""A million random operations, and admissions that overtake steps or fail halfway."""

import copy
import io
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prelayer import InputState, Layout, PromptEmbedsState, RopeState
from prelayer.state.tables import Table
from support import P_DELTA, P, admit, batch_of, input_batch, new_request
from support.campaign import OPERATIONS, ROUND, Campaign
from support.stress import DTYPE, Memory, is_gpu, sized
from torch.overrides import TorchFunctionMode

SEEDS, ROUNDS = sized((1, 8), (25, 1_000_000 // 25 // ROUND))
CYCLES = 200_000_000  # a tenth of a second or so


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_operations_equal_the_reference_in_flat_memory(device, seed):
    campaign = Campaign(device, seed, side_stream=seed % 2 == 1)
    marks = []
    for rounds in (ROUNDS // 4, ROUNDS - ROUNDS // 4):
        for _ in range(rounds):
            campaign.run_round()
        campaign.empty()
        marks.append(Memory.in_use(device))
    assert set(campaign.counts) == set(OPERATIONS)
    growth = marks[1] - marks[0]
    assert growth.gpu_bytes <= 0
    assert growth.python_objects < 500
    # A GPU's driver and allocators keep events and queues on the heap, as many as the longest backlog needed.
    assert growth.heap_bytes < (2**24 if is_gpu(device) else 2**17)


@pytest.mark.gpu
@pytest.mark.parametrize("step_stream", ["default", "other"])
@pytest.mark.parametrize(
    "side_stream, late", [(False, "steps"), (True, "steps"), (True, "admissions")], ids=lambda value: str(value)
)
def test_streams_that_fall_behind(step_stream, side_stream, late):
    """Late steps are still queued when their slots are emptied and reused. Late rows are not yet written."""

    def delay():
        with torch.cuda.stream(campaign.side if late == "admissions" else torch.cuda.current_stream()):
            torch.cuda._sleep(CYCLES // 2)

    with torch.cuda.stream(torch.cuda.Stream() if step_stream == "other" else torch.cuda.default_stream()):
        campaign = Campaign(torch.device("cuda"), 99, side_stream)
        campaign.run_round()  # fills the allocators' caches, since a fresh allocation may wait for the device
        for _ in range(2):
            campaign.run_round(delay)
        campaign.empty()


def test_admission_on_one_thread_while_steps_run_on_another(device):
    """A step sees a request whole, and its rows outlive it, however soon another takes the slot."""
    count, done = 4096, threading.Event()
    state = InputState(torch.zeros(1, 64, dtype=DTYPE, device=device), 4, count)
    ids, batch = torch.zeros(count, dtype=torch.int32, device=device), batch_of([(1, 0, count)], device)
    layouts = [Layout.from_dense(torch.full((1, count), value)) for value in range(100)]

    def replace(value):
        rows = torch.full((count, 64), value, dtype=DTYPE, device=device)
        state.add_request(1, layouts[value], [(0, rows[:9]), (9, rows[9:])])

    def keep_replacing():
        while not done.is_set():
            replace(len(admitted) % 100)
            admitted.append(True)

    replace(0)
    seen, admitted = [], []
    with ThreadPoolExecutor(1) as pool:
        admissions = pool.submit(keep_replacing)
        try:
            while min(len(seen), len(admitted)) < sized(50, 200) and not admissions.done():
                embeds, positions = state.prepare(ids, *batch)
                seen.append(torch.stack([end.float() for t in (embeds, positions) for end in t.aminmax()]))
        finally:
            done.set()
        admissions.result()
    seen = torch.stack(seen).cpu()
    assert torch.equal(seen, seen[:, :1].expand(-1, 4))
    assert len(seen.unique()) > 1


class FailingAllocation(TorchFunctionMode):
    """Runs out of memory at the call of this number, among those that return a tensor."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("out of memory")
        return result


class Occupied:
    """The three states, each with requests in slots 1 and 2."""

    def __init__(self, device, hidden=8):
        self.device, self.hidden = device, hidden
        self.inputs = InputState(self.rows(2), 4, 20, num_dims=3)
        self.rope, self.overlay = RopeState(3, 4, 20, 999, device), PromptEmbedsState(4, hidden, DTYPE, device)
        for slot in (1, 2):
            self.inputs.add_request(slot, Layout.from_dense(P + slot), [(1, self.rows(2)), (5, self.rows(3))])
            admit(self.rope, slot, P + slot, P_DELTA)
            self.overlay.add_request(slot, new_request(slot, self.rows(4), [False, True, False, False]))

    def rows(self, count):
        return torch.randn(count, self.hidden).to(self.device, DTYPE)

    def results(self):
        batch, ids = batch_of([(1, 0, 10), (2, 0, 10)], self.device), torch.arange(20, device=self.device) % 2
        overlaid, lens = torch.zeros_like(self.inputs.embeds), torch.full((4,), 10, device=self.device)
        self.overlay.apply(input_batch(batch), batch.num_computed_tokens, overlaid)
        self.rope.prepare_positions(batch.idx_mapping, batch.query_start_loc, lens, batch.num_computed_tokens)
        tensors = *self.inputs.prepare(ids, *batch), overlaid, self.rope.positions, self.rope.prefill_positions
        return [tensor.cpu().clone() for tensor in tensors]

    def gives(self, results):
        return all(map(torch.equal, self.results(), results))


NOISE = torch.arange(1500).view(3, 500) ** 2 % 1009
SPANS = [(0, torch.ones(2, 8)), (3, torch.ones(1, 8).half()), (6, torch.ones(8, 2).T)]
CHANGES = {
    "add_request": lambda s: s.inputs.add_request(1, Layout.from_dense(P + 9), SPANS),
    "add_request, long": lambda s: s.inputs.add_request(1, Layout.from_dense(NOISE), SPANS),
    "set_rows": lambda s: s.inputs.set_rows(1, SPANS),
    "init_prefill_positions": lambda s: admit(s.rope, 1, NOISE, 5),
    "update_prefill_positions": lambda s: s.rope.update_prefill_positions(1, NOISE[:, :4], 5),
    "prompt embeds": lambda s: s.overlay.add_request(1, new_request("new", torch.ones(4, 8), [0, 1, 0, 1])),
    "prompt embeds, moved": lambda s: s.overlay.add_request(1, new_request(2, torch.ones(400, 8), [0, 1] * 200)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_failed_allocation_leaves_the_old_state(device, change):
    states = Occupied(device)
    before = states.results()
    for number in itertools.count():
        try:
            with FailingAllocation(number):
                CHANGES[change](states)
            break
        except torch.OutOfMemoryError:
            assert states.gives(before), f"after allocation {number}"
    assert number > 1
    assert not states.gives(before)


def test_rows_larger_than_any_memory_leave_the_old_state(device):
    states = Occupied(device, hidden=2**17)
    before, small = states.results(), (0, states.rows(1))
    huge = states.rows(1).half().expand(2**30, -1)  # 256 TiB once it is converted
    for change in (
        lambda: states.inputs.add_request(1, Layout.from_dense(P), [small, (1, huge)]),
        lambda: states.inputs.set_rows(1, [small, (1, huge)]),
        lambda: states.overlay.add_request(1, new_request(2, huge)),
    ):
        with pytest.raises(RuntimeError, match="memory"):
            change()
        assert states.gives(before)
    states.overlay.remove_request(2)  # it is still known, and still in its own slot
    overlaid = states.results()[2]
    assert torch.equal(overlaid[:10], before[2][:10])
    assert not overlaid[10:].any()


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
