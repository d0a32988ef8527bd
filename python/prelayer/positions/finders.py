"""Matches a prompt's tokens with the grids that came with it. Any disagreement is an error."""

from collections.abc import Callable

from prelayer._checks import bounded
from prelayer.positions.arrays import entries
from prelayer.positions.items import Item
from prelayer.positions.packing import Prompt
from prelayer.positions.source import Run, Source


def find_items(source: Source, prompts: list[Prompt]) -> list[list[Item]]:
    """The media of each prompt, ascending."""
    rule = source.model.family.rule
    if rule == "targets":
        return _find_all_targets(source, prompts)
    found = []
    for number, prompt in enumerate(prompts):
        try:
            found.append(_FINDERS[rule](source, prompt))
        except ValueError as error:
            if len(prompts) == 1:
                raise
            raise ValueError(f"prompt {number}, in row {prompt[0]}: {error}") from None
    source.finish()
    return found


def _take_run(source: Source, kind: str, offset: int, length: int) -> list[Item]:
    """One item, or several with no token between them."""
    items = [source.take(kind, offset, length)]
    while items[-1].stop < offset + length and source.left(kind):
        items.append(source.take(kind, items[-1].stop, length))
    if items[-1].stop != offset + length:
        error = source.mismatch(kind, items[0].number, items[0].length, offset, length)
        if len(items) > 1:
            error = ValueError(f"{error}; with the next {len(items) - 1} it needs {items[-1].stop - offset}")
        raise error
    return items


def _find_grids(source: Source, prompt: Prompt) -> list[Item]:
    per_frame = source.model.family.video in ("frames", "image_frames")
    items: list[Item] = []
    video, seen = Item("video", 0, 0), 0  # the one whose frames are being found
    for kind, offset, length in source.media_runs(prompt[2]):
        if kind != "video" or not per_frame:
            items += _take_run(source, kind, offset, length)
            continue
        if seen == video.frames:
            video, seen = source.take(kind, offset, length), 0
        if length != video.height * video.width:
            error = source.mismatch(kind, video.number, video.height * video.width, offset, length)
            raise ValueError(f"frame {seen} of {error}")
        items.append(Item(kind, video.number, offset, 1, video.height, video.width))
        seen += 1
    if seen < video.frames:
        found = f"{seen * video.height * video.width}, {seen} of {video.frames} frames,"
        raise source.mismatch("video", video.number, video.length, video.offset, found)
    return items


def _find_indexed(source: Source, prompt: Prompt) -> list[Item]:
    items = []
    for kind, offset, length in source.media_runs(prompt[2]):
        item = source.take(kind, offset, length)
        if length not in (item.length, item.length + 2):  # a begin and an end token may have the image's id
            raise source.mismatch(kind, item.number, f"{item.length} or {item.length + 2}", offset, length)
        items.append(item._replace(offset=offset + (length - item.length) // 2))
    return items


def _find_with_sound(source: Source, prompt: Prompt) -> list[Item]:
    """Video and audio tokens that touch are one video with its sound."""
    groups: list[list[Run]] = []
    for run in source.media_runs(prompt[2]):
        kind, offset, length = groups[-1][-1] if groups else ("", 0, 0)
        if offset + length == run[1] and {kind, run[0]} == {"video", "audio"}:
            groups[-1].append(run)
        else:
            groups.append([run])
    items: list[Item] = []
    for group in groups:
        if len(group) == 1:
            items += _take_run(source, *group[0])
            continue
        offset, streams = group[0][1], []
        for kind in ("video", "audio"):
            length = sum(length for other, _, length in group if other == kind)
            streams.append(item := source.take(kind, offset, length))
            if item.length != length:
                raise source.mismatch(kind, item.number, item.length, offset, length)
        video, audio = streams
        if source.outputs.get("use_audio_in_video") is False:
            raise ValueError(
                f"video {video.number} at offset {offset} has audio tokens, but use_audio_in_video is False"
            )
        items.append(video._replace(audio=audio.audio))
    return items


def _find_canvases(source: Source, prompt: Prompt) -> list[Item]:
    crops = source.media_runs(prompt[2])
    names = ("slice_start", "slice_end", "image_start", "image_end", "newline")
    runs = source.id_runs(prompt[2], **{name: f"{name}_id" for name in names}) if crops else []
    markers = {token: name for name, offset, length in runs for token in range(offset, offset + length)}
    items: list[Item] = []
    for kind, offset, length in crops:
        item = source.take(kind, offset, length)
        if item.length != length:
            raise source.mismatch(kind, item.number, item.length, offset, length)
        if offset == (items[-1].stop if items else 0):
            raise ValueError(f"{kind} {item.number} at offset {offset} needs a start marker before it")
        closing = 0
        while item.stop + closing in markers:
            closing += 1
        is_slice = items and markers.get(offset - 1) == "slice_start"
        items.append(item._replace(kind="slice" if is_slice else kind, closing=closing))
    return items


def _find_page(source: Source, prompt: Prompt) -> list[Item]:
    """An image token, then rows that end in one other token. The processor drops the grid, so it is optional."""
    runs = source.id_runs(prompt[2], image="image_token_id")
    if not runs:
        return []
    offset, width = runs[0][1] + 1, runs[0][2]
    item = Item("image", 0, offset, 1, len(runs), width)
    found = min(runs[-1][1] + runs[-1][2] + 1, prompt[1]) - offset
    rows = [("image", offset + row * width, width - 1) for row in range(1, len(runs))]
    if source.given["image"]:
        given = source.take("image", offset, found)
        if (given.height, given.width, given.length) != (item.height, width, found) or rows != runs[1:]:
            raise source.mismatch("image", given.number, given.length, offset, f"{found}, in {len(runs)} rows,")
    elif width == 1 or rows != runs[1:] or found != item.length:
        raise ValueError(
            f"the image at offset {offset} has {len(runs)} rows, the first of {width} tokens, so it needs "
            f"{item.length} tokens in equal rows, but the prompt has {found}"
        )
    return [item]


def _find_all_targets(source: Source, prompts: list[Prompt]) -> list[list[Item]]:
    """Without images_per_sample, every prompt has all the grids."""
    total, given = len(source.given["image"]), source.outputs.get("images_per_sample")
    counts = [bounded("each entry of images_per_sample", n, 0) for n in entries("images_per_sample", given)]
    if given is not None and (len(counts), sum(counts)) != (len(prompts), total):
        raise ValueError(f"images_per_sample is {counts}, but there are {len(prompts)} prompts and {total} grids")
    found = []
    for number, prompt in enumerate(prompts):
        if given is None:
            source.taken["image"] = 0
        found.append(_find_targets(source, prompt, total if given is None else counts[number]))
    source.finish()
    return found


def _find_targets(source: Source, prompt: Prompt, count: int) -> list[Item]:
    """Source images lie between markers, whatever their ids. The other grids are generated, last one first."""
    _, num_tokens, pieces = prompt
    fields = {"start": "image_start_token_id", "end": "image_end_token_id", "image": "image_token_id"}
    items: list[Item] = []
    start, placeholders = None, None

    def take(offset: int, length: int, closed: bool) -> None:
        if len(items) == count and source.left("image"):
            raise ValueError(
                f"the image at offset {offset} has {length} tokens, but images_per_sample gives {count} grids"
            )
        items.append(item := source.take("image", offset, length))
        if item.length != length or not closed:
            found = length if closed else f"{length}, not between markers,"
            raise source.mismatch("image", item.number, item.length, offset, found)

    for label, offset, length in source.id_runs(pieces, **fields):
        if label == "image" and start is not None:
            placeholders = placeholders or (offset, length)
        elif label == "image" or (label == "start" and placeholders):
            take(*(placeholders or (offset, length)), closed=False)
        elif label == "start":
            start = offset + length
        elif start is not None:
            take(start, offset - start, closed=True)
            start = placeholders = None
    if placeholders:
        take(*placeholders, closed=False)
    offset = num_tokens
    for target in reversed([source.take("image", num_tokens, 0) for _ in range(count - len(items))]):
        items.append(target._replace(kind="target", offset=offset))
        offset += target.length
    return items


_FINDERS: dict[str, Callable[[Source, Prompt], list[Item]]] = {
    "grid": _find_grids,
    "page": _find_page,
    "indexed": _find_indexed,
    "canvas": _find_canvases,
    "audio_chunks": _find_with_sound,
    "audio_merged": _find_with_sound,
}
