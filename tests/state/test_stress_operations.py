"""A million random operations, and admissions that overtake steps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prelayer import InputState, Layout
from support import batch_of
from support.campaign import OPERATIONS, ROUND, Campaign
from support.stress import DTYPE, Memory, is_gpu, sized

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
