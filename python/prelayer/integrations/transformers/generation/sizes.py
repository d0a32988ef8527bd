"""Defaults that fit the device, and a KV cache that fits the job."""

import math
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from prelayer.integrations.transformers.generation import pager as paging
from prelayer.integrations.transformers.generation.probe import Traits
from prelayer.integrations.transformers.generation.requests import Options
from prelayer.integrations.transformers.generation.runner import MAX_RUNNING
from prelayer.ops import attention as kernels

# A cache is zeroed when it is made. On a CPU that takes time, and more running requests gain nothing.
_USUAL_MOST = {"cpu": 2**15, "cuda": 2**20}
_ACTIVATION_ROWS = 96  # what a token takes at the peaks of a step and of a tower, in rows of the hidden size
_ROOMY = 2**35  # free bytes with which a GPU takes larger steps, whose launches cost less for each token


class Sizes:
    def __init__(self, model: Any, traits: Traits, options: Options) -> None:
        weight = model.get_input_embeddings().weight
        free = _free_bytes(weight.device)
        usual = 1024 if weight.is_cpu else 4096 if free < _ROOMY else 16384
        self.max_batch_tokens = options.max_batch_tokens or usual
        self.page_size = options.page_size or 16
        if options.page_size is None and weight.is_cuda:
            self.page_size = kernels.FLASH_ATTN_PAGE if kernels.runs_flash(weight) and kernels.flash_attn() else 64

        layers = traits.layers.cached
        token_bytes = weight.element_size() * sum(math.prod(shape) for layer in layers for shape in layer[:2])
        activations = self.max_batch_tokens * _ACTIVATION_ROWS * weight[0].nbytes
        room = int(max(0.8 * free - activations, 0.25 * free)) // max(token_bytes, 1)
        self.most_tokens = options.max_cache_tokens or room  # the longest request that can be served
        self._usual_most = options.max_cache_tokens or min(
            room // (2 if weight.is_cpu else 1), _USUAL_MOST[weight.device.type]
        )

    def cache_tokens(self, lengths: Sequence[int], num_unseen: int) -> int:
        """For requests of these lengths, and for more like them, with room for them to be longer."""
        paged = [-(-length // self.page_size) * self.page_size for length in lengths]
        mean = sum(paged) / len(paged)
        wanted = mean * min(len(paged) + 1.5 * num_unseen, 1.5 * MAX_RUNNING) / (1 - 2 * paging.SAFETY_MARGIN)
        return max(min(int(wanted), self._usual_most), *(n for n in lengths if n <= self.most_tokens), 1)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
