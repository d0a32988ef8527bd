"""Keeps a soft prompt's placeholder ids out of `repetition_penalty`, which under PEFT sees only the real prompt.

The front end marks a request whose prompt has that id only as a placeholder. The worker then clears the id's bit in
vLLM's mask of the prompt's tokens.
"""

from collections.abc import Sequence
from typing import Any

from prelayer.integrations.vllm.embeds import PLACEHOLDER_ID
from prelayer.integrations.vllm.on_import import when_imported

SERVING = "PRELAYER_SERVES_SOFT_PROMPTS"  # `prelayer serve` sets it for the engine's processes

_MARK = "prelayer_only_placeholders"
_WORD, _BIT = divmod(PLACEHOLDER_ID, 32)


def marked(params: Any, token_ids: Sequence[int]) -> Any:
    """The sampling parameters for a prompt of a soft prompt and these ids."""
    if params.repetition_penalty == 1 or PLACEHOLDER_ID in token_ids:
        return params
    params = params.clone()
    params.extra_args = {**(params.extra_args or {}), _MARK: True}
    return params


def spare_placeholders() -> None:
    """Takes effect as the worker imports its sampler."""
    when_imported("vllm.v1.worker.gpu.sample.penalties", _replace)


def _replace(module: Any) -> None:
    if hasattr(module.PenaltiesState, "by_prelayer"):
        return

    class PrelayerPenaltiesState(module.PenaltiesState):  # type: ignore[misc]
        by_prelayer = True

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._marked_slots: set[int] = set()  # of those that were filled since the last step

        def add_request(self, req_idx: int, sampling_params: Any) -> Any:
            if _MARK in (sampling_params.extra_args or ()):
                self._marked_slots.add(req_idx)
            else:
                self._marked_slots.discard(req_idx)
            return super().add_request(req_idx, sampling_params)

        def apply_staged_writes(self) -> None:
            super().apply_staged_writes()
            for slot in self._marked_slots:
                self.prompt_bin_mask[slot, _WORD].bitwise_and_(~(1 << _BIT))
            self._marked_slots.clear()

    module.PenaltiesState = PrelayerPenaltiesState
