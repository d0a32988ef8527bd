"""GLM-Image's rule: source images lie between markers, and the grids that have no tokens are to be generated."""

from prelayer._checks import bounded
from prelayer._host import Builder
from prelayer.positions.inputs.arrays import entries
from prelayer.positions.inputs.processor import Source
from prelayer.positions.items import Item, Prompt, Ranges, Scale
from prelayer.positions.rules.base import Rule
from prelayer.positions.rules.grid import Grid


class Targets(Rule):
    delta = 0  # as transformers gives it
    counts_tokens = False
    merge = 1

    def find_all(self, source: Source, prompts: list[Prompt]) -> list[list[Item]]:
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
        return found

    @staticmethod
    def place(builder: Builder, scale: Scale, items: list[Item], i: int, num_tokens: int) -> None:
        """Targets are grids past the prompt's end. One token closes what is generated."""
        Grid.place(builder, scale, items, i, num_tokens)
        if i == len(items) - 1:
            builder.add_text_until(max(num_tokens, builder.num_tokens) + 1)

    @staticmethod
    def placeholders(items: list[Item]) -> Ranges:
        """None: an image becomes ids of its own, which are looked up."""
        return ()


def _find_targets(source: Source, prompt: Prompt, count: int) -> list[Item]:
    """A source image's ids do not matter. The last target is generated first."""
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
