"""CUDA graphs, streams, and the promise never to wait for the device."""

import contextlib

import pytest
import torch
from prelayer import InputState, Layout, PromptEmbedsState, RopeState
from support import P_DELTA, P, admit, batch_of, input_batch, new_request, reference_overlay, served

pytestmark = pytest.mark.gpu
CYCLES = 400_000_000  # a fifth of a second or so


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_captured_on_text_serves_later_requests():
    weight = torch.randn(20, 8, device="cuda")
    state, rope = InputState(weight, 4, 16, num_dims=3), RopeState(3, 4, 16, 32, "cuda")
    overlay, overlaid = PromptEmbedsState(4, 8, torch.float32, "cuda"), torch.zeros(16, 8, device="cuda")
    ids, lens = torch.arange(16, device="cuda"), torch.full((4,), 10, device="cuda")
    batch = batch_of([(0, 0, 8), (1, 0, 8), (-1, 0, 0)], "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        embeds, positions = state.prepare(ids, *batch)
        rope.prepare_positions(batch.idx_mapping, batch.query_start_loc, lens, batch.num_computed_tokens)
        overlay.apply(input_batch(batch), batch.num_computed_tokens, overlaid)

    for slot in (3, 0, 3):
        rows = [(0, torch.randn(2, 8)), (4, torch.randn(3, 8, device="cuda"))]
        state.add_request(slot, Layout.from_dense(P + slot), rows)
        admit(rope, slot, P + slot, P_DELTA)
        overlay.add_request(slot, new_request(slot, rows[0][1]))
        for static, new in zip(batch, batch_of([(slot, 0, 10), (-1, 0, 0), (-1, 0, 0)], "cuda"), strict=True):
            static.copy_(new)
        graph.replay()
        assert torch.equal(embeds[:10], reference_overlay(weight[:10], rows, 0))
        assert positions[:, :10].tolist() == rope.get_positions(10).tolist() == (P + slot).tolist()
        assert not embeds[10:].any()
        assert not positions[:, 10:].any()
        assert torch.equal(overlaid[:2].cpu(), rows[0][1])
    state.check()


def test_admission_is_refused_during_capture():
    case = served("cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.state.prepare(*case.arguments)
        with pytest.raises(RuntimeError, match="being captured"):
            case.state.remove_request(2)
    case.assert_unchanged()


def test_no_step_or_admission_waits_for_the_device():
    case = served("cuda")
    rope, overlay = RopeState(3, 4, 16, 4096, "cuda"), PromptEmbedsState(4, 8, torch.float32, "cuda")
    _, mapping, starts, computed = case.arguments
    batch, embeds = input_batch(batch_of([(2, 0, 10), (0, 4, 3)], "cuda")), torch.zeros(13, 8, device="cuda")
    noise, on_gpu = torch.randint(1000, (3, 4000)), torch.randn(3, 8, device="cuda").half()

    def work():
        case.state.add_request(1, Layout.from_dense(noise), [(0, torch.randn(99, 8)), (200, on_gpu)])
        case.state.set_rows(1, [(2 * i, embeds[:1]) for i in range(300)])
        case.state.remove_request(1)
        admit(rope, 2, noise, 0)
        rope.update_prefill_positions(2, P, P_DELTA)
        overlay.add_request(2, new_request("a", torch.randn(400, 8), [True, False] * 200))
        rope.prepare_positions(mapping, starts, computed, computed)
        overlay.apply(batch, computed, embeds)
        overlay.remove_request("a")
        return case.state.prepare(*case.arguments)

    work()  # loads the kernels, which does wait
    torch.cuda._sleep(5 * CYCLES)
    busy = torch.cuda.current_stream().record_event()
    with no_sync():
        result = work()
    assert not busy.query()
    case.assert_matches(result)


def test_long_span_lists_reach_the_device():
    noise, rows = torch.randint(1000, (3, 4000)), torch.randn(2000, 8, device="cuda")
    state = InputState(torch.zeros(1, 8, device="cuda"), 4, 4000, num_dims=3)
    for count in (20, 150, 162, 310, 330, 2000):  # on either side of what fits among a launch's arguments
        state.add_request(1, Layout.from_dense(noise[:, :count]), [(2 * i, rows[i, None]) for i in range(count // 2)])
        ids = torch.zeros(count, dtype=torch.int32, device="cuda")
        embeds, positions = state.prepare(ids, *batch_of([(1, 0, count)], "cuda"))
        assert torch.equal(positions.cpu(), noise[:, :count])
        assert torch.equal(embeds[::2], rows[: count // 2])


def test_a_queued_step_keeps_its_rows_through_removal_and_reuse():
    stream = torch.cuda.Stream()
    state = InputState(torch.zeros(1, 512, device="cuda"), 4, 64, stream=stream)
    ids, batch = torch.zeros(64, dtype=torch.int32, device="cuda"), batch_of([(1, 0, 64)], "cuda")
    results = []
    for value in range(1, 6):
        # Made and freed on the default stream, whose allocator would hand the same memory straight back.
        rows = torch.full((64, 512), float(value), device="cuda")
        state.add_request(1, Layout.from_dense([[value] * 64]), [(0, rows[:9]), (9, rows[9:])])
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES // 10)
            results.append([t.clone() for t in state.prepare(ids, *batch)])
        state.remove_request(1)
        del rows
    stream.synchronize()
    assert [[t.unique().tolist() for t in pair] for pair in results] == [[[v], [v]] for v in range(1, 6)]


def test_a_step_waits_for_rows_made_on_another_stream():
    case = served("cuda")
    rows = torch.zeros(3, 8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        case.state.add_request(2, rows=[(0, rows.fill_(4)), (3, torch.full((2, 8), 4.0))])
    assert case.state.prepare(*case.arguments)[0][:5].unique().tolist() == [4]
