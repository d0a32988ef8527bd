"""The Triton kernels on CPU tensors, under Triton's interpreter. test_backends.py runs this file in a process of its
own, because TRITON_INTERPRET must be set before Triton is imported.

The interpreter does not round bfloat16 as hardware does, so that dtype is left to the GPU tests.
"""

import struct

import ops.test_bad_input as bad_input
import pytest
import rotary.test_cache as cache
import rotary.test_gradients as gradients
import rotary.test_rotary as rotary
import state.test_media as media
import state.test_step_properties as properties
import state.test_tables as tables
import torch
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test
from prelayer import BatchError, InputState, Rotary
from prelayer.ops import library
from prelayer.ops.faults import raise_marked
from prelayer.ops.triton import OPS, writes
from prelayer.state.tables import Table
from support import batch_of, served
from support.strategies import arranged
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

pytestmark = pytest.mark.one_way
CPU = torch.device("cpu")


class ThroughTriton(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "prelayer":
            return func(*args, **kwargs or {})
        self.calls += 1
        return OPS[func._opname](*args)


@pytest.fixture(autouse=True)
def _comparisons_are_boolean(monkeypatch):
    """The interpreter gives a comparison its operands' type, so a broadcast one makes a mask of integers."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(*arguments):
        result = binary_op(*arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", typed)


@pytest.fixture(autouse=True)
def through_triton(monkeypatch):
    monkeypatch.setattr(Table, "check", lambda table: raise_marked(table.tensor, None))
    with ThroughTriton() as mode:
        yield mode
    assert mode.calls


@pytest.mark.parametrize("machine", [properties.InputMachine, properties.RopeMachine, properties.EmbedsMachine])
def test_states_equal_plain_pytorch(machine):
    class Small(machine):
        def draw_batch(self, data):
            if getattr(self, "scale", None) and self.dtype == torch.bfloat16:
                self.scale = self.state.embed_scale = None
            return super().draw_batch(data)

    examples = max(settings().max_examples // 20, 5)
    run_state_machine_as_test(lambda: Small(CPU), settings=settings(max_examples=examples, stateful_step_count=8))


@pytest.mark.parametrize("hidden", [7, 8, 2064])
def test_an_image_request(hidden):
    served(CPU, torch.float16, hidden).assert_unchanged()


def test_shards():
    properties.test_shards_of_the_vocabulary_sum_to_the_whole(CPU)


def test_media_without_features():
    media.check_step(CPU, [(1, 2), (9, 3)], raises_at_once=False)


def test_overflow():
    bad_input.test_int32_positions_never_wrap(CPU)


@pytest.mark.parametrize("argument, element, value, words, slots, tokens", bad_input.BAD_VALUES)
def test_a_bad_value_is_padding_until_check(argument, element, value, words, slots, tokens):
    case = served(CPU)
    case.state.embeds.fill_(7), case.state.positions.fill_(7)
    embeds, positions = case.state.prepare(*bad_input.spoiled(case, argument, element, value))
    assert torch.equal(embeds, case.embeds.index_fill(0, torch.tensor(tokens), 0))
    assert torch.equal(positions, case.positions.index_fill(1, torch.tensor(tokens), 0))
    with pytest.raises(BatchError, match=words) as caught:
        case.state.check()
    assert caught.value.slots == slots


@given(starts=st.lists(st.integers(-1, 9), min_size=5, max_size=5))
@settings(max_examples=15)
def test_bad_offsets_blame_the_slots_that_the_cpu_blames(starts):
    state = InputState(torch.ones(1, 8), 4, 8)
    mapping, _, computed = batch_of([(slot, 0, 1) for slot in range(4)], CPU)

    def blamed():
        try:
            state.prepare(torch.zeros(8, dtype=torch.int32), mapping, torch.tensor(starts), computed)
            state.check()
        except BatchError as error:
            return error.slots

    with torch.utils._python_dispatch._disable_current_modes():
        expected = blamed()
    assert blamed() == expected


def test_every_op_has_a_kernel(through_triton):
    assert sorted(OPS) == sorted(library.OPS)
    through_triton.calls += 1


def test_a_foreign_table_is_refused():
    tables.test_a_foreign_table_is_refused_where_one_of_ours_has_been(CPU)


def test_a_table_that_goes_bad_in_place_is_not_followed():
    case = served(CPU)
    case.state.row_table[0, 4] ^= 1
    assert not case.state.prepare(*case.arguments)[0].any()
    with pytest.raises(BatchError, match="another process"):
        case.state.check()


@pytest.mark.parametrize("style", ["plain", "transposed"])
@pytest.mark.parametrize("name", rotary.LAYOUTS)
def test_rotary(name, style):
    rope = Rotary(**rotary.LAYOUTS[name])
    positions, q, k = (arranged(t, style) for t in rotary.inputs(rope, CPU, n=2))
    x = q.clone().requires_grad_()
    for got, source in zip(rope(positions, x, k), (q, k), strict=True):
        rotary.assert_rounded(got, rotary.reference(rope, positions, source))
    gradients = [
        torch.autograd.grad(y, x, q.to(y))[0] for y in (rope(positions, x)[0], rotary.reference(rope, positions, x))
    ]
    torch.testing.assert_close(*gradients)
    norm, qkv = torch.rand(rope.head_size) + 0.5, torch.cat([q, k, k], dim=1)
    expected = [rotary.reference(rope, positions, q, norm), rotary.reference(rope, positions, k), k.double()]
    rope.rotate_qkv_(positions, qkv.flatten(1), 3, 2, q_norm=norm - 1, norm_offset=1.0)
    rotary.assert_rounded(qkv, torch.cat(expected, dim=1))


@pytest.mark.parametrize("name", ["chunked", "odd tail"])
def test_norms_with_gradients(name):
    rope = Rotary(**rotary.LAYOUTS[name])
    gradients.check(rope, *rotary.inputs(rope, CPU, n=2), gradients.weights(rope, CPU, torch.float32, None))


def test_slots_of_a_batch():
    cache.test_a_static_cache_stores_every_sequence(CPU, "odd", "transposed")


@pytest.mark.parametrize("heads_first", [False, True])
def test_rotary_batches(heads_first):
    rope, positions, q = Rotary(16), torch.rand(2, 3) * 99, torch.randn(2, 3, 4, 16).half()
    expected = rotary.reference(rope, positions.view(1, 6), q.flatten(0, 1)).view(q.shape)
    rope.rotate_(positions, q.transpose(1, 2) if heads_first else q)
    rotary.assert_rounded(q, expected)


@pytest.mark.parametrize(
    "name, engine, float8",
    [
        ("chunked", "vLLM", None),
        ("interleaved partial", "transformers", torch.float8_e4m3fn),
        ("adjacent partial", "SGLang", torch.float8_e5m2),
        ("odd tail", "channels apart", None),
    ],
)
def test_cache(name, engine, float8):
    case = cache.Case(CPU, name, engine, torch.float16, float8, n=4, heads=(27, 14))
    case.slots = torch.tensor([cache.ROWS - 1, -1, 2**32])
    case.check()


@pytest.mark.parametrize("float8", cache.FLOAT8)
def test_float8_rounding(float8):
    cache.check_float8_rounding(CPU, torch.float16, float8, step=32)  # ties too


def test_admission_writes(through_triton):
    target = torch.zeros(990, dtype=torch.int32)
    pieces = [(1, [5, -6]), (9, list(range(980)))]
    script = b"".join(struct.pack(f"=Qi{len(v)}i", target[at:].data_ptr(), 4 * len(v), *v) for at, v in pieces)
    writes.apply_script(torch.frombuffer(bytearray(script), dtype=torch.uint8))
    assert target.tolist() == [0, 5, -6, *[0] * 6, *range(980), 0]
    through_triton.calls += 1
