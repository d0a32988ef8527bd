"""Random sequences of admit, replace, remove and step, against plain PyTorch, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from prelayer import InputState, Layout, PromptEmbedsState, RopeState
from support import (
    DTYPES,
    admit,
    assert_same_bits,
    batch_of,
    input_batch,
    new_request,
    reference_overlay,
    reference_positions,
)
from support.strategies import arranged, dense_positions, styles

SLOTS, VOCAB, MAX_TOKENS, MAX_LEN = 5, 11, 160, 128
slots = st.integers(0, SLOTS - 1)
index_dtypes = st.sampled_from([torch.int32, torch.int64])
hidden_sizes = st.sampled_from([1, 3, 8, 24, 129, 576, 1031, 3584])


@st.composite
def chunk_lists(draw):
    chunks = [(slot, draw(st.integers(0, 45)), draw(st.integers(1, 30))) for slot in draw(st.lists(slots, unique=True))]
    chunks = [(slot, first, 1 if draw(st.booleans()) else count) for slot, first, count in chunks]
    empties = [(slot, 0, 0) for slot in draw(st.lists(st.sampled_from([-1, 0, 99]), max_size=3))]
    return draw(st.permutations(chunks + empties))


class Machine(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def draw_batch(self, data):
        chunks = data.draw(chunk_lists())
        batch = batch_of(chunks, self.device, SLOTS)
        return chunks, type(batch)(*(arranged(t.to(data.draw(index_dtypes)), data.draw(styles)) for t in batch))

    def draw_tensor(self, data, count):
        dtype = data.draw(st.sampled_from([self.dtype, self.dtype, torch.float32, torch.float64]))
        device = data.draw(st.sampled_from([self.device, self.device, "cpu"]))
        return arranged(torch.randn(count, self.hidden).to(device, dtype), data.draw(styles))


class InputMachine(Machine):
    @initialize(
        dtype=st.sampled_from(DTYPES),
        hidden=hidden_sizes,
        dims=st.integers(1, 8),
        scale=st.sampled_from([None, None, 59.866518]),
        position_dtype=st.sampled_from([torch.int64, torch.int32, torch.float32]),
        style=styles,
    )
    def build(self, dtype, hidden, dims, scale, position_dtype, style):
        self.dtype, self.hidden, self.dims, self.scale = dtype, hidden, dims, scale
        self.weight = arranged(torch.randn(VOCAB, hidden).to(self.device, dtype), style)
        self.state = InputState(self.weight, SLOTS, MAX_TOKENS, dims, scale, position_dtype)
        self.text = torch.zeros(dims, 0, dtype=torch.int64), 0
        self.prompts, self.rows = {}, {}

    def draw_rows(self, data):
        rows, offset = [], 0
        for gap, count in data.draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=6)):
            rows.append((offset + gap, self.draw_tensor(data, count)))
            offset += gap + count
        return data.draw(st.permutations(rows))

    @rule(slot=slots, has_layout=st.booleans(), copy=st.booleans(), data=st.data())
    def add(self, slot, has_layout, copy, data):
        prompt = (data.draw(dense_positions(self.dims)), data.draw(st.integers(-50, 50))) if has_layout else self.text
        if has_layout and self.state.position_dtype == torch.float32 and data.draw(st.booleans()):
            prompt = prompt[0] + 0.3, torch.tensor(prompt[1] + 0.3).item()
        self.prompts[slot], self.rows[slot] = prompt, self.draw_rows(data)
        self.state.add_request(slot, Layout.from_dense(*prompt) if has_layout else None, self.rows[slot], copy=copy)

    @rule(slot=slots, data=st.data())
    def set_rows(self, slot, data):
        self.rows[slot] = self.draw_rows(data)
        self.state.set_rows(slot, self.rows[slot])

    @rule(slot=slots)
    def remove(self, slot):
        self.prompts[slot], self.rows[slot] = self.text, []
        self.state.remove_request(slot)

    @rule(padding=st.integers(0, 5), own_buffers=st.booleans(), per_token=st.booleans(), data=st.data())
    def step(self, padding, own_buffers, per_token, data):
        chunks, batch = self.draw_batch(data)
        total = sum(count for _, _, count in chunks)
        ids = torch.randint(VOCAB, (total + padding,))
        embeds = torch.zeros(total + padding, self.hidden, dtype=self.dtype)
        positions = torch.zeros(self.dims, total + padding, dtype=self.state.position_dtype)
        indices = torch.full_like(ids, -1)
        start = 0
        for slot, first, count in chunks:
            tokens, rows = slice(start, start + count), self.rows.get(slot, [])
            looked_up = self.weight.cpu()[ids[tokens]]
            embeds[tokens] = reference_overlay(looked_up * self.scale if self.scale else looked_up, rows, first)
            positions[:, tokens] = reference_positions(*self.prompts.get(slot, self.text), first, count)
            indices[tokens] = torch.arange(first, first + count)
            for offset, tensor in rows:  # an id under a row span may be anything
                ids[tokens][(indices[tokens] >= offset) & (indices[tokens] < offset + len(tensor))] = -(10**9)
            start += count
        ids[total:] = 10**9
        ids = arranged(ids.to(self.device, data.draw(index_dtypes)), data.draw(styles))
        if per_token:
            batch = batch._replace(num_computed_tokens=indices.to(self.device))
        out = None
        if own_buffers:
            out = [
                arranged(torch.full_like(t, 7), data.draw(styles)) for t in (self.state.embeds, self.state.positions)
            ]
        got = self.state.prepare(ids, *batch, out=out, per_token=per_token)
        assert_same_bits(got[0], embeds)
        assert_same_bits(got[1], positions)
        if own_buffers:
            assert (out[0][len(ids) :] == 7).all()
            assert (out[1][:, len(ids) :] == 7).all()
        self.state.check()


class RopeMachine(Machine):
    """The model is the dense table, which also feeds the dense op."""

    @initialize(dims=st.integers(1, 8))
    def build(self, dims):
        self.dims = dims
        self.state = RopeState(dims, SLOTS, MAX_TOKENS, MAX_LEN, self.device)
        self.table = torch.zeros(SLOTS, dims, MAX_LEN, dtype=torch.int32)
        self.deltas = torch.zeros(SLOTS, dtype=torch.int32)

    @rule(slot=slots, delta=st.integers(-50, 50), update=st.booleans(), data=st.data())
    def write(self, slot, delta, update, data):
        positions = data.draw(dense_positions(self.dims))
        if update:
            self.state.update_prefill_positions(slot, positions.to(self.device), delta)
        else:
            admit(self.state, slot, positions, delta)
            self.table[slot] = 0
        self.table[slot, :, : positions.size(1)] = positions
        self.deltas[slot] = delta

    @rule(slot=slots, length=st.integers(0, MAX_LEN))
    def read(self, slot, length):
        assert_same_bits(self.state.read_prefill_positions(slot, length), self.table[slot, :, :length])
        assert_same_bits(self.state.prefill_positions, self.table.flatten(0, 1))
        assert_same_bits(self.state.prefill_delta, self.deltas)

    @rule(lens=st.lists(st.integers(0, 70), min_size=SLOTS, max_size=SLOTS), data=st.data())
    def step(self, lens, data):
        chunks, (mapping, starts, computed) = self.draw_batch(data)
        expected = torch.full((self.dims, MAX_TOKENS + 1), -7)
        tokens = [(slot, index) for slot, first, count in chunks for index in range(first, first + count)]
        for token, (slot, index) in enumerate(tokens):
            expected[:, token] = self.table[slot, :, index] if index < lens[slot] else index + self.deltas[slot]
        lens = arranged(torch.tensor(lens).to(self.device, data.draw(index_dtypes)), data.draw(styles))

        self.state.positions.fill_(-7)
        self.state.prepare_positions(mapping, starts, lens, computed)
        assert_same_bits(self.state.positions, expected)
        self.state.check()
        table, deltas = self.table.flatten(0, 1), self.deltas.to(data.draw(index_dtypes))
        for op in (torch.ops.prelayer.prepare_mrope_positions, torch.ops.prelayer.prepare_mrope_positions_cpu):
            out, *dense = (arranged(t.to(self.device), data.draw(styles)) for t in (expected * 0 - 7, table, deltas))
            op(out, *dense, mapping, starts, lens, computed)
            assert_same_bits(out, expected)


class EmbedsMachine(Machine):
    @initialize(dtype=st.sampled_from(DTYPES), hidden=hidden_sizes)
    def build(self, dtype, hidden):
        self.dtype, self.hidden = dtype, hidden
        self.state = PromptEmbedsState(SLOTS, hidden, dtype, self.device)
        self.requests = {}

    @rule(req_id=st.sampled_from("abcdef"))
    def remove(self, req_id):
        self.state.remove_request(req_id)
        self.requests = {slot: request for slot, request in self.requests.items() if request[0] != req_id}

    @rule(slot=slots, req_id=st.sampled_from("abcdef"), mask=st.lists(st.booleans(), max_size=50), data=st.data())
    def add(self, slot, req_id, mask, data):
        form = data.draw(st.sampled_from(["no embeds", "no mask", "list", "tensor"]))
        tensor = None if form == "no embeds" else self.draw_tensor(data, len(mask))
        given_mask = {"list": mask, "tensor": torch.tensor(mask, dtype=torch.bool)}.get(form)
        self.state.add_request(slot, new_request(req_id, tensor, given_mask))
        self.state.apply_staged_writes()
        self.requests = {other: request for other, request in self.requests.items() if request[0] != req_id}
        kept = [] if tensor is None else [i for i, is_id in enumerate(mask) if given_mask is None or not is_id]
        self.requests[slot] = req_id, [(i, tensor[i : i + 1]) for i in kept]

    @rule(data=st.data())
    def step(self, data):
        chunks, batch = self.draw_batch(data)
        expected = torch.randn(sum(count for _, _, count in chunks) + 2, self.hidden).to(self.dtype)
        embeds = arranged(expected.to(self.device), data.draw(styles))
        for start, (slot, first, count) in zip(batch.query_start_loc.tolist(), chunks, strict=False):
            rows = self.requests.get(slot, (None, []))[1]
            expected[start : start + count] = reference_overlay(expected[start : start + count], rows, first)
        self.state.apply(input_batch(batch), batch.num_computed_tokens, embeds)
        assert_same_bits(embeds, expected)
        self.state.check()


@pytest.mark.parametrize("machine", [InputMachine, RopeMachine, EmbedsMachine])
def test_states_equal_plain_pytorch(machine, device):
    run_state_machine_as_test(lambda: machine(device), settings=settings(stateful_step_count=20))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-3, 0.37, -59.866518, 3e4])
def test_scaling_rounds_every_value_as_pytorch_does(device, dtype, scale):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256).to(device)
    state = InputState(weight, 4, 256, embed_scale=scale)
    embeds, _ = state.prepare(torch.arange(256, device=device), *batch_of([(0, 0, 256)], device))
    assert torch.equal(embeds.isnan(), weight.isnan())
    assert_same_bits(embeds[~weight.isnan()], (weight * scale)[~weight.isnan()])


def test_a_tensor_scale_is_rounded_first_as_in_gemma(device):
    weight, scale = torch.randn(4, 64).to(device, torch.bfloat16), torch.tensor(3584**0.5)
    state = InputState(weight, 4, 4, embed_scale=scale)
    embeds, _ = state.prepare(torch.arange(4, device=device), *batch_of([(0, 0, 4)], device))
    assert_same_bits(embeds, weight * scale.to(weight))
    assert not torch.equal(embeds, weight * scale.item())


@given(counts=st.lists(st.sampled_from([0, 1, 1, 1, 2, 40]), min_size=200, max_size=700))
@settings(max_examples=10)
def test_large_batches_span_threads_and_blocks(device, counts):
    weight = torch.randn(VOCAB, 576, device=device)
    state = InputState(weight, len(counts), sum(counts) + 1)
    order = torch.randperm(len(counts)).tolist()
    chunks = [(slot, 3 * slot, count) for slot, count in zip(order, counts, strict=True)]
    ids = torch.randint(VOCAB, (sum(counts),), device=device)
    embeds, positions = state.prepare(ids, *batch_of(chunks, device, len(counts)))
    assert torch.equal(embeds, weight[ids])
    assert positions[0].tolist() == [first + i for _, first, count in chunks for i in range(count)]


def test_shards_of_the_vocabulary_sum_to_the_whole(device):
    weight, rows = torch.randn(20, 8, device=device), [(1, torch.randn(2, 8, device=device))]
    ids, batch = torch.tensor([0, 3, -5, 11, 12, 19], device=device), batch_of([(1, 0, 6)], device)
    parts = []
    for start, stop in [(0, 12), (12, 20)]:
        padded_shard = torch.cat([weight[start:stop], weight[:3]])
        state = InputState(padded_shard, 4, 8, vocab_range=(start, stop), write_rows=start == 0)
        state.add_request(1, rows=rows)
        parts.append(state.prepare(ids, *batch)[0])
        state.check()
    assert torch.equal(sum(parts), reference_overlay(weight[ids], rows, 0))


def test_offsets_are_64_bit(device):
    """Rows over 2^31 elements apart. On a CPU the memory between them is never touched."""
    stride = 2**31 + 8
    memory = torch.empty(stride + 24, dtype=torch.bfloat16, device=device)
    weight, rows, embeds = (memory.as_strided((2, 8), (stride, 1), offset) for offset in (0, 8, 16))
    weight.normal_(), rows.normal_()
    state = InputState(weight, 4, 2)
    state.add_request(1, rows=[(0, rows)])
    positions = torch.zeros(1, 2, dtype=torch.int64, device=device)
    batch = batch_of([(1, 1, 1), (0, 2**40, 1)], device, dtype=torch.int64)
    state.prepare(torch.tensor([0, 1], device=device), *batch, out=(embeds, positions))
    assert torch.equal(embeds, torch.stack([rows[1], weight[1]]))
    assert positions.tolist() == [[1, 2**40]]
