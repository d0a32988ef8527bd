"""draw: samples a token from rows of scores, under temperature, top_k, top_p and min_p, in transformers' order.

Equal scores are kept or cut together. On a GPU it is a Triton kernel under either backend. On a CPU it is plain torch.
"""

import importlib

import torch
from torch import Tensor

from prelayer.ops.defining import check_tensor, define

_NAME = "prelayer::draw"
draw = define(_NAME, "(Tensor scores, Tensor rows, Tensor settings) -> Tensor")


def _check(scores: Tensor, rows: Tensor, settings: Tensor) -> None:
    if scores.dim() != 2 or not scores.size(1) or not scores.is_floating_point():
        raise ValueError(f"scores must be floats of [batch, vocabulary], got {scores.dtype} {list(scores.shape)}")
    check_tensor("rows", rows, torch.int64, [rows.numel()], scores.device)
    check_tensor("settings", settings, torch.float64, [rows.numel(), 5], scores.device)


@torch.library.register_fake(_NAME)
def _(scores: Tensor, rows: Tensor, settings: Tensor) -> Tensor:
    _check(scores, rows, settings)
    return rows.new_empty(rows.shape)


@torch.library.impl(_NAME, ["cpu", "cuda"])
def _(scores: Tensor, rows: Tensor, settings: Tensor) -> Tensor:
    """[batch, vocabulary], [n] and [n, 5] to [n].

    The settings are temperature, top_k (0 for none), top_p, min_p, and a uniform number in (0, 1]. The token is the
    first at which the kept tokens' cumulative probability reaches that number.
    """
    _check(scores, rows, settings)
    if scores.is_cuda and len(rows):
        scores = scores if scores.stride(1) == 1 else scores.contiguous()
        out: Tensor = importlib.import_module("prelayer.ops.triton.draw").draw(
            scores, rows.contiguous(), settings.contiguous()
        )
        return out
    return draw_in_torch(scores, rows, settings, needs_sort(settings))


def needs_sort(settings: Tensor) -> bool:
    """Whether any row has a top_k or a top_p. Give it settings on the host, or it is a host-device sync."""
    return bool(((settings[:, 1] > 0) | (settings[:, 2] < 1)).any())


def draw_in_torch(scores: Tensor, rows: Tensor, settings: Tensor, is_cut: bool) -> Tensor:
    """`is_cut` is what `needs_sort` says of the settings."""
    temperature, top_k, top_p, min_p, chance = settings.split(1, dim=1)
    scores = scores[rows].float()
    weights = ((scores - scores.amax(1, keepdim=True)) / temperature.float()).exp_()
    if is_cut:
        ordered, order = scores.sort(dim=1, descending=True)
        last = torch.where(top_k > 0, top_k, scores.size(1)).clamp(max=scores.size(1)).long() - 1
        sums = (
            weights.gather(1, order).masked_fill_(ordered < ordered.gather(1, last), 0).cumsum(1, dtype=torch.float64)
        )
        weights.masked_fill_(scores < ordered.gather(1, _reaching(sums, top_p)), 0)
    return _reaching(weights.masked_fill_(weights < min_p.float(), 0).cumsum(1, dtype=torch.float64), chance)[:, 0]


def _reaching(sums: Tensor, share: Tensor) -> Tensor:
    return torch.searchsorted(sums, share * sums[:, -1:]).clamp(max=sums.size(1) - 1)
