"""Rotates DTensors on two gloo ranks, and compares values and gradients with the definition on whole tensors."""

import sys

import torch
import torch.distributed as dist
from prelayer import Rotary
from rotary.test_rotary import reference
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

BATCH, N = 2, 7  # the tokens do not divide evenly
FORMS = {
    "heads first": lambda x: x.transpose(1, 2),
    "tokens first": lambda x: x,
    "flat": lambda x: x.flatten(2),
    "no batch": lambda x: x.flatten(0, 1),
}
# The form, the placements of q and k, the heads of k, and whether the ranks must talk in the forward pass.
CASES = [
    ("heads first", Shard(1), Shard(1), 2, False),
    ("heads first", Shard(2), Shard(2), 2, False),
    ("tokens first", Shard(0), Shard(0), 2, False),
    ("tokens first", Shard(2), Replicate(), 1, False),
    ("flat", Shard(2), Shard(2), 2, False),
    ("flat", Shard(2), Shard(2), 1, True),  # half a head on each rank
    ("no batch", Shard(0), Shard(1), 2, False),
    ("tokens first", Partial(), Shard(3), 2, True),
]


def check(mesh, form, q_placement, k_placement, kv_heads, talks, compiled=False):
    rope, view = Rotary(16, sections=[2, 3, 3]), FORMS[form]
    positions = torch.randint(999, (3, BATCH, N))
    whole = [torch.randn(BATCH, N, heads, 16, requires_grad=True) for heads in (4, kv_heads)]
    norms = [torch.rand(16, requires_grad=True) for _ in "qk"]
    expected = [
        view(reference(rope, positions.flatten(1), x.flatten(0, 1), norm).view(x.shape)).float()
        for x, norm in zip(whole, norms, strict=True)
    ]
    gradients = torch.autograd.grad(sum(x.sin().sum() for x in expected), [*whole, *norms])

    def shard(x, placement):
        if placement.is_partial():
            return DTensor.from_local(x.detach() / 2, mesh, [placement]).requires_grad_()
        return distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()

    leaves = (
        shard(view(whole[0]), q_placement),
        shard(view(whole[1]), k_placement),
        norms[0],
        shard(norms[1], Replicate()),
    )
    call = torch.compile(rope, fullgraph=True, backend="aot_eager") if compiled else rope
    arguments = positions.flatten(1) if form == "no batch" else positions, *leaves[:2]
    got = call(*arguments, q_norm=leaves[2], k_norm=leaves[3])
    assert talks or [x.placements for x in got] == [(q_placement,), (k_placement,)]
    torch.testing.assert_close([x.full_tensor() for x in got], expected)
    ours = torch.autograd.grad(sum(x.full_tensor().sin().sum() for x in got), leaves)
    ours = [x.full_tensor() if isinstance(x, DTensor) else x for x in ours]
    torch.testing.assert_close(ours, [view(gradients[0]), view(gradients[1]), *gradients[2:]], rtol=1e-4, atol=1e-4)
    with CommDebugMode() as communication:
        rope(*arguments, q_norm=leaves[2], k_norm=leaves[3])
    assert bool(communication.get_total_counts()) == talks


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for case in CASES:
        check(mesh, *case)
    for case in CASES[:2]:
        check(mesh, *case, compiled=True)
    for call in (Rotary(16), Rotary(16).rotate_):
        try:
            call(torch.arange(2), distribute_tensor(torch.ones(4, 16), mesh, [Shard(0)]))
        except (TypeError, ValueError) as error:
            print(str(error).partition(",")[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
