"""The rules that turn a prompt's media into spans. csrc/host/builder.h has the moves that they share."""

from collections.abc import Callable, Sequence

from prelayer._host import Builder
from prelayer.positions.canvas import place_canvas
from prelayer.positions.items import Item, Rule
from prelayer.positions.sound import place_in_chunks, place_merged
from prelayer.positions.spans import Spans

# Under these, text put before a prompt does more than move every axis.
UNSHIFTABLE = ("indexed", "canvas", "audio_merged")
# Each takes a span, and a grid of three numbers can ask for any count.
MAX_FRAMES = 2**22


def lay_out(rule: Rule, num_tokens: int, items: Sequence[Item]) -> Spans:
    """`items` ascend without overlap."""
    builder = Builder(rule.num_dims, rule.fractional)
    place = _PLACERS[rule.name]
    i, frames = -1, 0
    try:
        for i in range(len(items)):
            if (frames := frames + items[i].frames) > MAX_FRAMES:
                raise ValueError(
                    f"{items[i].kind} {items[i].number} brings the prompt to {frames} images and video frames, over "
                    f"the limit of {MAX_FRAMES}"
                )
            place(builder, rule, items, i, num_tokens)
        # Targets take no part in the delta, which transformers gives as 0 for them.
        return Spans._make(builder.finish(num_tokens, 0 if rule.name == "targets" else None))
    except OverflowError as error:
        if i < 0:
            raise ValueError(f"a prompt of {num_tokens} tokens is too long: {error}") from None
        item = items[i]
        raise ValueError(
            f"{item.kind} {item.number} ({item.frames} x {item.height} x {item.width} tokens, {item.seconds} seconds a "
            f"grid) or the text around it reaches too far: {error}"
        ) from None


def _place_grid(builder: Builder, rule: Rule, items: Sequence[Item], i: int, num_tokens: int) -> None:
    kind, _, offset, frames, height, width, seconds, _, _ = items[i]
    builder.add_text_until(offset)
    rate = rule.rate if kind == "video" else 1.0
    builder.add_frames(frames, height, width, seconds, rate, True, rule.name == "diagonal")


def _place_with_targets(builder: Builder, rule: Rule, items: Sequence[Item], i: int, num_tokens: int) -> None:
    """Targets are grids past the prompt's end. One token closes what is generated."""
    _place_grid(builder, rule, items, i, num_tokens)
    if i == len(items) - 1:
        builder.add_text_until(max(num_tokens, builder.num_tokens) + 1)


def _place_indexed(builder: Builder, rule: Rule, items: Sequence[Item], i: int, num_tokens: int) -> None:
    """The last three axes hold column, row and image number; all else holds the token's index."""
    item, plain = items[i], rule.num_dims - 3
    builder.add_text_until(item.offset)
    base = [item.offset] * plain + [0, 0, item.number]
    builder.add_grid(item.length, base, item.width, [1] * plain + [1, 0, 0], [item.width] * plain + [0, 1, 0])
    builder.cursor = item.stop


_PLACERS: dict[str, Callable[[Builder, Rule, Sequence[Item], int, int], None]] = {
    "grid": _place_grid,
    "diagonal": _place_grid,
    "targets": _place_with_targets,
    "indexed": _place_indexed,
    "canvas": place_canvas,
    "audio_chunks": place_in_chunks,
    "audio_merged": place_merged,
}
