"""Both managers, against a cache made of two lists."""

import dataclasses
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from prelayer import (
    InputState,
    LRUCacheWorkerPromptAdapterManager,
    PromptAdapterConfig,
    PromptAdapterMapping,
    PromptAdapterModel,
    PromptAdapterRequest,
    WorkerPromptAdapterManager,
    load_soft_prompt,
)
from support import adapter_path, batch_of
from support.adapters import adapter_rows, manager_of, saved_adapter
from torch import nn

Plain, Lru = WorkerPromptAdapterManager, LRUCacheWorkerPromptAdapterManager
both = pytest.mark.parametrize("cls", [Plain, Lru], ids=["plain", "lru"])
BROKEN = 7
IDS = st.integers(1, BROKEN)


@pytest.fixture
def saved(tmp_path):
    return {i: saved_adapter(tmp_path, i, adapter_rows(i)) for i in range(1, 5)}


def request_for(i):
    return PromptAdapterRequest("name", i, f"/adapters/{i}", 1 + i)


class Cache:
    """Lists of ids, the least recently used first."""

    def __init__(self, places, host_places):
        self.places, self.host_places = places, host_places
        self.host, self.device, self.pinned, self.reads = [], [], set(), []

    def use(self, ids):
        """False if that must fail."""
        if len(self.pinned | set(ids)) > self.places:
            return False
        for i in ids:
            self.reads += [] if i in self.host else [i]
            if i == BROKEN:
                return False
        self.host, self.device = ([i for i in tier if i not in ids] + ids for tier in (self.host, self.device))
        while len(self.host) > self.host_places:
            self.remove(next(i for i in self.host if i not in self.pinned))
        while len(self.device) > self.places:
            self.device.remove(next(i for i in self.device if i not in self.pinned))
        return True

    def remove(self, adapter_id):
        self.host, self.device = ([i for i in tier if i != adapter_id] for tier in (self.host, self.device))
        self.pinned.discard(adapter_id)


class Machine(RuleBasedStateMachine):
    def __init__(self, cls):
        super().__init__()
        self.cls, self.reads, self.held, self.step = cls, [], [], []

    @initialize(places=st.integers(1, 3), spare=st.integers(0, 2))
    def start(self, places, spare):
        reads = self.reads

        class Made(PromptAdapterModel):
            @classmethod
            def from_local_checkpoint(cls, path, prompt_adapter_id, num_virtual_tokens, config, device):
                reads.append(prompt_adapter_id)
                if prompt_adapter_id == BROKEN:
                    raise KeyError("broken")
                return cls(prompt_adapter_id, num_virtual_tokens, adapter_rows(prompt_adapter_id))

        self.cache = Cache(places, places + spare)
        self.manager = self.cls(4, 64, "cpu", PromptAdapterConfig(places, 16, places + spare), Made)
        self.model = self.manager.create_prompt_adapter_manager(nn.Embedding(4, 8))

    @staticmethod
    def expect(succeeds, call, *args, error=RuntimeError):
        if succeeds:
            return call(*args)
        with pytest.raises(error):
            call(*args)

    @rule(ids=st.lists(IDS, max_size=4, unique=True))
    def run_a_batch(self, ids):
        succeeds = self.cache.use(ids)
        mapping = PromptAdapterMapping([i for i in ids for _ in range(1 + i)], ids)
        self.expect(succeeds, self.manager.set_active_adapters, [None, *map(request_for, ids * 2)], mapping)
        if succeeds:
            self.step = ids
            for i in set(self.cache.host) - set(ids) if self.cls is Plain else ():
                self.cache.remove(i)

    @rule(i=IDS)
    def add(self, i):
        cache, is_new = self.cache, i not in self.cache.host
        succeeds = not (self.cls is Plain and is_new and len(cache.host) == cache.places) and cache.use([i])
        answer = self.expect(succeeds, self.manager.add_adapter, request_for(i))
        assert not succeeds or answer is (is_new or self.cls is Lru)

    @rule(i=IDS)
    def pin(self, i):
        if self.cls is Plain:
            self.expect(False, self.manager.pin_adapter, i, error=NotImplementedError)
        elif i not in self.cache.host:
            self.expect(False, self.manager.pin_adapter, i, error=ValueError)
        elif self.expect(self.cache.use([i]), self.manager.pin_adapter, i):
            self.cache.pinned.add(i)

    @rule(i=IDS)
    def hold_rows(self, i):
        if i not in self.cache.host:
            self.expect(False, self.manager.get_rows, i, error=ValueError)
        elif (rows := self.expect(i in self.cache.device or self.cache.use([i]), self.manager.get_rows, i)) is not None:
            self.held.append((i, rows))

    @rule(i=IDS)
    def remove(self, i):
        assert self.manager.remove_adapter(i) is (i in self.cache.host)
        self.cache.remove(i)

    @rule(really=st.integers(0, 3))
    def remove_all(self, really):
        if really == 3:
            self.manager.remove_all_adapters()
            self.step = []
            for i in self.cache.host:
                self.cache.remove(i)

    @invariant()
    def agrees(self):
        assert self.manager.list_adapters() == set(self.cache.host)
        assert set(self.manager._on_device) == set(self.cache.device)
        assert self.reads == self.cache.reads
        assert all(torch.equal(rows, adapter_rows(i)) for i, rows in self.held)
        expected = torch.cat([*map(adapter_rows, self.step), self.model.weight[:1]])
        assert torch.equal(self.model(torch.zeros(len(expected), dtype=torch.int64)), expected)


@both
def test_any_sequence_of_calls(cls):
    run_state_machine_as_test(lambda: Machine(cls), settings=settings(stateful_step_count=40))


@both
def test_a_failed_load_costs_nothing(cls, saved, tmp_path):
    manager = manager_of(cls)
    manager.set_active_adapters([saved[1], saved[2]], None)
    rows = [manager.get_rows(1), manager.get_rows(2)]
    missing = PromptAdapterRequest("gone", 9, str(tmp_path / "nowhere"), 2)
    with pytest.raises(RuntimeError, match="adapter 9 cannot be loaded from .*nowhere") as caught:
        manager.set_active_adapters([saved[3], missing], None)
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    assert manager.list_adapters() == {1, 2}
    assert [manager.get_rows(i) is rows[i - 1] for i in (1, 2)] == [True, True]


@both
@pytest.mark.parametrize(
    "rows, count, words",
    [
        (torch.ones(3, 7), 3, "width 7, but the model's are 8"),
        (torch.ones(3, 8), 2, "3 virtual tokens, but the request says 2"),
        (torch.ones(5, 8), 5, "5 virtual tokens, but max_prompt_adapter_token is 4"),
        (torch.full((3, 8), 1e6), 3, "as torch.float16 must be finite"),
    ],
    ids=["width", "count", "limit", "overflow"],
)
def test_an_adapter_that_does_not_fit(cls, tmp_path, rows, count, words):
    manager = manager_of(cls, max_prompt_adapter_token=4)
    manager.create_prompt_adapter_manager(nn.Embedding(4, 8).half())
    request = dataclasses.replace(saved_adapter(tmp_path, 1, rows), prompt_adapter_num_virtual_tokens=count)
    with pytest.raises(RuntimeError, match=words):
        manager.add_adapter(request)
    assert manager.list_adapters() == set()


def test_errors_give_the_numbers(saved):
    lru, plain = manager_of(Lru), manager_of(Plain, 1)
    with pytest.raises(RuntimeError, match="needs 4 adapters, but max_prompt_adapters is 2"):
        lru.set_active_adapters(set(saved.values()), None)
    assert [lru.add_adapter(saved[1]), lru.pin_adapter(1), plain.add_adapter(saved[1])] == [True] * 3
    with pytest.raises(RuntimeError, match="2 needed adapters beside 1 other pinned ones: max_prompt_adapters is 2"):
        lru.set_active_adapters([saved[2], saved[3]], None)
    with pytest.raises(RuntimeError, match="1 are loaded, and max_prompt_adapters is 1"):
        plain.add_adapter(saved[2])
    with pytest.raises(NotImplementedError, match="cannot pin"):
        plain.pin_adapter(1)


@both
def test_an_id_stands_for_one_adapter(cls, saved):
    manager, other = manager_of(cls), dataclasses.replace(saved[2], prompt_adapter_id=1)
    with pytest.raises(ValueError, match="prompt_adapter_id 1 has .*adapter-1.*adapter-2"):
        manager.set_active_adapters([saved[1], other], None)
    manager.add_adapter(saved[1])
    with pytest.raises(ValueError, match="another id"):
        manager.add_adapter(other)
    manager.add_adapter(PromptAdapterRequest("renamed", 1, saved[1].prompt_adapter_local_path + "/", 2))
    manager.remove_adapter(1)
    manager.add_adapter(other)
    assert torch.equal(manager.get_rows(1), adapter_rows(2))


def test_each_task_is_an_adapter_of_its_own():
    manager, path = manager_of(Lru), adapter_path("multitask")
    manager.set_active_adapters([PromptAdapterRequest.from_path(path, 1 + task, task) for task in (0, 1)], None)
    assert torch.equal(manager.get_rows(2), load_soft_prompt(path, 1))
    with pytest.raises(ValueError, match="task_id 0, but is now requested with 1"):
        manager.add_adapter(PromptAdapterRequest.from_path(path, 1, 1))


@both
def test_a_running_request_outlives_the_eviction_of_its_adapter(cls, device, saved):
    """Adapter A (2 rows), none, and B (3 rows), each with ids 5 6."""
    weight = torch.randn(8, 8, device=device)
    manager, state = manager_of(cls, 1, device=device), InputState(weight, max_num_reqs=4, max_num_tokens=16)
    for slot, i in ((0, 1), (2, 2), (3, 3), (3, 4)):
        manager.set_active_adapters([saved[i]], None)
        state.add_request(slot, rows=[(0, manager.get_rows(i))])
    manager.remove_all_adapters()
    ids = torch.tensor([0, 0, 5, 6, 5, 6, 0, 0, 0, 5, 6], device=device)
    embeds, positions = state.prepare(ids, *batch_of([(0, 0, 4), (1, 0, 2), (2, 0, 5)], device))
    text = weight[5:7].cpu()
    assert torch.equal(embeds.cpu(), torch.cat([adapter_rows(1), text, text, adapter_rows(2), text]))
    assert positions.tolist() == [[0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4]]


@both
def test_evicted_rows_are_freed_at_once(cls, device, saved):
    manager = manager_of(cls, 1, device=device)
    manager.create_prompt_adapter_manager(nn.Embedding(4, 8, device=device))
    storages = []
    gc.disable()
    try:
        for i in [1, 2, 3] * 3:
            manager.set_active_adapters([saved[i]], PromptAdapterMapping([i], [i], [0]))
            storages.append(weakref.ref(manager.get_rows(i).untyped_storage()))
        assert [storage() is not None for storage in storages] == [False] * 8 + [True]
    finally:
        gc.enable()


@both
def test_dtypes(cls, device, tmp_path):
    rows = torch.randn(3, 8, dtype=torch.float64)
    request = saved_adapter(tmp_path, 1, rows)
    for dtype, rounded in (("auto", rows), ("bfloat16", rows.bfloat16()), (torch.float16, rows.half())):
        manager = manager_of(cls, device=device, prompt_adapter_dtype=dtype)
        manager.add_adapter(request)
        assert manager.get_rows(1).dtype == (torch.float32 if dtype == "auto" else rounded.dtype)
        manager.create_prompt_adapter_manager(nn.Embedding(4, 8, device=device))
        assert torch.equal(manager.get_rows(1), rounded.to(device, torch.float32))


@both
def test_an_engine_may_bring_its_own_records(cls, saved):
    config = SimpleNamespace(max_prompt_adapters=1, max_prompt_adapter_token=4)
    manager = cls(max_num_seqs=2, max_num_batched_tokens=8, device="cpu", prompt_adapter_config=config)
    model = manager.create_prompt_adapter_manager(nn.Embedding(4, 8))
    assert manager.add_dummy_prompt_adapter(request_for(5)) is manager.is_enabled is True
    assert (manager.list_adapters(), manager.prompt_adapter_config) == (set(), config)
    mapping = SimpleNamespace(index_mapping=torch.tensor([1, 1]), prompt_mapping=[1])
    manager.set_active_adapters([SimpleNamespace(**dataclasses.asdict(saved[1]))], mapping)
    assert torch.equal(model(torch.tensor([0, 0])), adapter_rows(1))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: request_for(0), ValueError, "prompt_adapter_id must be from 1"),
        (lambda: request_for(True), TypeError, "prompt_adapter_id"),
        (lambda: PromptAdapterRequest("a", 1, None, 2), TypeError, "prompt_adapter_local_path"),
        (lambda: PromptAdapterConfig(0), ValueError, "max_prompt_adapters"),
        (lambda: PromptAdapterConfig(3, 8, 2), ValueError, "max_cpu_prompt_adapters must be from 3"),
        (lambda: PromptAdapterConfig(prompt_adapter_dtype="int8"), ValueError, "int8"),
        (lambda: PromptAdapterMapping([1, -1], []), ValueError, r"index_mapping\[1\]"),
        (lambda: PromptAdapterMapping([1.0], []), TypeError, r"index_mapping\[0\]"),
        (lambda: PromptAdapterMapping([1], [], [0, 1]), ValueError, "row_mapping has 2"),
        (lambda: manager_of(Lru).add_adapter(None), TypeError, "PromptAdapterRequest"),
        (lambda: manager_of(Lru).set_active_adapters(request_for(1), None), TypeError, "collection"),
        (lambda: Lru(1, 1, "cpu", None), TypeError, "prompt_adapter_config"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
