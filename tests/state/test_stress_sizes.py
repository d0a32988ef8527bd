"""Tensors past 2^31 elements, and prompts and batches far past the usual. benchmarks/scaling.py has their times."""

import random
import tracemalloc

import pytest
import torch
from prelayer import (
    BatchError,
    InputState,
    Layout,
    Media,
    PromptEmbedsState,
    RopeState,
    Rotary,
    build_layout,
    merge_embeds,
    place_media,
    position_ids,
)
from support import FixedModel, admit, batch_of, input_batch, new_request
from support.stress import DTYPE, Memory, is_gpu, require_memory, sized

HIDDEN, PERIOD = 4096, 1021  # a prime, so that an offset that wraps lands on other values
NUM_ROWS = PERIOD * sized(2, 2**31 // HIDDEN // PERIOD + 2)
NUM_BYTES = NUM_ROWS * HIDDEN * DTYPE.itemsize
NUM_SLOTS, NUM_TOKENS, NUM_IMAGES = sized((2048, 2**14, 300), (65_536, 2**20, 10_000))
QWEN, IMAGE_ID = {"model_type": "qwen2_vl"}, 151655


def randn(device, *shape):
    return torch.randn(shape, device=device).to(DTYPE)


def assert_periodic(rows, period):
    """In parts, which need little memory."""
    parts = rows.view(-1, *period.shape).split(32)
    assert [i for i, part in enumerate(parts) if not torch.equal(part, period.expand_as(part))] == []


@pytest.fixture
def period(device):
    require_memory(device, NUM_BYTES)
    yield randn(device, PERIOD, HIDDEN)
    if is_gpu(device):
        torch.cuda.empty_cache()


def test_a_huge_embedding_table(device, period):
    weight = period.repeat(NUM_ROWS // PERIOD, 1)
    ids = torch.cat([torch.arange(NUM_ROWS - 2000, NUM_ROWS), torch.randint(NUM_ROWS, (2000,))]).to(device)
    state = InputState(weight, 4, len(ids))
    for count, dtype in [(len(ids), torch.int32), (len(ids), torch.int64), (100, torch.int32)]:
        some = ids[1900:2000] if count == 100 else ids
        embeds, _ = state.prepare(some.to(dtype), *batch_of([(1, 0, count)], device))
        assert torch.equal(embeds, period[some % PERIOD])
    state.check()


def test_a_huge_output(device, period):
    state, overlay = InputState(period, 4, NUM_ROWS), PromptEmbedsState(4, HIDDEN, DTYPE, device)
    index = torch.arange(NUM_ROWS, device=device)
    batch = batch_of([(1, 0, NUM_ROWS - PERIOD), (2, NUM_ROWS - PERIOD, PERIOD)], device)
    embeds, positions = state.prepare(index % PERIOD, *batch)
    assert_periodic(embeds, period)
    assert torch.equal(positions[0], index)

    overlay.add_request(2, new_request("last", -period))
    batch.num_computed_tokens.zero_()
    overlay.apply(input_batch(batch), batch.num_computed_tokens, embeds)
    assert_periodic(embeds[:-PERIOD], period)
    assert torch.equal(embeds[-PERIOD:], -period)
    state.check(), overlay.check()


def test_a_huge_row_span(device, period):
    rows = period.repeat(NUM_ROWS // PERIOD, 1)
    state, overlay = InputState(torch.zeros_like(period), 4, 2048), PromptEmbedsState(4, HIDDEN, DTYPE, device)
    state.add_request(1, rows=[(0, rows)])
    mask = torch.zeros(NUM_ROWS, dtype=torch.bool)
    mask[-10] = True  # the next span starts past 2^31 elements
    overlay.add_request(1, new_request("a", rows, mask))
    for first, count in [(0, 2000), (NUM_ROWS - 2000, 2000), (NUM_ROWS - 100, 100)]:
        batch, ids = batch_of([(1, first, count)], device), torch.zeros(count, dtype=torch.int32, device=device)
        expected = period[torch.arange(first, first + count, device=device) % PERIOD]
        assert torch.equal(state.prepare(ids, *batch)[0], expected)
        overlaid = torch.zeros_like(expected)
        overlay.apply(input_batch(batch), batch.num_computed_tokens, overlaid)
        expected[mask[first : first + count].to(device)] = 0
        assert torch.equal(overlaid, expected)
    state.check(), overlay.check()


def test_a_huge_merge(device, period):
    require_memory(device, 2 * NUM_BYTES)
    index = torch.arange(NUM_ROWS - PERIOD, NUM_ROWS, device=device)
    merged = merge_embeds(period.repeat(NUM_ROWS // PERIOD, 1), -period, index)
    assert_periodic(merged[:-PERIOD], period)
    assert torch.equal(merged[-PERIOD:], -period)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_huge_q(device, period, in_place):
    require_memory(device, NUM_BYTES * (1 if in_place else 2))
    rope, heads = Rotary(128, device=device), period.view(PERIOD, -1, 128)
    positions = torch.arange(NUM_ROWS, device=device) % PERIOD
    q, k = heads.repeat(NUM_ROWS // PERIOD, 1, 1), heads[:, :1].repeat(NUM_ROWS // PERIOD, 1, 1)
    if in_place:
        rope.rotate_(positions, q, k)
    else:
        q, k = rope(positions, q, k)
    angles = (positions[:PERIOD, None, None].float() * rope.inv_freq).double()
    a, b = heads.double().chunk(2, -1)
    exact = torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)
    for rotated in (q, k):
        first = rotated[:PERIOD]
        torch.testing.assert_close(first.double(), exact[:, : first.size(1)], rtol=2**-8, atol=5e-6)
        assert_periodic(rotated, first)


def test_every_one_of_many_slots_in_one_step(device):
    rows, weight = randn(device, NUM_SLOTS, 8), randn(device, 1, 8)
    state = InputState(weight, NUM_SLOTS, 2 * NUM_SLOTS, num_dims=3)
    rope, overlay = RopeState(3, NUM_SLOTS, 2 * NUM_SLOTS, 8, device), PromptEmbedsState(NUM_SLOTS, 8, DTYPE, device)
    prompts = torch.randint(1000, (PERIOD, 3, 2))
    layouts = [Layout.from_dense(prompt) for prompt in prompts]
    for slot, row in enumerate(rows.split(1)):
        state.add_request(slot, layouts[slot % PERIOD], [(1, row)])
        if slot % 8 == 7:
            rope.init_prefill_positions(slot, FixedModel(layouts[slot % PERIOD], None), [0, 0], [])
            overlay.add_request(slot, new_request(slot, row))
    order = torch.randperm(NUM_SLOTS)
    batch = batch_of([(slot, 0, 2) for slot in order.tolist()], device, NUM_SLOTS)
    embeds, positions = state.prepare(torch.zeros(2 * NUM_SLOTS, dtype=torch.int32, device=device), *batch)
    expected, rows = prompts[order % PERIOD].transpose(0, 1), rows.cpu()[order]
    assert torch.equal(positions.cpu(), expected.flatten(1))
    assert torch.equal(embeds[::2], weight.expand(NUM_SLOTS, -1))
    assert torch.equal(embeds[1::2].cpu(), rows)

    admitted, overlaid = (order % 8 == 7)[:, None], torch.zeros_like(embeds)
    rope.prepare_positions(*batch[:2], batch.num_computed_tokens + 2, batch.num_computed_tokens)
    overlay.apply(input_batch(batch), batch.num_computed_tokens, overlaid)
    assert torch.equal(rope.get_positions(2 * NUM_SLOTS).cpu(), (expected * admitted).flatten(1))
    assert torch.equal(overlaid[::2].cpu(), rows * admitted)
    state.check(), rope.check(), overlay.check()


def test_many_slots_are_blamed_at_once(device):
    state = InputState(randn(device, 1, 8), NUM_SLOTS, NUM_SLOTS)
    batch = batch_of([(slot, 0, 1) for slot in range(NUM_SLOTS)], device, NUM_SLOTS)

    def step():
        state.prepare(torch.arange(NUM_SLOTS, device=device) % 2, *batch)
        state.check()

    with pytest.raises(BatchError) as caught:
        step()
    assert caught.value.slots == list(range(1, NUM_SLOTS, 2))
    assert len(str(caught.value)) < 500


def test_offsets_that_run_backwards_in_a_large_batch():
    """Requests 0 to 9 are sound. The others claim the remaining tokens by turns."""
    state = InputState(torch.zeros(1, 8), NUM_SLOTS, NUM_SLOTS)
    mapping, starts, computed = batch_of([(slot, 0, 1) for slot in range(NUM_SLOTS)], "cpu", NUM_SLOTS)
    starts[10::2], starts[11::2] = 10, NUM_SLOTS
    with pytest.raises(BatchError, match=r"query_start_loc\[12\] is 10") as caught:
        state.prepare(computed, mapping, starts, computed)
    assert caught.value.slots == list(range(10, NUM_SLOTS))


def qwen_positions(grids, gap):
    """`gap` tokens of text stand before each (t, h, w) grid of tokens, and after the last."""
    pieces, cursor = [], 0
    for grid in grids:
        pieces.append(torch.arange(cursor, cursor + gap).expand(3, -1))
        pieces.append(torch.cartesian_prod(*map(torch.arange, grid)).T + cursor + gap)
        cursor += gap + max(grid)
    return torch.cat([*pieces, torch.arange(cursor, cursor + gap).expand(3, -1)], 1)


def served_in_chunks(state, slot, ids, size):
    parts = []
    for first in range(0, len(ids), size):
        chunk = ids[first : first + size]
        parts.append([t.clone() for t in state.prepare(chunk, *batch_of([(slot, first, len(chunk))], state.device))])
    state.check()
    return torch.cat([embeds for embeds, _ in parts]), torch.cat([positions for _, positions in parts], 1).cpu()


@pytest.mark.parametrize("kind", ["video", "noise"])
def test_a_very_long_prompt(device, kind):
    frames = NUM_TOKENS // 256
    if kind == "video":
        expected = qwen_positions([(frames, 16, 16)], 5)
        layout = place_media(QWEN, NUM_TOKENS + 10, [Media("video", 5, (frames, 32, 32))])
    else:
        expected = torch.randint(2**30, (3, NUM_TOKENS + 10))
        layout = Layout.from_dense(expected)
    count, weight, rows = layout.num_tokens, randn(device, 50, 8), randn(device, NUM_TOKENS, 8)
    state, rope = InputState(weight, 4, count, num_dims=3), RopeState(3, 4, count, count, device)
    state.add_request(1, layout, [(5, rows)])
    ids = torch.randint(50, (count,), device=device)
    for size in (count, count // 7):
        embeds, positions = served_in_chunks(state, 1, ids, size)
        assert torch.equal(embeds, torch.cat([weight[ids[:5]], rows, weight[ids[-5:]]]))
        assert torch.equal(positions, expected)

    admit(rope, 1, expected, layout.delta)
    mapping, starts, computed = batch_of([(1, 0, count)], device)
    rope.prepare_positions(mapping, starts, computed + count, computed)
    assert torch.equal(rope.get_positions(count).cpu(), expected)
    rope.check()


@pytest.mark.parametrize("first", [False, True])
def test_a_mask_that_alternates_every_token(device, first):
    rows, embeds = randn(device, NUM_TOKENS, 8), randn(device, NUM_TOKENS, 8)
    mask = [first, not first] * (NUM_TOKENS // 2)
    expected = torch.where(torch.tensor(mask, device=device)[:, None], embeds, rows)
    overlay, batch = PromptEmbedsState(4, 8, DTYPE, device), batch_of([(1, 0, NUM_TOKENS)], device)
    overlay.add_request(1, new_request("a", rows, mask))
    overlay.apply(input_batch(batch), batch.num_computed_tokens, embeds)
    assert torch.equal(embeds, expected)
    overlay.check()


def test_an_attention_mask_that_alternates_every_token(device):
    real = qwen_positions([(1, 4, NUM_TOKENS // 64)], 3)
    ids = torch.zeros(1, 2 * real.size(1), dtype=torch.int64, device=device)
    ids[0, 6:-6:2] = IMAGE_ID
    mask = (1 - torch.arange(ids.size(1), device=device) % 2)[None]
    positions, _ = position_ids(QWEN, ids, mask, image_grid_thw=[(1, 8, NUM_TOKENS // 32)])
    assert torch.equal(positions[:, 0, ::2].cpu(), real)
    assert not positions[:, 0, 1::2].any()


def many_images(count):
    rng = random.Random(0)
    grids = [(1, rng.randint(1, 6), rng.randint(1, 6)) for _ in range(count)]
    ids = [token for _, h, w in grids for token in [0, 1, *[IMAGE_ID] * (h * w)]] + [0, 1]
    return grids, torch.tensor(ids), [(1, 2 * h, 2 * w) for _, h, w in grids]


def test_many_images_in_a_prompt(device):
    grids, ids, patches = many_images(NUM_IMAGES)
    expected, is_image = qwen_positions(grids, 2), ids == IMAGE_ID
    offsets = ((ids == 1).nonzero()[:-1, 0] + 1).tolist()
    layout = build_layout(QWEN, ids, image_grid_thw=patches)
    assert layout == place_media(QWEN, len(ids), [Media("image", *pair) for pair in zip(offsets, patches, strict=True)])
    assert torch.equal(position_ids(QWEN, ids[None].to(device), image_grid_thw=patches)[0][:, 0].cpu(), expected)

    weight, features = randn(device, 2, 8), randn(device, int(is_image.sum()), 8)
    rows = list(zip(offsets, features.split([h * w for _, h, w in grids]), strict=True))
    state = InputState(weight, 4, 8192, num_dims=3)
    state.add_request(1, layout, random.Random(0).sample(rows, len(rows)))
    embeds, positions = served_in_chunks(state, 1, ids.to(device), 8192)
    assert torch.equal(positions, expected)
    assert torch.equal(embeds.cpu()[is_image], features.cpu())
    assert torch.equal(embeds.cpu()[~is_image], weight.cpu()[ids[~is_image]])


def admit_video(state, overlay, rows):
    state.add_request(1, place_media(QWEN, len(rows), [Media("video", 0, (len(rows) // 256, 32, 32))]), [(0, rows)])


def admit_mask(state, overlay, rows):
    overlay.add_request(1, new_request("a", rows, torch.arange(len(rows)) % 2))


def admit_images(state, overlay, rows):
    offsets = range(0, len(rows), 128)
    layout = place_media(QWEN, len(rows), [Media("image", offset, (1, 20, 20)) for offset in offsets])
    state.add_request(1, layout, [(offset, rows[offset : offset + 100]) for offset in offsets])


@pytest.mark.parametrize("work, tokens_per_item", [(admit_video, 256), (admit_mask, 2), (admit_images, 128)])
def test_memory_follows_the_number_of_items(device, work, tokens_per_item):
    """A frame, a run of a mask or an image, whatever its length. The bounds are a few times what each needs."""
    state, overlay = InputState(randn(device, 1, 8), 4, 8, num_dims=3), PromptEmbedsState(4, 8, DTYPE, device)
    rows, per_item = randn(device, 2**18, 8), 2048 if work is admit_images else 128
    work(state, overlay, rows[:4096])
    for count in (2**15, 2**18):
        state.remove_request(1), overlay.remove_request("a")
        before, allowed = Memory.in_use(device), count // tokens_per_item * per_item
        tracemalloc.start()
        work(state, overlay, rows[:count])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        held = Memory.in_use(device) - before
        assert peak < allowed + 2**14
        assert (held.gpu_bytes if is_gpu(device) else held.heap_bytes) < allowed + 2**14
