"""The fakes of the ops that take a batch, and the form of the step that an exported program holds."""

from typing import Any

import torch
from torch import Tensor

from prelayer._torch import check_value
from prelayer.ops import library
from prelayer.ops.derivatives import register_in_place
from prelayer.ops.direct import fastest
from prelayer.ops.fakes import check_indices, check_rank, register_fake
from prelayer.ops.schemas import arguments_of

_MATRICES = {"embeds", "positions", "row_table", "position_table", "embedding_weight", "prefill_positions"}
_prepare_inputs = fastest("prepare_inputs")


def _fake(**arguments: Any) -> None:
    """The ops return nothing, so this only catches bad shapes."""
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


def _outputs(
    row_table: Tensor, position_table: Tensor, weight: Tensor, ids: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    num_dims, position_dtype = rest[3:5]
    return weight.new_empty(ids.size(0), weight.size(1)), ids.new_empty(num_dims, ids.size(0), dtype=position_dtype)


@torch.library.custom_op(
    "prelayer::new_inputs",
    mutates_args=(),
    schema="(Tensor row_table, Tensor position_table, Tensor embedding_weight, Tensor input_ids, Tensor idx_mapping, "
    "Tensor query_start_loc, Tensor num_computed_tokens, int num_dims, ScalarType position_dtype, float embed_scale, "
    "int vocab_start, int vocab_stop, bool write_rows, bool per_token) -> (Tensor, Tensor)",
)
def new_inputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    """prepare_inputs into new tensors. torch.export takes a state's tensors for constants, which no op may write."""
    outputs = _outputs(*arguments)
    _prepare_inputs(*outputs, *arguments[:7], *arguments[9:])
    return outputs


new_inputs.register_fake(_outputs)
for _name in library.OPS:
    if "idx_mapping" in arguments_of(_name):
        register_fake(_name, _fake)
        register_in_place(_name)
