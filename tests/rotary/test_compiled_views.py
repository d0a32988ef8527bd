"""Compiled writes to views that overlap, which torch alone would send to the offsets of the first call."""

import pytest
import torch
from prelayer import Rotary
from support import assert_same_bits
from torch._dynamo.testing import CompileCounterWithBackend

pytestmark = pytest.mark.compiles


def packed(layer):
    return layer.transpose(1, 2).split(16, dim=-1)


def shifted(layer):
    rows = layer.view(-1, 2, 16)
    return rows[:-8], rows[8:]


def store(call, pool, layer, views, n=3):
    torch.manual_seed(layer)
    q, k, v = (torch.randn(n, heads, 16, device=pool.device) for heads in (4, 2, 2))
    index = torch.arange(n, device=pool.device)
    call(index, q, k, v, *views(pool[layer]), index, heads_first=False)


@pytest.mark.parametrize("views", [packed, shifted])
@pytest.mark.parametrize("forgets", [False, True], ids=["guards", "the cache on disk"])
@torch.no_grad()
def test_each_layer_of_a_pool_gets_its_own_rows(device, views, forgets):
    rope, (pool, expected) = Rotary(16, device=device), (torch.zeros(3, 4, 2, 8, 32, device=device) for _ in "ab")
    torch.compiler.reset()
    compiled = torch.compile(rope.rotate_and_cache_, fullgraph=True)
    for layer in (0, 2, 1):
        if forgets:
            torch.compiler.reset()
        store(compiled, pool, layer, views)
        store(rope.rotate_and_cache_, expected, layer, views)
    assert expected.flatten(1).any(1).all()
    assert_same_bits(pool, expected)


@torch.no_grad()
def test_q_and_k_of_each_chunk_of_one_qkv(device):
    rope, qkv = Rotary(16, device=device), torch.randn(3, 5, 8, 16, device=device)
    expected, positions = qkv.clone(), torch.arange(1, 6, device=device)
    torch.compiler.reset()
    for call, chunks in ((torch.compile(rope.rotate_, fullgraph=True), qkv), (rope.rotate_, expected)):
        for chunk in chunks:
            call(positions, chunk[:, :4], chunk[:, 4:6])
    assert_same_bits(qkv, expected)


@pytest.mark.parametrize("arrangement", ["a buffer for each layer", "views that lie apart"])
@torch.no_grad()
def test_layers_that_torch_tells_apart_share_a_graph(device, arrangement):
    rope, counter = Rotary(16, device=device), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(rope.rotate_and_cache_, fullgraph=True, backend=counter)
    pool = torch.zeros(3, 2, 8, 2, 16, device=device)
    for layer in range(3):
        if arrangement == "views that lie apart":
            store(compiled, pool, layer, torch.unbind)
        else:
            own = torch.zeros(1, 4, 2, 8, 32, device=device)
            store(compiled, own, 0, packed)
            pool[layer] = own.any()
    assert pool.flatten(2).any(2).all()
    assert counter.frame_count == 1
