"""Runs a recurrent layer's own code on a ragged step: all decodes as one batch, and then each chunk of a prompt.

A *mixer* is the module that asks the cache for a conv or recurrent state. A state of zeros is the same as none.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from prelayer.engine.cache.specs import StateKey
from prelayer.engine.metadata import StepMetadata


class StepStates:
    def __init__(self, pools: Mapping[StateKey, Tensor], step: StepMetadata) -> None:
        self.pools, self.step = pools, step
        for pool in pools.values() if pools and len(step["fresh_slots"]) else ():
            pool.index_fill_(0, step["fresh_slots"], 0)

    def run(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """`hidden` is [1, tokens, width]."""
        count, slots, parts = self.step.num_decodes, self.step["state_slots"], []
        if count:
            parts.append(self._run(forward, hidden[0, :count, None], slots[:count]).transpose(0, 1))
        for row, tokens in enumerate(self.step.prefills, start=count):
            parts.append(self._run(forward, hidden[:, tokens], slots[row : row + 1]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _run(self, forward: Callable[..., Tensor], hidden: Tensor, slots: Tensor) -> Tensor:
        out = forward(hidden, cache=(cache := StateCache(self.pools, slots)))
        for key, state in cache.states.items():
            self.pools[key].index_copy_(0, slots, state.to(self.pools[key].dtype))
        return out


class StateCache:
    """The methods of transformers' Cache that mixers call, over copies of some slots."""

    def __init__(self, pools: Mapping[StateKey, Tensor], slots: Tensor) -> None:
        self._pools, self._slots = pools, slots
        self.states: dict[StateKey, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._state(("conv", layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._state(("recurrent", layer_idx, state_idx))

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **_: object) -> Tensor:
        """Returns the new inputs behind the kept ones."""
        kept = self.get_conv_state(layer_idx, state_idx)
        inputs = torch.cat([kept, conv_states], -1)
        self.states["conv", layer_idx, state_idx] = inputs[..., -kept.size(-1) :]
        return inputs

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: object
    ) -> Tensor:
        self.states["recurrent", layer_idx, state_idx] = recurrent_states
        return recurrent_states

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return True

    def is_recording_past(self, *_: object) -> bool:
        return False

    def get_recurrent_states_to_keep(self, *_: object) -> int:
        return 0

    def increase_count(self, *_: object) -> None:
        """The scheduler counts tokens."""

    def _state(self, key: StateKey) -> Tensor:
        if key not in self.states:
            self.states[key] = self._pools[key].index_select(0, self._slots)
        return self.states[key]
