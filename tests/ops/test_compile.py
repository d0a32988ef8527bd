"""opcheck, torch.compile and torch.export."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from prelayer import BatchError, InputState, Layout, PromptEmbedsState, RopeState
from prelayer.ops import library
from support import P_DELTA, P, admit, batch_of, input_batch, new_request, reference_overlay, served
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

pytestmark = pytest.mark.compiles
OPS = [name for name in library.OPS if not name.startswith("apply_rope")]  # tests/rotary has the others


def op_arguments(name, case):
    state, (ids, mapping, starts, computed) = case.state, case.arguments
    embeds, positions, batch = state.embeds.clone(), state.positions.clone(), (mapping, starts, computed)
    if name == "prepare_inputs":
        return embeds, positions, state.row_table, state.position_table, state.embedding_weight, ids, *batch
    if name == "prepare_positions":
        return positions, state.position_table, *batch
    if name == "overlay_embeds":
        return embeds, state.row_table, *batch
    deltas = torch.tensor([0, 0, P_DELTA, 0], device=state.device)
    lens = torch.tensor([0, 0, 10, 0], device=state.device)
    return positions, P.repeat(4, 1).to(state.device, torch.int32), deltas, mapping, starts, lens, computed


@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name):
    case = served(device)
    results = torch.library.opcheck(getattr(torch.ops.prelayer, name).default, op_arguments(name, case))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
@pytest.mark.parametrize("name", OPS)
def test_each_op_traces_whole(device, name, how):
    class Module(torch.nn.Module):
        def forward(self, out, *rest):
            getattr(torch.ops.prelayer, name)(out, *rest)
            return out + 0

    case = served(device)
    if how == "compile":
        traced = torch.compile(Module(), fullgraph=True)
    else:
        program = torch.export.export(Module(), op_arguments(name, case), strict=how == "strict export")
        traced = program.run_decompositions().module()
    result = traced(*op_arguments(name, case))
    if name == "overlay_embeds":
        assert torch.equal(result[2:8], case.embeds[2:8])
    elif name == "prepare_inputs":
        assert torch.equal(result[:13], case.embeds)
    else:
        assert torch.equal(result[:, :13], case.positions)


def test_fakes_catch_bad_shapes_while_tracing():
    embeds, table, mapping, starts, computed = op_arguments("overlay_embeds", served("cpu"))
    with pytest.raises(Exception, match="query_start_loc has 2 entries for 2 requests"):
        torch.compile(torch.ops.prelayer.overlay_embeds, fullgraph=True, backend="eager")(
            embeds, table, mapping, starts[:2], computed
        )


@pytest.mark.parametrize("how", ["op", "eager", "aot_eager", "inductor", "export"])
def test_a_fault_carries_its_slots_out_of_a_graph(how):
    state = InputState(torch.ones(5, 8), 40, 40)

    class Step(torch.nn.Module):
        def forward(self, embeds, positions, rows, spans, *batch):
            if how not in ("op", "export"):
                return state.prepare(*batch)[0] + 1
            torch.ops.prelayer.prepare_inputs(embeds, positions, rows, spans, state.embedding_weight, *batch)
            return embeds + 1

    ids, batch = torch.arange(40) % 2 * 5, batch_of([(slot, 0, 1) for slot in range(40)], "cpu", 40)
    arguments, step = (state.embeds, state.positions, state.row_table, state.position_table, ids, *batch), Step()
    if how == "export":
        step = torch.export.export(step, arguments).module()
    elif how != "op":
        step = torch.compile(step, backend=how, fullgraph=True)
    with pytest.raises(BatchError, match=r"input_ids\[1\] is 5.*slots at fault: 1, 3, .* and 4 more") as caught:
        step(*arguments)
    assert caught.value.slots == pickle.loads(pickle.dumps(caught.value)).slots == list(range(1, 40, 2))


BATCHES = [[(2, 0, 10), (0, 4, 3)], [(1, 0, 2), (2, 5, 3), (3, 9, 1)], [(0, 0, 4), (1, 0, 4), (2, 0, 4), (3, 0, 4)]]


def test_input_state_compiles_once_for_all_batches_and_requests(device):
    state = served(device).state
    counter = CompileCounterWithBackend("inductor")

    def step(*batch):
        embeds, positions = state.prepare(*batch)
        return embeds * 2, positions + 1

    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for i, chunks in enumerate(BATCHES * 2):
        state.add_request(i % 4, Layout.from_dense(P + i), [(i, torch.randn(3, 8))])
        ids = torch.randint(20, (sum(count for _, _, count in chunks),), device=device)
        got = compiled(ids, *batch_of(chunks, device))
        torch.testing.assert_close(got, step(ids, *batch_of(chunks, device)), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_drop_ins_compile_once_up_to_the_full_batch(device):
    rope, overlay = RopeState(3, 4, 16, 32, device), PromptEmbedsState(4, 8, torch.float32, device)
    compiles = [CompileCounterWithBackend("inductor") for _ in range(2)]
    lens = torch.full((4,), 10, device=device)

    def step(embeds, batch):
        rope.prepare_positions(batch.idx_mapping, batch.query_start_loc, lens, batch.num_computed_tokens)
        overlay.apply(batch, batch.num_computed_tokens, embeds)
        return embeds + rope.get_positions(len(embeds)).sum(0)[:, None]

    compiled = torch.compile(step, backend=compiles[0], fullgraph=True, dynamic=True)
    model = torch.compile(lambda positions: positions * 2, backend=compiles[1], fullgraph=True, dynamic=True)
    for i, chunks in enumerate(BATCHES):
        admit(rope, i, P + i, P_DELTA)
        overlay.add_request(i, new_request(i, torch.randn(3, 8)))
        batch, n = input_batch(batch_of(chunks, device)), sum(count for _, _, count in chunks)
        embeds = torch.randn(n, 8, device=device)
        assert torch.equal(compiled(embeds.clone(), batch), step(embeds, batch))
        assert torch.equal(model(rope.get_positions(n)), rope.get_positions(n) * 2)
    assert [counter.frame_count for counter in compiles] == [1, 1]


def test_freezing_does_not_bake_requests_in(device):
    case = served(device)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", case.state.row_table, persistent=False)

        def forward(self, embeds, *batch):
            embeds = embeds * 1
            torch.ops.prelayer.overlay_embeds(embeds, self.table, *batch)
            return embeds, case.state.prepare(*case.arguments)[0] * 1

    zeros, rows = torch.zeros(13, 8, device=device), [(1, torch.randn(4, 8))]
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        model = torch.compile(Model().eval(), fullgraph=True)
        model(zeros, *case.arguments[1:])
        case.state.add_request(2, rows=rows)
        overlaid, fused = model(zeros, *case.arguments[1:])
    assert torch.equal(overlaid, reference_overlay(zeros, rows, 0))
    assert torch.equal(fused, reference_overlay(case.state.embedding_weight[:13], rows, 0))


def test_admission_stays_outside_compiled_code(device):
    case = served(device)

    def admit_and_step(rows):
        case.state.set_rows(2, [(0, rows * 2)])
        return case.state.prepare(*case.arguments)[0][:3] + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(admit_and_step, fullgraph=True)(torch.ones(3, 8, device=device))
    torch._dynamo.reset()
    for value in (1.0, 2.0):
        result = torch.compile(admit_and_step)(torch.full((3, 8), value, device=device))
        assert result.unique().tolist() == [2 * value + 1]


@pytest.mark.parametrize("newer", [True, False])
def test_whole_buffers_are_not_cloned(device, newer):
    """Under either version of Inductor's auto-functionalisation."""
    case = served(device)
    with torch._inductor.config.patch(enable_auto_functionalized_v2=newer):
        step = torch.compile(lambda *batch: case.state.prepare(*batch), fullgraph=True)
        result, (code,) = torch._inductor.utils.run_and_get_code(step, *case.arguments)
    case.assert_matches(result)
    assert "prelayer.prepare_inputs" in code
    assert "empty_strided_" not in code.partition("def call(")[2]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["InputState", "drop-ins"])
def test_reduce_overhead_skips_no_cuda_graph(kind):
    case = served("cuda")
    rope, overlay = RopeState(3, 4, 16, 32, "cuda"), PromptEmbedsState(4, 8, torch.float32, "cuda")
    lens = torch.full((4,), 10, device="cuda")
    batch = SimpleNamespace(num_reqs=2, idx_mapping=case.arguments[1], query_start_loc=case.arguments[2])

    def step(ids, mapping, starts, computed):
        if kind == "InputState":
            embeds, positions = case.state.prepare(ids, mapping, starts, computed)
        else:
            embeds = case.state.embedding_weight[ids]
            overlay.apply(batch, computed, embeds)
            rope.prepare_positions(mapping, starts, lens, computed)
            positions = rope.get_positions(len(ids))
        return embeds * 2, positions + 1

    with torch.compiler.config.patch(force_disable_caches=True), torch.no_grad():
        compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
        for i in range(5):
            case.state.add_request(2, Layout.from_dense(P + i), [(i, torch.randn(3, 8))])
            admit(rope, 2, P + i, P_DELTA)
            overlay.add_request(2, new_request(i, torch.randn(3, 8)))
            torch.testing.assert_close(compiled(*case.arguments), step(*case.arguments), rtol=0, atol=0)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).new_graph_id().id == 1
