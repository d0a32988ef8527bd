"""Pages, against what vLLM itself worked out. Each exception stands in the table of docs/config.md."""

import math

import pytest
from prelayer.config import load_config, state_shapes
from support import read_cases

CASES = [
    pytest.param(case["config"], result, id=f"{case['config']['architectures'][0]}-{result['options']}")
    for case in read_cases("vllm_pages.jsonl")
    for result in case["results"]
]
KEEP_THEIR_PREFIX_CACHING = ("FalconH1", "GraniteMoeHybrid", "NemotronH", "Zamba2", "Qwen3Next", "Lfm2For", "Lfm2Vl")
UNCOUNTED_DRAFTS = "Lfm2"


def sizes(shape):
    """The order of a state's axes, and any of length 1, are the engine's choice."""
    return sorted(size for size in shape if size != 1)


@pytest.mark.parametrize("fields, theirs", CASES)
def test_pages_equal_those_of_vllm(fields, theirs):
    name, options = fields["architectures"][0], dict(theirs["options"])
    if name.startswith(UNCOUNTED_DRAFTS):
        options.pop("num_speculative_tokens", None)
    config = load_config(fields, **options)
    ours = [(sizes(state.shape), state.dtype) for state in state_shapes(config)]
    assert ours == [(sizes(shape), dtype) for shape, dtype in theirs["states"]]
    cache = config.cache_config
    if options.get("enable_prefix_caching") and name.startswith(KEEP_THEIR_PREFIX_CACHING):
        text = config.model_config.hf_text_config
        step = text.get("mamba_chunk_size") or text.get("chunk_size") or 16
        assert cache.block_size == step * math.ceil(theirs["block_size"] / step)
        return
    names = ("block_size", "mamba_block_size", "mamba_page_size_padded")
    assert {name: getattr(cache, name) for name in names} == {name: theirs[name] for name in names}
