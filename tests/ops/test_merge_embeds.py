import pytest
import torch
from prelayer import merge_embeds
from support import DTYPES, assert_same_bits

pytestmark = pytest.mark.one_way  # it has no direct call


def arguments(device, n=7, index=(5, 0, 3), dtype=torch.float32, index_dtype=torch.int64):
    """All three are strided views."""
    embeds = torch.randn(6, n, device=device).to(dtype).T.requires_grad_()
    rows = torch.randn(len(index), 12, device=device).to(dtype)[:, ::2].requires_grad_()
    return embeds, rows, torch.tensor(index, dtype=index_dtype, device=device).repeat_interleave(2)[::2]


def with_gradients(function, embeds, rows, index):
    merged = function(embeds, rows, index)
    weights = torch.arange(merged.numel(), device=merged.device).view(merged.shape).to(merged.dtype)
    return merged.detach(), *torch.autograd.grad(merged, (embeds, rows), weights)


def reference(embeds, rows, index):
    return embeds.index_copy(0, index.long(), rows)


@pytest.mark.parametrize("n, index", [(7, (5, 0, 3)), (3, (2, 1, 0)), (4, ()), (0, ())])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_values_and_gradients(device, n, index, dtype, index_dtype):
    inputs = arguments(device, n, index, dtype, index_dtype)
    before = inputs[0].detach().clone()
    for got, expected in zip(with_gradients(merge_embeds, *inputs), with_gradients(reference, *inputs), strict=True):
        assert_same_bits(got, expected)
    assert torch.equal(inputs[0], before)


def test_opcheck_and_second_gradients(device):
    torch.library.opcheck(torch.ops.prelayer.merge_embeds.default, arguments(device))
    assert torch.autograd.gradgradcheck(merge_embeds, arguments(device, dtype=torch.float64))


@pytest.mark.compiles
def test_one_graph_serves_all_sizes(device):
    compiled = torch.compile(merge_embeds, fullgraph=True, dynamic=True)
    for n, index in ((7, (5, 0, 3)), (9, (8, 1, 2, 4))):
        inputs = arguments(device, n, index)
        torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(reference, *inputs))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_export():
    class Merge(torch.nn.Module):
        def forward(self, embeds, rows, index):
            return merge_embeds(embeds, rows, index)

    inputs = arguments("cpu")
    assert torch.equal(torch.export.export(Merge(), inputs).module()(*inputs), reference(*inputs))


@pytest.mark.parametrize(
    "index, words",
    [((0, 7), r"index\[1\] is 7.*7 rows"), ((-1, 2), r"index\[0\] is -1"), ((4, 1, 4), r"index\[0\] is 4.*repeats")],
)
def test_a_bad_index_raises_on_a_cpu(index, words):
    with pytest.raises(IndexError, match=words):
        merge_embeds(*arguments("cpu", index=index))


@pytest.mark.gpu
def test_a_gpu_drops_bad_rows_and_never_waits():
    inputs = arguments("cuda", index=(2**40, 4, -1, 7, 4, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = with_gradients(merge_embeds, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, with_gradients(lambda e, r, i: reference(e, r[4:], i[4:]), *inputs))


@pytest.mark.parametrize(
    "position, value, error, words",
    [
        (0, torch.ones(1, 7, 6), ValueError, r"embeds.*\[1, 7, 6\]"),
        (1, torch.ones(2, 6), ValueError, r"rows.*\[3, 6\].*\[2, 6\]"),
        (1, torch.ones(3, 5), ValueError, r"rows.*\[3, 5\]"),
        (1, torch.ones(3, 6).half(), TypeError, "rows.*float16"),
        (1, torch.ones(3, 6, device="meta"), ValueError, "rows.*meta"),
        (2, torch.ones(3, dtype=torch.bool), ValueError, "index.*bool"),
        (2, [0, 1, 2], TypeError, r"index.*\[0, 1, 2\]"),
    ],
)
def test_bad_arguments(position, value, error, words):
    inputs = list(arguments("cpu"))
    inputs[position] = value
    with pytest.raises(error, match=words):
        merge_embeds(*inputs)
