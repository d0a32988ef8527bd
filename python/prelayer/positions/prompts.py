"""Writes out made-up prompts as a family's processor would, for `prelayer show` and `prelayer check`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from prelayer.positions.families import known_families
from prelayer.positions.items import Item
from prelayer.positions.model import Model
from prelayer.positions.rules import lay_out
from prelayer.positions.source import TOKEN_KINDS
from prelayer.positions.spans import ONE_ROW, extents

_TYPES = {kind: value for value, kind in TOKEN_KINDS.items()}
_CANVAS_IDS = ("image_token", "video_token", "image_start", "image_end", "slice_start", "slice_end", "newline")


class Part(NamedTuple):
    """A piece of a prompt. Media bring their markers with them."""

    kind: str  # "text", "image", "video", "audio", or "target" for an image to generate
    size: int = 0  # tokens of text, or mel frames of sound, which a video may have too
    grid: tuple[int, int, int] = (1, 1, 1)  # in tokens, newlines aside
    seconds: float = 1.0
    slices: tuple[int, int, int, int] | None = None  # rows, columns, and the height and width of each

    def __str__(self) -> str:
        if self.kind in ("text", "audio"):
            return f"{self.size} text" if self.kind == "text" else f"audio of {self.size} mel frames"
        text = f"{self.grid} {self.kind}"
        if self.seconds != 1:
            text += f" at {self.seconds:.7g} s a grid"
        if self.size:
            text += f" with {self.size} mel frames"
        return text + (" and {} x {} slices of {} x {}".format(*self.slices) if self.slices else "")


def with_token_ids(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """MiniCPM's config has no default ids, and a made-up prompt needs some."""
    family = known_families().get(str(fields.get("model_type")))
    if family is None or family.rule != "canvas":
        return fields
    absent = [f"{name}_id" for name in _CANVAS_IDS if fields.get(f"{name}_id") is None]
    return {**fields, **{name: family.defaults.get(name, 1001 + i) for i, name in enumerate(absent)}}


class Writer:
    """Tokens of the rows of a batch, and the grids that go with them."""

    def __init__(self, model: Model, rows: Sequence[Sequence[Part]]) -> None:
        self._model = model
        names = {name for name in (*model.fields, *model.family.defaults) if str(name).endswith(("_id", "_index"))}
        taken = [model.get(name) for name in names]
        self._text_id = next(token for token in range(100, 102 + len(taken)) if token not in taken)
        self._lists: dict[str, list[Any]] = {}
        self._has_sound = False
        self.rows: list[list[tuple[int, str]]] = []  # (id, kind) of each token
        for parts in rows:
            self.rows.append([])
            self._write_row(parts)

    def inputs(self, pad_left: bool = False) -> dict[str, Any]:
        """Tensors, under the argument names of `get_rope_index`."""
        length = max(map(len, self.rows))

        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            pads = [[value] * (length - len(row)) for row in rows]
            full = [pad + row if pad_left else row + pad for row, pad in zip(rows, pads, strict=True)]
            return torch.tensor(full, dtype=torch.int64)

        inputs: dict[str, Any] = {
            "input_ids": padded([[token for token, _ in row] for row in self.rows], self._text_id),
            "attention_mask": padded([[1] * len(row) for row in self.rows], 0),
            **{name: torch.tensor(values) for name, values in self._lists.items()},
        }
        if self._model.has_audio:
            inputs["use_audio_in_video"] = self._has_sound
        elif self._model.family.rule not in ("page", "targets"):
            inputs["mm_token_type_ids"] = padded([[_TYPES.get(kind, 0) for _, kind in row] for row in self.rows], 0)
        return inputs

    def _write_row(self, parts: Sequence[Part]) -> None:
        model, rule = self._model, self._model.family.rule
        for part in parts:
            _check_part(model, part)
            if part.kind == "text":
                self._put("", count=part.size)
            elif part.kind == "audio":
                self._note("audio_seqlens", part.size)
                self._wrapped("audio", "audio", model.audio_tokens(part.size))
            elif rule == "canvas":
                self._write_canvases(part)
            elif rule == "page":
                self._write_page(part)
            elif part.kind != "target":
                self._write_grid(part)
        if rule == "targets":
            targets = [part for part in parts if part.kind == "target"]
            for part in reversed(targets):
                self._note("image_grid_thw", part.grid)
            self._put("image_start_token", count=bool(targets))
            self._note("images_per_sample", sum(part.kind != "text" for part in parts))

    def _write_grid(self, part: Part) -> None:
        model, video = self._model, self._model.family.video if part.kind == "video" else None
        t, h, w = part.grid
        pool = model.size("temporal_merge_size") if video == "pooled" else 1
        self._note(f"{part.kind}_grid_thw", (t * pool, h * model.merge, w * model.merge))
        if video == "timed":
            self._note("second_per_grids" if model.has_audio else "second_per_grid_ts", float(part.seconds))
        w += model.family.newline
        if part.size:
            self._write_with_sound(Item("video", 0, 0, t, h, w, part.seconds, model.audio_tokens(part.size)))
            self._note("audio_seqlens", part.size)
        elif video == "image_frames":
            self._put("video_start_token")
            for _ in range(t):
                self._wrapped("image", "video", h * w)
                self._put("")  # a timestamp
            self._put("video_end_token")
        elif video == "frames":
            for _ in range(t):
                self._put("")  # a timestamp
                self._wrapped("video", "video", h * w)
        else:
            self._wrapped(part.kind, part.kind, t * h * w + 2 * (model.family.rule == "indexed"))

    def _write_with_sound(self, item: Item) -> None:
        self._has_sound = True
        self._put("vision_start_token")
        self._put("audio_start_token")
        for start, stop, width in extents(lay_out(self._model.rule, item.length, [item]), 3):
            kind = "audio" if width == ONE_ROW else "video"
            self._put(f"{kind}_token", kind, stop - start)
        self._put("audio_end_token")
        self._put("vision_end_token")

    def _write_canvases(self, part: Part) -> None:
        merge = self._model.merge

        def crop(marker: str, height: int, width: int) -> None:
            self._note(
                "target_sizes" if part.kind == "image" else "target_sizes_videos", (height * merge, width * merge)
            )
            self._put(f"{marker}_start")
            self._put(f"{part.kind}_token", part.kind, height * width)
            self._put(f"{marker}_end")

        rows, columns, height, width = part.slices or (0, 0, 0, 0)
        for _ in range(part.grid[0]):
            crop("image", *part.grid[1:])
            for row in range(rows):
                self._put("newline", count=row > 0)
                for _ in range(columns):
                    crop("slice", height, width)

    def _write_page(self, part: Part) -> None:
        _, h, w = part.grid
        self._note("image_grid_hw", (h, w))
        self._put("document_token")
        self._put("image_token")
        for _ in range(h):
            self._put("image_token", "image", w)
            self._put("", "image")

    def _wrapped(self, name: str, kind: str, count: int) -> None:
        marker = name if self._model.token_id(f"{name}_start_token_id") is not None else "vision"
        self._put(f"{marker}_start_token")
        self._put(f"{name}_token", kind, count)
        self._put(f"{marker}_end_token")

    def _put(self, name: str, kind: str = "text", count: int = 1) -> None:
        """Tokens with the id that the config has under `name`, or else with that of text."""
        token = self._model.token_id(f"{name}_id")
        self.rows[-1] += [(self._text_id if token is None else token, kind)] * count

    def _note(self, name: str, value: Any) -> None:
        self._lists.setdefault(name, []).append(value)


def kinds_of(model: Model) -> list[str]:
    """The kinds of media that a model takes."""
    takes = {
        "image": True,
        "video": model.family.video,
        "audio": model.has_audio,
        "target": model.family.rule == "targets",
    }
    return [kind for kind, taken in takes.items() if taken]


def _check_part(model: Model, part: Part) -> None:
    for kind in (part.kind, "audio" if part.kind == "video" and part.size else "text"):
        if kind != "text" and kind not in kinds_of(model):
            raise ValueError(f"{model.model_type} takes no {kind}, only {', '.join(kinds_of(model))}")
