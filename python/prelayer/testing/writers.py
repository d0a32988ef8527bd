"""Synthetic prompts for any model, with a writer for each rule whose processor has a way of its own."""

from collections.abc import Sequence

from prelayer.positions.items import Item
from prelayer.positions.rules.base import Rule
from prelayer.positions.rules.canvas import MARKERS
from prelayer.positions.spans import extents
from prelayer.registry.family import Family
from prelayer.registry.language import Fields
from prelayer.registry.table import known_families
from prelayer.testing.prompts import Part, Writer


class _Page(Writer):
    has_token_types = mixes_parts = False

    def write(self, part: Part) -> None:
        _, h, w = part.grid
        self.note("image_grid_hw", (h, w))
        self.put("document_token")
        self.put("image_token")
        for _ in range(h):
            self.put("image_token", "image", w)
            self.put("", "image")


class _Targets(Writer):
    has_targets, has_token_types = True, False

    def write_sequence(self, parts: Sequence[Part]) -> None:
        super().write_sequence([part for part in parts if part.kind != "target"])
        targets = [part for part in parts if part.kind == "target"]
        for part in reversed(targets):
            self.note("image_grid_thw", part.grid)
        self.put("image_start_token", count=bool(targets))
        self.note("images_per_sample", sum(part.kind != "text" for part in parts))


class _Canvas(Writer):
    has_slices = True
    ids_without_default = ("image_token", "video_token", *MARKERS)

    def write(self, part: Part) -> None:
        model = self._model

        def crop(marker: str, height: int, width: int) -> None:
            self.note(model.grid_names[part.kind == "video"], (height * model.merge, width * model.merge))
            self.put(f"{marker}_start")
            self.put(f"{part.kind}_token", part.kind, height * width)
            self.put(f"{marker}_end")

        rows, columns, height, width = part.slices or (0, 0, 0, 0)
        for _ in range(part.grid[0]):
            crop("image", *part.grid[1:])
            for row in range(rows):
                self.put("newline", count=row > 0)
                for _ in range(columns):
                    crop("slice", height, width)


class _Audio(Writer):
    has_token_types = False

    def write(self, part: Part) -> None:
        if not part.size:
            return super().write(part)
        model = self._model
        self.note("audio_seqlens", part.size)
        if part.kind == "audio":
            return self.wrap("audio", "audio", model.audio_tokens(part.size))
        item = Item("video", 0, 0, *self.note_grid(part), part.seconds, model.audio_tokens(part.size))
        self._audio_in_video = True
        self.put("vision_start_token")
        self.put("audio_start_token")
        for start, stop, width in extents(model.lay_out(model.scale, item.length, [item]), 3, item.length):
            kind = "video" if width else "audio"
            self.put(f"{kind}_token", kind, stop - start)
        self.put("audio_end_token")
        self.put("vision_end_token")


_WRITERS = {"page": _Page, "targets": _Targets, "canvas": _Canvas, "audio_chunks": _Audio, "audio_merged": _Audio}


def writer_class(family: Family) -> type[Writer]:
    return _WRITERS.get(family.rule, Writer)


def kinds_of(model: Rule) -> list[str]:
    """The kinds of media that the model takes."""
    has_targets = writer_class(model.family).has_targets
    takes = {"image": True, "video": model.family.video, "audio": model.has_audio, "target": has_targets}
    return [kind for kind in takes if takes[kind]]


def with_token_ids(fields: Fields) -> Fields:
    """A synthetic prompt needs ids that some configs have no default for."""
    if (family := known_families().get(str(fields.get("model_type")))) is None:
        return fields
    absent = [f"{name}_id" for name in writer_class(family).ids_without_default if fields.get(f"{name}_id") is None]
    return {**fields, **{name: family.defaults.get(name, 1001 + i) for i, name in enumerate(absent)}}


def synthetic(model: Rule, sequences: Sequence[Sequence[Part]]) -> Writer:
    """Prompts, as the model's processor would write them."""
    writer, takes = writer_class(model.family)(model), kinds_of(model)
    for parts in sequences:
        kinds = [part.kind for part in parts] + ["audio" for part in parts if part.kind == "video" and part.size]
        if kind := next((kind for kind in kinds if kind not in ("text", *takes)), None):
            raise ValueError(f"{model.model_type} takes no {kind}, only {', '.join(takes)}")
        writer.write_sequence(parts)
    return writer
