"""Hypothesis strategies for prompts and tensors."""

import torch
from hypothesis import strategies as st


@st.composite
def dense_positions(draw, num_dims):
    """Text, grids with any steps, and noise, one after another."""
    axes = st.lists(st.integers(-3, 3), min_size=num_dims, max_size=num_dims).map(lambda v: torch.tensor(v)[:, None])
    pieces, cursor = [torch.zeros(num_dims, 0, dtype=torch.int64)], 0
    for kind in draw(st.lists(st.sampled_from(["text", "grid", "noise"]), max_size=5)):
        if kind == "grid":
            width = draw(st.integers(1, 5))
            k = torch.arange(width * draw(st.integers(1, 4)))
            piece = draw(axes) + k // width * draw(axes) + k % width * draw(axes)
        elif kind == "noise":
            piece = torch.cat([draw(axes) * 1000 for _ in range(draw(st.integers(1, 4)))], dim=1)
        else:
            piece = torch.arange(draw(st.integers(1, 9))).expand(num_dims, -1)
        pieces.append(piece + cursor)
        cursor = int(pieces[-1].max()) + 1
    return torch.cat(pieces, dim=1)


def arranged(tensor, style):
    """The same values in other memory."""
    if style == "plain":
        return tensor.clone()
    if style == "transposed" and tensor.dim() == 2:
        return tensor.T.contiguous().T
    *outer, width = tensor.shape
    if style == "unaligned":
        return tensor.new_zeros(*outer, width + 3)[..., 1 : width + 1].copy_(tensor)
    if style == "padded":
        return tensor.new_zeros(*outer, width + 8)[..., :width].copy_(tensor)
    return tensor.new_zeros(*outer, width * 2)[..., ::2].copy_(tensor)


styles = st.sampled_from(["plain", "plain", "padded", "unaligned", "transposed", "every other"])
