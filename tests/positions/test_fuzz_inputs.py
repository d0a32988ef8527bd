"""Damaged processor outputs, masks, dense positions and pickles. `make sanitize` runs these too."""

import pickle

import numpy as np
import pytest
import torch
from prelayer import InputState, Layout, Media, PromptEmbedsState, build_layout, place_media, position_ids
from support import P, batch_of, input_batch, new_request, read_cases
from support.fuzzing import JSON_VALUES, fuzz, spoilt

CASES = [case for case in read_cases("positions.jsonl") if np.size(case["input_ids"]) < 400]
VALUES = [
    *JSON_VALUES,
    *(b"ab", 1j, {1}, range(3), np.zeros((2, 0)), np.array(["a"]), np.array([None]), np.uint64(2**63), np.float16(2)),
    *(torch.tensor(2), torch.ones(2, 2, 2), torch.ones(3, device="meta"), torch.eye(3).to_sparse(), torch.ones(0, 3)),
    torch.ones(3, dtype=torch.complex64),
]
OUTPUTS = ["attention_mask", "cu_seqlens", "images_per_sample", "audio_seqlens", "feature_attention_mask"]
OUTPUTS += ["second_per_grid_ts", "video_grid_thw", "mm_token_type_ids", "downsample_mode", "use_audio_in_video"]
FIELDS = ["text_config", "thinker_config", "tokens_per_second", "seconds_per_chunk", "position_id_per_seconds"]
MAX_SERVED = 100_000


def call_of(case):
    skipped = ("name", "model_type", "config", "positions", "delta", "deltas")
    return {"model_type": case["model_type"], **case["config"]}, {k: v for k, v in case.items() if k not in skipped}


def as_array(rng, value):
    """Half of what can be a tensor or an array becomes one."""
    try:
        return rng.choice([torch.tensor, np.array])(value) if type(value) is list and rng.random() < 0.5 else value
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return value


def use(layout):
    """Whatever was accepted must read alike on the host and in a step, and survive every edit."""
    first, count = max(layout.num_tokens - 300, 0), 320
    expected = layout.dense(first, first + count)
    state = InputState(torch.zeros(1, 1), 4, count, layout.num_dims, position_dtype=layout.dtype, check_media=False)
    state.add_request(1, layout)
    positions = state.prepare(torch.zeros(count, dtype=torch.int32), *batch_of([(1, first, count)], "cpu"))[1]
    assert torch.equal(positions, expected)
    try:
        again = pickle.loads(pickle.dumps(layout))
    except ValueError as error:
        raise AssertionError(f"a layout that was accepted does not survive pickling: {error}") from error
    assert again == layout
    if layout.num_placed < MAX_SERVED:
        assert torch.equal(layout.truncated().dense(), layout.dense().long())
        assert layout.after_text(3).num_tokens == layout.num_tokens + 3


@pytest.mark.parametrize("part", ["config", "outputs"])
def test_processor_outputs(part):
    def attempt(rng):
        config, outputs = call_of(rng.choice(CASES))
        if part == "config":
            config = spoilt_config(rng, config)
        else:
            outputs = {"input_ids": None, **as_fields(spoilt(rng, outputs, values=VALUES, keys=OUTPUTS))}
        outputs = {name: as_array(rng, value) for name, value in outputs.items()}
        if rng.random() < 0.5:
            use(build_layout(config, **outputs))
        else:
            assert position_ids(config, **outputs, strict=rng.random() < 0.5)[0].isfinite().all()

    fuzz(attempt, 1500)


def spoilt_config(rng, config):
    """Never a string, which would be a path or a hub id."""
    return as_fields(spoilt(rng, config, keys=FIELDS))


def as_fields(value):
    return value if isinstance(value, dict) else {}


def test_media():
    def attempt(rng):
        model_type = rng.choice(["qwen2_vl", "qwen2_5_vl", "ernie4_5_vl_moe", "hy_v4_vl", "qwen3_vl"])
        given = [90, ("image", 2, [1, 4, 6], 1.0, None), ("video", 20, [2, 4, 4], 0.5, None)]
        i = rng.randrange(3)
        given[i] = spoilt(rng, given[i], values=VALUES)
        media = [Media(*item) if type(item) is tuple and 3 <= len(item) <= 5 else item for item in given[1:]]
        use(place_media({"model_type": model_type}, given[0], media))

    fuzz(attempt, 1000)


def test_dense_positions():
    def attempt(rng):
        positions, delta = (P + rng.choice([0, 0.5])).tolist(), rng.choice([None, -3, spoilt(rng, -3, values=VALUES)])
        use(Layout.from_dense(as_array(rng, spoilt(rng, positions, values=VALUES)), delta))

    fuzz(attempt, 1000)


def test_masks_of_prompt_embeds():
    state, batch = PromptEmbedsState(4, 1, torch.float32, "cpu"), batch_of([(1, 0, 5)], "cpu")

    def attempt(rng):
        mask, embeds = as_array(rng, spoilt(rng, [True, False, False, 1, 0], values=VALUES)), torch.zeros(5, 1)
        state.add_request(1, new_request("a", torch.ones(5, 1), mask))
        state.apply(input_batch(batch), batch.num_computed_tokens, embeds)
        assert embeds.flatten().tolist() == [not kept for kept in ([0] * 5 if mask is None else mask)]

    fuzz(attempt, 500)


def test_pickled_layouts():
    prompts = [call_of(case) for case in CASES if np.ndim(case["input_ids"]) == 1]
    layouts = [build_layout(config, **outputs) for config, outputs in prompts]
    layouts += [Layout.from_dense(torch.randint(99, (2, 9)) + fraction) for fraction in (0, 0.25)] * 10

    def attempt(rng):
        rebuild, (version, *fields) = rng.choice(layouts).__reduce__()
        i = rng.choice([3, 3, len(fields) - 1, rng.randrange(len(fields))])
        fields[i] = spoilt(rng, fields[i])
        use(rebuild(version, *(fields if rng.random() < 0.98 else fields[:-1])))

    fuzz(attempt, 3000)
