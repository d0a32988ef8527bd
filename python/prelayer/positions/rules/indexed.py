"""HunYuan's rule: in an image the last three axes hold column, row and image number. All else is the token's index."""

from prelayer._checks import MAX_DIMS, show
from prelayer._host import Builder
from prelayer.positions.inputs.processor import Source
from prelayer.positions.items import Item, Prompt, Scale
from prelayer.positions.rules.base import Rule
from prelayer.registry.rope import Rope


class Indexed(Rule):
    shifts = False
    inner_markers = 2

    def read_scale(self) -> Scale:
        sections = Rope(self.config).sections
        if not isinstance(sections, list | tuple) or not 3 <= len(sections) <= MAX_DIMS:
            raise ValueError(
                f"{self.model_type} has an axis for each entry of the config's mrope_section, which must have 3 to "
                f"{MAX_DIMS}, got {show(sections)}"
            )
        self.axis_names = (*["index"] * (len(sections) - 3), "column", "row", "image")
        return Scale("indexed", len(sections))

    def find(self, source: Source, prompt: Prompt) -> list[Item]:
        items = []
        for kind, offset, length in source.media_runs(prompt[2]):
            item = source.take(kind, offset, length)
            if length not in (item.length, item.length + 2):  # a begin and an end token may have the image's id
                raise source.mismatch(kind, item.number, f"{item.length} or {item.length + 2}", offset, length)
            items.append(item._replace(offset=offset + (length - item.length) // 2))
        return items

    @staticmethod
    def place(builder: Builder, scale: Scale, items: list[Item], i: int, num_tokens: int) -> None:
        item, plain = items[i], scale.num_dims - 3
        builder.add_text_until(item.offset)
        base = [item.offset] * plain + [0, 0, item.number]
        builder.add_grid(item.length, base, item.width, [1] * plain + [1, 0, 0], [item.width] * plain + [0, 1, 0])
        builder.cursor = item.stop
