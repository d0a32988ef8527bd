"""The fake of the ops that take a batch. They return nothing, so it only catches bad shapes while tracing."""

from typing import Any

from torch import Tensor

from prelayer._torch import check_value
from prelayer.ops import library
from prelayer.ops.derivatives import register_in_place
from prelayer.ops.fakes import check_indices, check_rank, defaults_of, register_fake

_MATRICES = {"embeds", "positions", "row_table", "position_table", "embedding_weight", "prefill_positions"}


def _fake(**arguments: Any) -> None:
    # The token count is left to the kernel: a bound on it here would become a guard of the graph.
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    out, slots, starts = next(iter(tensors.values())), tensors["idx_mapping"], tensors["query_start_loc"]
    check_rank(out, 2, **{name: tensor for name, tensor in tensors.items() if name in _MATRICES})
    check_indices(out, **{name: tensor for name, tensor in tensors.items() if name not in _MATRICES})
    check_value(
        starts.size(0) == slots.size(0) + 1,
        lambda: f"query_start_loc has {starts.size(0)} entries for {slots.size(0)} requests",
    )
    if (weight := tensors.get("embedding_weight")) is not None:
        if weight.dtype != out.dtype:
            raise ValueError(f"embedding_weight has dtype {weight.dtype}, but embeds has {out.dtype}")
        check_value(
            weight.size(1) == out.size(1),
            lambda: f"embedding_weight has width {weight.size(1)}, but embeds has {out.size(1)}",
        )


for _name in library.OPS:
    if "idx_mapping" in defaults_of(_name):
        register_fake(_name, _fake)
        register_in_place(_name)
