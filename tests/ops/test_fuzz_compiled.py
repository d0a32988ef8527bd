"""Every in-place op, compiled against eager, in random programs of views. `make stress` runs many more."""

import pytest
import torch
from prelayer.ops import library
from prelayer.ops.schemas import written_by
from support import assert_same_bits
from support.programs import LARGE, Program, largest_allocation
from support.stress import sized

pytestmark = pytest.mark.compiles
CALLS = [(5, 0), (7, 2), (7, 1), (1, 1)]  # (tokens, layer)
SHARES = {"apply_rope_and_cache_": 12, "apply_rope_": 3}
PROGRAMS = [(op, seed) for op in filter(written_by, library.OPS) for seed in range(SHARES.get(op, 1) * sized(1, 20))]
FOUND = [("prepare_inputs", 16), ("apply_rope_and_cache_", 192)]  # by the long run
PROGRAMS += [each for each in FOUND if each not in PROGRAMS]


def compare(program, calls, repeats=1, measures=True, **options):
    compiled = torch.compile(program.forward, fullgraph=True, dynamic=program.dynamic, **options)
    for n, layer in calls:
        with torch.inference_mode(program.inference), torch.no_grad():
            ours = [views.buffer(n, program.device) for views in program.views]
            eager = [x.clone() for x in ours]
            arguments = program.arguments(ours, n, layer)
            for repeat in range(1 + repeats):
                call = lambda: compiled(*arguments)  # noqa: B023, E731
                got, largest = (
                    largest_allocation(call, program.device) if measures and repeat == repeats else (call(), 0)
                )
                expected = program.forward(*program.arguments(eager, n, layer))
                for mine, wanted in zip([*got, *ours], [*expected, *eager], strict=True):
                    assert_same_bits(mine, wanted)
            assert largest < LARGE + sum(x.nbytes for x in got)


@pytest.mark.parametrize("op, seed", PROGRAMS)
def test_compiled_equals_eager_and_copies_no_cache(device, op, seed):
    program = Program(op, seed, device)
    print(program)
    compare(program, CALLS)
    torch.compiler.reset()  # which leaves the caches on disk, now warm, to a run that starts at another layer
    compare(program, CALLS[2::-2])


@pytest.mark.parametrize("op, seed", PROGRAMS[::3])
def test_other_backends_are_right_too(device, op, seed):
    program = Program(op, -1 - seed, device)
    print(program)
    compare(program, CALLS, 0, False, backend=["aot_eager", "eager"][seed % 4 == 3])


@pytest.mark.gpu
@pytest.mark.parametrize("op, seed", PROGRAMS)
def test_under_cuda_graphs(op, seed):
    program = Program(op, seed, torch.device("cuda"))
    print(program)
    compare(program, CALLS[:3], 3, mode="reduce-overhead")  # a warm-up, a recording, and two replays
