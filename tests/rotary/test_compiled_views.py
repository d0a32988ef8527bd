"""Compiled writes into the KV pools of real engines. tests/ops/test_fuzz_compiled.py has random programs."""

import operator

import pytest
import torch
from prelayer import Rotary
from prelayer.ops import compiling
from support import assert_same_bits
from support.programs import largest_allocation
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

pytestmark = pytest.mark.compiles
LAYERS, BLOCKS, PAGE, HEADS, DIM = 10, 64, 16, 2, 16  # more layers than Dynamo would recompile for
FLOAT8 = torch.float8_e4m3fn


def _shifted(pool, layer):
    rows = pool.view(-1, HEADS, DIM)
    start, count = 2 * layer * PAGE, len(rows) - 2 * LAYERS * PAGE
    return rows[start : start + count], rows[start + PAGE : start + PAGE + count]


# The shape of a pool, and a layer's k_cache and v_cache in it.
POOLS = {
    "vLLM": ((LAYERS, BLOCKS, HEADS, PAGE, 2 * DIM), lambda pool, i: pool[i].transpose(1, 2).split(DIM, dim=-1)),
    "vLLM's float8": ((BLOCKS, LAYERS, 2, PAGE, HEADS, DIM), lambda pool, i: pool.view(FLOAT8)[:, i].unbind(1)),
    "SGLang": ((LAYERS, 2, BLOCKS * PAGE, HEADS, DIM), lambda pool, i: pool[i].unbind()),
    "nano-vllm": ((2, LAYERS, BLOCKS, PAGE, HEADS, DIM), lambda pool, i: (pool[0, i], pool[1, i])),
    "static": ((LAYERS, 2, 1, HEADS, BLOCKS * PAGE, DIM), lambda pool, i: pool[i].transpose(2, 3).unbind()),
    "transformers' paged": ((BLOCKS, 2 * LAYERS, PAGE, HEADS, DIM), _shifted),  # every view overlaps every other
}


class Layer(nn.Module):
    def __init__(self, caches):
        super().__init__()
        self.rope = Rotary(DIM, device=caches[0].device)
        self.k_cache, self.v_cache = caches

    def forward(self, positions, qkv):
        write(self.rope, positions, qkv, self.k_cache, self.v_cache)


def write(rope, positions, qkv, k_cache, v_cache):
    q, k, v = qkv.split([4, HEADS, HEADS], dim=1)
    rope.rotate_and_cache_(positions, q, k, v, k_cache, v_cache, positions, heads_first=False)


class Engine:
    """`step` writes every layer, with `wrap` around the part that `how` names."""

    def __init__(self, name, how, device, wrap):
        shape, views = POOLS[name]
        self.pool = pool = torch.zeros(shape, dtype=torch.uint8 if "float8" in name else torch.float32, device=device)
        layers = nn.ModuleList(Layer(views(pool, i)) for i in range(LAYERS))
        rope = layers[0].rope

        def inside(positions, qkv, pool):
            for i in range(LAYERS):
                write(rope, positions, qkv[i], *views(pool, i))

        def held(positions, qkv):
            for layer, each in zip(layers, qkv.unbind(), strict=True):
                layer(positions, each)

        compiled = wrap({"made inside": inside, "held by modules": held, "passed in": write}[how])
        self.step = {
            "made inside": lambda *step: compiled(*step, pool),
            "held by modules": compiled,
            "passed in": lambda at, qkv: [compiled(rope, at, qkv[i], *views(pool, i)) for i in range(LAYERS)],
        }[how]


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize(
    "how, dynamic", [("made inside", True), ("held by modules", None), ("passed in", None), ("passed in", True)]
)
@torch.no_grad()
def test_each_layer_gets_its_own_rows_and_no_cache_is_copied(device, name, how, dynamic):
    ours = Engine(name, how, device, lambda step: torch.compile(step, fullgraph=True, dynamic=dynamic))
    eager = Engine(name, how, device, lambda step: step)
    for n in (5, 7, 7):
        positions, qkv = torch.arange(n, device=device) + 3, torch.randn(LAYERS, n, 8, DIM, device=device)
        expected = qkv.clone()
        eager.step(positions, expected)
        _, largest = largest_allocation(lambda: ours.step(positions, qkv), device)  # noqa: B023
        assert_same_bits(qkv, expected)
        assert_same_bits(ours.pool, eager.pool)
    assert eager.pool.count_nonzero() > LAYERS * 7 * HEADS * DIM
    assert largest < 1024
    assert counters["stats"]["unique_graphs"] <= 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("how", ["made inside", "held by modules"])
@torch.no_grad()
def test_reduce_overhead_records_a_graph_over_an_unmarked_pool(name, how):
    device = torch.device("cuda")

    def wrap(step):
        return torch.compile(lambda at, qkv, *pool: step(at, qkv * 1.5, *pool), fullgraph=True, mode="reduce-overhead")

    ours, eager = Engine(name, how, device, wrap), Engine(name, how, device, lambda step: step)
    for first in range(4):
        positions, qkv = torch.arange(5, device=device) + first, torch.randn(LAYERS, 5, 8, DIM, device=device)
        ours.step(positions, qkv), eager.step(positions, qkv * 1.5)
        assert_same_bits(ours.pool, eager.pool)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).new_graph_id().id == 1


@torch.no_grad()
def test_models_with_one_pool_and_with_two_share_the_cache_on_disk(device):
    positions, qkv = torch.arange(3, device=device), torch.randn(3, 8, DIM, device=device)
    rope = Rotary(DIM, device=device)
    for shared in (True, False, True):
        torch.compiler.reset()
        pool, expected = (torch.zeros(8, 2, HEADS, DIM, device=device) for _ in range(2))
        caches = pool.unbind(1) if shared else (pool[:, 0], pool.clone()[:, 1])
        torch.compile(write, fullgraph=True)(rope, positions, qkv.clone(), *caches)
        write(rope, positions, qkv.clone(), *expected.unbind(1))
        assert_same_bits(torch.stack(caches, 1), expected)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@torch.no_grad()
def test_a_graph_for_tensors_that_lie_apart_does_not_serve_those_that_overlap(device, backend):
    rope, positions = Rotary(DIM, device=device), torch.arange(1, 5, device=device)

    def step(q, other):
        before = other + 1
        rope.rotate_(positions, q)
        return before, other + 2

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for first, second in [(0, 4), (0, 2), (8, 1), (3, 6), (4, 4)]:
        ours = torch.randn(12, 2, DIM, device=device)
        eager = ours.clone()
        results = [call(x[first : first + 4], x[second : second + 4]) for call, x in ((compiled, ours), (step, eager))]
        torch.testing.assert_close((ours, results[0]), (eager, results[1]), rtol=0, atol=0)
    assert counter.frame_count == 2


@pytest.mark.parametrize("view", ["one of two", "the last tokens", "a layer that a tensor picks"])
@torch.no_grad()
def test_offsets_that_change_with_the_size(device, view):
    rope = Rotary(DIM, device=device)

    def step(positions, qkv, which):
        n = positions.size(0) // 2
        if view == "one of two":
            rope.rotate_(positions, qkv[1])
        elif view == "the last tokens":
            q, k, _ = qkv[0].split([4, 2, 2], dim=1)
            rope.rotate_(positions[n:], q[n:], k[n:])
        else:
            rope.rotate_(positions, qkv[which.item()])

    compiled = torch.compile(step, fullgraph=True)
    for n, which in ((5, 1), (7, 0), (12, 1)):
        arguments = torch.arange(n, device=device) + 1, torch.randn(2, n, 8, DIM, device=device), torch.tensor(which)
        expected = arguments[1].clone()
        compiled(*arguments), step(arguments[0], expected, arguments[2])
        assert_same_bits(arguments[1], expected)


def compare(step, *tensors, **options):
    """`step` takes the tensors, and returns those to compare."""
    eager = [x.clone() for x in tensors]
    torch.testing.assert_close(
        (torch.compile(step, fullgraph=True, **options)(*tensors), tensors), (step(*eager), eager)
    )


COPIES = {
    "of q and k, at one token": lambda x: [each.clone() for each in (x[0, :1] * 2).split(4, dim=1)],
    "of a part of an input": lambda x: [x[1].clone()],
    "of an input at an offset": lambda x: x.clone()[0].split(4, dim=1),
    "by padding nothing": lambda x: nn.functional.pad(x, (0, 0))[1].split(4, dim=1),
    "into another view": lambda x: [torch.add(x[0], 1, out=x[1])],
}


@pytest.mark.parametrize("name", COPIES)
@torch.no_grad()
def test_a_copy_is_written_and_its_source_is_not(device, name):
    rope = Rotary(DIM, device=device)

    def step(positions, x):
        written = COPIES[name](x)
        rope.rotate_(positions[: written[0].size(0)], *written)
        return sum(written)

    compare(step, torch.arange(1, 4, device=device), torch.randn(3, 2, 3, 8, DIM, device=device)[1])


@pytest.mark.parametrize("n", [0, 1])
@torch.no_grad()
def test_the_smallest_steps_and_a_transpose_after_the_write(device, n):
    rope = Rotary(DIM, device=device)

    def step(positions, x, pool):
        for cache in pool.unbind():
            q, k, v = (x * 1.5).split(2, dim=2)
            slots = torch.arange(2, device=device)[:, None] * 8 + positions
            rope.rotate_and_cache_(positions, q, k, v, *cache.transpose(2, 3), slots, heads_first=False)
            mixed = nn.functional.scaled_dot_product_attention(q.transpose_(1, 2), *cache)
            x = x + mixed.transpose(1, 2).repeat(1, 1, 3, 1)
        return x

    compare(
        step,
        torch.arange(n, device=device),
        torch.randn(2, n, 6, DIM, device=device),
        torch.zeros(2, 2, 2, 2, 8, DIM, device=device),
    )


@pytest.mark.parametrize("how", ["made inside", "passed in"])
@torch.no_grad()
def test_a_sliding_layer_reads_its_old_rows_without_a_copy(device, how):
    rope, (pool, expected) = (
        Rotary(DIM, device=device),
        torch.randn(1, 2, 2, 1024, HEADS, DIM, device=device).repeat(2, 1, 1, 1, 1, 1),
    )

    def step(positions, qkv, *given):
        caches = given[0][1].unbind() if how == "made inside" else given
        old = caches[0][positions]
        write(rope, positions, qkv * 2, *caches)
        return caches[0][positions] - old

    compiled, arguments = (
        torch.compile(step, fullgraph=True),
        (torch.arange(3, device=device), torch.randn(3, 8, DIM, device=device)),
    )
    ours, eager = ((x,) if how == "made inside" else x[1].unbind() for x in (pool, expected))
    for _ in range(2):
        got, largest = largest_allocation(lambda: compiled(*arguments, *ours), device)
        torch.testing.assert_close((got, pool), (step(*arguments, *eager), expected))
    assert largest < pool[0, 0].nbytes / 8


@torch.no_grad()
def test_a_snapshot_of_each_layer_before_its_write(device):
    rope, positions = Rotary(DIM, device=device), torch.arange(3, device=device)

    def step(qkv, k_cache, v_cache):
        old = k_cache.clone()
        write(rope, positions, qkv * 2, k_cache, v_cache)
        return k_cache - old

    compiled, (pool, expected) = (
        torch.compile(step, fullgraph=True),
        torch.randn(1, 3, 2, 8, HEADS, DIM, device=device).repeat(2, 1, 1, 1, 1, 1),
    )
    for layer in (2, 0):
        qkv = torch.randn(3, 8, DIM, device=device)
        torch.testing.assert_close((compiled(qkv, *pool[layer]), pool), (step(qkv, *expected[layer]), expected))


def test_aot_inductor_keeps_a_symbolic_offset(tmp_path):
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.rope = Rotary(DIM)

        def forward(self, positions, x):
            qk = x * 2
            self.rope.rotate_(positions, qk[1], heads_first=False)
            return qk

    n, step = torch.export.Dim("n", min=2, max=64), Step()
    program = torch.export.export(step, (torch.arange(5), torch.randn(2, 5, 2, DIM)), dynamic_shapes=({0: n}, {1: n}))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "step.pt2"))
    arguments = torch.arange(7), torch.randn(2, 7, 2, DIM)
    assert_same_bits(torch._inductor.aoti_load_package(package)(*arguments), step(*arguments))


@torch.no_grad()
def test_a_float_that_is_an_input_of_the_graph(device):
    rope = Rotary(DIM, device=device)
    step = torch.compile(lambda at, q, factor: (rope.rotate_(at, q), q * factor)[1], fullgraph=True, dynamic=True)
    positions, q = torch.arange(3, device=device), torch.randn(3, 2, DIM, device=device)
    for factor in (0.5, 0.25):
        expected = rope(positions, q)[0] * factor
        assert_same_bits(step(positions, q, factor), expected)


@torch.no_grad()
def test_the_older_auto_functionalization_copies_no_pool_either(device):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        test_each_layer_gets_its_own_rows_and_no_cache_is_copied(device, "nano-vllm", "made inside", True)


def test_a_tensor_that_a_backend_lays_out_differently(device):
    """The twin is told the strides that Dynamo saw."""
    rope, positions = Rotary(DIM, device=device), torch.arange(1, 4, device=device)
    x = torch.randn(3, 2, DIM, device=device)
    expected = torch.stack([x[:, 0], rope(positions, x[:, 1])[0]], 1)
    x = x.transpose(0, 1).contiguous().transpose(0, 1)
    numbers, convention = [2 * DIM, DIM, 1, 3, DIM, 2 * DIM, 1, 4 * DIM], (DIM, False, False, 0, 1.0, False)
    torch.ops.prelayer_views.apply_rope_.of_1(
        x, numbers, '{"q": [0, "float32", 2]}', positions, rope.inv_freq, rope.axes, *convention, None, None, 0.0, 0.0
    )
    assert_same_bits(x, expected)


@pytest.mark.parametrize(
    "owner, name",
    [
        ("_dynamo.symbolic_convert.InstructionTranslator", "current_tx"),
        ("_dynamo.guards.GuardBuilder", "add_python_lambda_leaf_guard_to_root"),
        ("utils._sympy.interp", "sympy_interp"),
    ],
)
@torch.no_grad()
def test_a_torch_that_lacks_a_name_cannot_compile_a_write(monkeypatch, owner, name):
    rope, qk = Rotary(DIM), torch.ones(2, 3, DIM)
    step = torch.compile(
        lambda positions, qk: rope.rotate_(positions, qk[1]), fullgraph=True, dynamic=True, backend="eager"
    )
    note_writes = compiling.note_writes

    def without_it(tensors):
        for each in getattr(home := operator.attrgetter(owner)(torch), "__mro__", [home]):
            if name in vars(each):
                monkeypatch.delattr(each, name)
        try:
            note_writes(tensors)
        except RuntimeError:
            monkeypatch.undo()  # torch itself needs it to report the error
            raise

    monkeypatch.setattr("prelayer.ops.fakes.note_writes", without_it)
    with pytest.raises(Exception, match=f"cannot be compiled with torch .* which lacks .*{name}"):
        step(torch.arange(3.0), qk)
    assert (qk == 1).all()


@torch.no_grad()
def test_a_torch_that_ignores_our_backend_cannot_compile_a_write(monkeypatch):
    graph_class = torch._dynamo.output_graph.OutputGraph
    call = graph_class.call_user_compiler

    def past_ours(output, module, examples):
        with monkeypatch.context() as patch:
            patch.setattr(compiling._Backend, "__call__", lambda self, *graph: self.backend(*graph))
            return call(output, module, examples)

    monkeypatch.setattr(graph_class, "call_user_compiler", past_ours)
    with pytest.raises(Exception, match="lacks a backend that can be replaced"):
        torch.compile(Rotary(DIM).rotate_, backend="aot_eager")(torch.arange(3), torch.ones(3, DIM))
