"""NeoMME's rule: a grid on two axes, whose rows end in a newline."""

from prelayer.positions.inputs.processor import Source
from prelayer.positions.items import Item, Prompt, Ranges
from prelayer.positions.rules.grid import Grid


class Page(Grid):
    axis_names = ("row", "column")
    grid_names = ("image_grid_hw", "video_grid_thw")
    counts_tokens = False
    merge = 1

    def find(self, source: Source, prompt: Prompt) -> list[Item]:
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

    @staticmethod
    def placeholders(items: list[Item]) -> Ranges:
        """The token that ends a row is looked up."""
        rows = ((start, item.width) for item in items for start in range(item.offset, item.stop, item.width))
        return tuple((start, start + width - 1) for start, width in rows if width > 1)
