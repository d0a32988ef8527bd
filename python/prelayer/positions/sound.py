"""The rules of the Omni models, in which a video and its sound share a time axis.

    text | start marker(s) | video and audio tokens, by turns | end marker(s) | text

A video with sound has two markers on each side, anything else has one.
"""

import bisect
import itertools
from collections.abc import Sequence

from prelayer._host import Builder
from prelayer.positions.items import Item, Rule


def place_in_chunks(builder: Builder, rule: Rule, items: Sequence[Item], i: int, num_tokens: int) -> None:
    """Qwen2.5-Omni: the streams take turns, a chunk of time each, and a pair of markers shares a position."""
    item = items[i]
    if not (item.frames and item.audio):
        builder.add_text_until(item.offset)
        return _add_alone(builder, rule, item)
    before, after = _markers(builder, items, i, num_tokens)
    builder.add_text_until(item.offset - before)
    _add_shared(builder, before)

    area = item.height * item.width
    times = [builder.time_of(frame, item.seconds, rule.rate) for frame in range(item.frames)]
    cuts = [0]
    for frame, time in enumerate(times):
        # A token opens one chunk at most, so a frame that skips chunks is cut after each of its first tokens.
        for token in range(frame * area, (frame + 1) * area):
            if not time - builder.cursor >= len(cuts) * rule.chunk:
                break
            cuts.append(token)
    video = itertools.pairwise([*cuts, item.frames * area])
    audio = itertools.pairwise([*range(0, item.audio, rule.chunk), item.audio])
    largest = 0.0
    for seen, heard in itertools.zip_longest(video, audio):
        if seen:
            largest = _add_video_part(builder, item, times, *seen)
        if heard:
            largest = builder.add_text_part(*heard)
    builder.cursor = largest + 1
    _add_shared(builder, after)


def place_merged(builder: Builder, rule: Rule, items: Sequence[Item], i: int, num_tokens: int) -> None:
    """Qwen3-Omni: tokens in order of time. Every sum is rounded to float32, so their grouping is part of the rule."""
    item = items[i]
    before, after = _markers(builder, items, i, num_tokens)
    builder.add_text_until(item.offset - before)
    builder.add_text_until(item.offset)
    if item.frames and item.audio:
        area, start = item.height * item.width, builder.cursor
        times = [builder.time_of(frame, item.seconds, rule.rate) for frame in range(item.frames)]
        heard, largest = 0, 0.0
        for frame, time in enumerate(times):
            earlier = bisect.bisect_left(range(item.audio), time, heard, key=lambda k: builder.sum(start, k))
            if earlier > heard:
                builder.add_text_part(heard, earlier)
                heard = earlier
            largest = _add_video_part(builder, item, times, frame * area, (frame + 1) * area)
        if heard < item.audio:
            largest = builder.add_text_part(heard, item.audio)
        builder.cursor = builder.sum(largest, 1)
    else:
        _add_alone(builder, rule, item)
    if after:
        builder.cursor = builder.sum(builder.add_text_part(0, after), 1)


def _markers(builder: Builder, items: Sequence[Item], i: int, num_tokens: int) -> tuple[int, int]:
    """How many markers stand before and after item i. A prompt may have no room for them all."""
    item = items[i]
    count = 2 if item.frames and item.audio else 1
    following = items[i + 1].offset if i + 1 < len(items) else num_tokens
    return min(count, item.offset - builder.num_tokens), min(count, following - item.stop)


def _add_alone(builder: Builder, rule: Rule, item: Item) -> None:
    if item.frames:
        builder.add_frames(item.frames, item.height, item.width, item.seconds, rule.rate, False, False)
    else:
        builder.cursor = builder.sum(builder.add_text_part(0, item.audio), 1)


def _add_shared(builder: Builder, count: int) -> None:
    if count:
        builder.add_tokens([[builder.cursor] * 3] * count)
        builder.cursor += 1


def _add_video_part(builder: Builder, item: Item, times: list[float], first: int, stop: int) -> float:
    """Writes the video's tokens from `first` up to `stop`, and returns their largest position."""
    area, start, largest = item.height * item.width, builder.cursor, 0.0
    while first < stop:
        frame, k = divmod(first, area)
        row, column = divmod(k, item.width)
        count = min(stop - first, item.width - column if column else area - k)
        base = times[frame], start + row, start + column
        largest = max(largest, builder.add_grid(count, base, item.width, (0, 0, 1), (0, 1, 0)))
        first += count
    return largest
