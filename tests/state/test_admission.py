"""Admission is all or nothing, whatever stops it."""

import gc
import itertools
import os
import sys
import threading
import weakref
from pathlib import Path

import prelayer
import pytest
import torch
from prelayer import InputState, Layout, PromptAdapterMapping, WorkerPromptAdapterManager
from prelayer.integrations.vllm.states import GpuRopeState
from prelayer.state.admission import Admission
from prelayer.state.place import Place
from support import P_DELTA, P, admit, batch_of, new_request
from support.adapters import adapter_rows, manager_of, saved_adapter
from support.occupied import CHANGES, Occupied
from support.stress import sized
from torch.overrides import TorchFunctionMode

pytestmark = pytest.mark.one_way
SOURCE = str(Path(prelayer.__file__).parent)


def interrupted(change, number, error=KeyboardInterrupt):
    """Whether `change` got as far as this line or return, counted in prelayer's source, where `error` stopped it."""
    passed = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        returns = event == "return" and frame.f_code.co_name != "<genexpr>"  # whose closing ignores errors
        if (event == "line" or returns) and next(passed) == number:
            raise error
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        change()
    except error:
        return True
    finally:
        sys.settrace(earlier)
    return False


def check_every_interrupt(make, change, observe, error=KeyboardInterrupt):
    def outcome(number):
        torch.manual_seed(0)
        subject = make()
        stopped = interrupted(lambda: change(subject), number, error)
        _ = [torch.full((n, 8), 77.0).bfloat16() for n in (1, 2, 3, 4) * 4]  # takes any memory that was freed
        return stopped, observe(subject)

    before, after, seen = outcome(0)[1], outcome(-1)[1], []
    assert before != after
    for number in itertools.count():
        stopped, observed = outcome(number)
        if not stopped:
            break
        assert observed in (before, after), f"at line {number}"
        seen.append(observed == after)
    assert seen == sorted(seen)
    assert seen[-1]


REMOVALS = {
    "remove_request": lambda s: s.inputs.remove_request(1),
    "prompt embeds, removed": lambda s: s.overlay.remove_request(1),
}


@pytest.mark.parametrize("change", [*CHANGES, *REMOVALS])
def test_an_interrupt_at_each_line(device, change):
    def observe(states):
        """The steps' results, and which rows each id then takes away with it."""
        seen = [tensor.tolist() for tensor in states.results()[:4]]
        for req_id in ("new", 2, 1):
            states.overlay.remove_request(req_id)
            seen.append(states.results()[2].tolist())
        assert not states.results()[2].any()
        return seen

    check_every_interrupt(lambda: Occupied(device), (CHANGES | REMOVALS)[change], observe)


def test_an_interrupt_keeps_vllms_deltas_with_their_positions(device):
    def observe(state):
        return state.prefill_delta.gpu.tolist(), state.position_table[1:, :6].tolist(), state.get_prefill_delta(1)

    check_every_interrupt(lambda: GpuRopeState(3, 4, 16, 32, device), lambda s: admit(s, 1, P, P_DELTA), observe)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_leaves_a_wrapped_model_one_mapping(device, tmp_path, error):
    old, new = (saved_adapter(tmp_path, i, adapter_rows(i, count)) for i, count in [(1, 4), (2, 2)])

    def make():
        manager = manager_of(WorkerPromptAdapterManager, 2, device=device)
        model = manager.create_prompt_adapter_manager(torch.nn.Embedding(3, 8, device=device))
        manager.set_active_adapters([old, new], PromptAdapterMapping([1] * 4, [1]))
        return manager, model

    def observe(subject):
        manager, model = subject
        ids = torch.ones(4, dtype=torch.int64, device=device)
        mapped = model(ids).tolist()
        manager.set_active_adapters([], None)
        assert torch.equal(model(ids), model.weight[ids])
        return mapped

    mapping = PromptAdapterMapping([0, 2, 2], [2])
    check_every_interrupt(make, lambda subject: subject[0].set_active_adapters([new], mapping), observe, error)


@pytest.mark.parametrize("failures", [1, 2])
def test_rows_outlive_a_write_that_may_have_landed(failures):
    """A GPU's writer is Python, so it can be stopped just after its launch."""
    holder, calls = {0: torch.zeros(1)}, []
    old, admission = weakref.ref(holder[0]), Admission(Place("cpu"))
    admission.hold(holder, 0, rows := torch.ones(1))
    new = weakref.ref(rows)

    def write():
        calls.append(None)
        if len(calls) <= failures:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        admission.commit(write)
    del admission, rows
    gc.collect()
    assert new() is not None
    assert holder[0] is (new() if failures == 1 else old())
    assert (old() is None) == (failures == 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_admits():
    state, done = InputState(torch.zeros(1, 8), 4, 16), threading.Event()
    ids, batch = torch.zeros(16, dtype=torch.int32), batch_of([(1, 0, 16)], "cpu")
    requests = [(Layout.from_dense([[value] * 16]), [(0, torch.full((16, 8), float(value)))]) for value in (1, 2)]

    def keep_admitting():
        for request in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(requests)):
            state.add_request(1, *request)

    def request_in_child():
        """1 or 2, if the step's rows and positions, and the layout that the state holds, are all of that one."""
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        values = []
        try:
            tensors = *state.prepare(ids, *batch), state._layouts.layout(1).dense()
            values = list({int(value) for tensor in tensors for value in tensor.flatten().tolist()})
        finally:
            os._exit(values[0] if len(values) == 1 else 0)

    state.add_request(1, *requests[0])
    (thread := threading.Thread(target=keep_admitting)).start()
    try:
        assert {request_in_child() for _ in range(sized(60, 1000))} == {1, 2}
    finally:
        done.set()
        thread.join()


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
