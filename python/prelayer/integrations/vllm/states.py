"""The drop-in states, fitted to what vLLM's runners call."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelayer._checks import whole
from prelayer._torch import current_stream_handle, outside_graphs
from prelayer.positions.layout import Layout
from prelayer.state.admission import Admission
from prelayer.state.place import Place
from prelayer.state.prompt_embeds import PromptEmbedsState
from prelayer.state.rope_state import RopeState, SupportsMRoPE

_INT32 = struct.Struct("=i")


class CpuRopeState(RopeState):
    """For the standalone CPU runner, whose `prepare_positions` is the public one."""

    @outside_graphs
    def init_prefill_positions(
        self,
        req_idx: int,
        model: SupportsMRoPE,
        prefill_token_ids: Sequence[int],
        mm_features: Any,
        position_delta: int | None = None,
    ) -> None:
        """Takes as many positions as the model gives: under video pruning, they outnumber the prompt's tokens.

        `position_delta` comes from the instance that prefilled a prompt, and counts only if the media stayed there.
        """
        slot = self._layouts.checked_slot("req_idx", req_idx)
        positions, delta = model.get_mrope_input_positions(prefill_token_ids, mm_features)
        dense = positions.dense() if isinstance(positions, Layout) else positions
        if position_delta is not None and not mm_features:
            delta = whole("position_delta", position_delta)
            dense = (dense + delta).clamp(min=0)
        self._set(slot, Layout.from_dense(dense[: self.num_dims, : self.max_model_len], delta))


class _Deltas(NamedTuple):
    gpu: Tensor  # int32 [max_num_reqs]


class GpuRopeState(CpuRopeState):
    """For the GPU runner, and for the CPU runner that shares its code through Triton."""

    def __init__(
        self, num_dims: int, max_num_reqs: int, max_num_tokens: int, max_model_len: int, device: torch.device | str
    ) -> None:
        super().__init__(num_dims, max_num_reqs, max_num_tokens, max_model_len, device)
        # A speculator's kernel reads these by address, with no stride, so a view of the table will not do.
        self._deltas = _Deltas(self._place.buffer(self.max_num_reqs, dtype=torch.int32))

    @property
    def prefill_delta(self) -> _Deltas:  # type: ignore[override]
        return self._deltas

    def get_prefill_delta(self, req_idx: int) -> int:
        return int(self._layouts.layout(self._layouts.checked_slot("req_idx", req_idx)).delta)

    def apply_staged_writes(self) -> None:
        """There is nothing to do: admission writes through."""

    def prepare_positions(
        self, idx_mapping: Tensor, query_start_loc: Tensor, prefill_lens: Tensor, input_positions: Tensor
    ) -> None:
        """`input_positions` is each token's index in its request. `query_start_loc` may be padded."""
        if query_start_loc.numel() > idx_mapping.numel() + 1:
            query_start_loc = query_start_loc[: idx_mapping.numel() + 1]
        self._prepare(idx_mapping, query_start_loc, prefill_lens, input_positions, per_token=True)

    def _set(self, slot: int, layout: Layout) -> None:
        _follow_stream(self._place)
        admission = Admission(self._place)
        self._layouts.set(admission, slot, layout)
        admission.write(self._deltas.gpu.data_ptr() + _INT32.size * slot, _INT32.pack(int(layout.delta)))
        admission.commit()


class RunnerPromptEmbedsState(PromptEmbedsState):
    def add_request(self, req_index: int, new_req_data: Any) -> None:
        _follow_stream(self._place)
        super().add_request(req_index, new_req_data)

    def remove_request(self, req_id: Any) -> None:
        _follow_stream(self._place)
        super().remove_request(req_id)

    def apply(self, input_batch: Any, num_computed_tokens: Tensor, inputs_embeds: Tensor) -> None:
        """The runner calls this outside its graphs, so a step with no rows to write needs no launch."""
        if self._slot_of:
            super().apply(input_batch, num_computed_tokens, inputs_embeds)


def _follow_stream(place: Place) -> None:
    """The runner admits on the stream of its steps, which need not be the one on which it built the model."""
    if place.stream is not None and current_stream_handle(place.device.index) != place.stream.cuda_stream:
        current = torch.cuda.current_stream(place.device)
        current.wait_stream(place.stream)
        place.stream = current
