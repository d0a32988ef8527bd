"""Writes out synthetic prompts as a family's processor would, for `prelayer show` and `prelayer check`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from prelayer.positions.inputs.processor import TOKEN_KINDS
from prelayer.positions.rules.base import Rule

_TYPES = {kind: value for value, kind in TOKEN_KINDS.items()}


class Part(NamedTuple):
    """A piece of a prompt. Media bring their markers with them."""

    kind: str  # "text", "image", "video", "audio", or "target" for an image to generate
    size: int = 0  # tokens of text, or mel frames of audio, which a video may have too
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


class Writer:
    """Tokens of the sequences of a batch, and the grids that go with them. writers.py has the rules that differ."""

    mixes_parts = True  # a prompt may have several
    has_slices = has_targets = False
    has_token_types = True  # the processor gives mm_token_type_ids
    ids_without_default: tuple[str, ...] = ()

    def __init__(self, model: Rule) -> None:
        self._model = model
        names = {name for name in (*model.fields, *model.family.defaults) if str(name).endswith(("_id", "_index"))}
        taken = [model.get(name) for name in names]
        self._text_id = next(token for token in range(100, 102 + len(taken)) if token not in taken)
        self._lists: dict[str, list[Any]] = {}
        self._audio_in_video = False
        self.sequences: list[list[tuple[int, str]]] = []  # (id, kind) of each token

    def inputs(self, pad_left: bool = False, length: int = 0) -> dict[str, Any]:
        """Tensors, under the argument names of `get_rope_index`. Sequences have at least `length` columns."""
        length = max(length, *map(len, self.sequences))

        def padded(sequences: list[list[int]], value: int) -> torch.Tensor:
            pads = [[value] * (length - len(seq)) for seq in sequences]
            full = [pad + seq if pad_left else seq + pad for seq, pad in zip(sequences, pads, strict=True)]
            return torch.tensor(full, dtype=torch.int64)

        inputs: dict[str, Any] = {
            "input_ids": padded([[token for token, _ in seq] for seq in self.sequences], self._text_id),
            "attention_mask": padded([[1] * len(seq) for seq in self.sequences], 0),
            **{name: torch.tensor(values) for name, values in self._lists.items()},
        }
        if self._model.has_audio:
            inputs["use_audio_in_video"] = self._audio_in_video
        if self.has_token_types:
            types = [[_TYPES.get(kind, 0) for _, kind in seq] for seq in self.sequences]
            inputs["mm_token_type_ids"] = padded(types, 0)
        return inputs

    def note_grid(self, part: Part) -> tuple[int, int, int]:
        """Returns it in tokens, newlines included."""
        model, video = self._model, self._model.family.video if part.kind == "video" else None
        t, h, w = part.grid
        pool = model.size("temporal_merge_size") if video == "pooled" else 1
        self.note(f"{part.kind}_grid_thw", (t * pool, h * model.merge, w * model.merge))
        if video == "timed":
            self.note("second_per_grids" if model.has_audio else "second_per_grid_ts", float(part.seconds))
        return t, h, w + model.family.newline

    def write_sequence(self, parts: Sequence[Part]) -> None:
        self.sequences.append([])
        for part in parts:
            if part.kind == "text":
                self.put("", count=part.size)
            else:
                self.write(part)

    def write(self, part: Part) -> None:
        (t, h, w), video = self.note_grid(part), self._model.family.video if part.kind == "video" else None
        if video == "image_frames":
            self.put("video_start_token")
            for _ in range(t):
                self.wrap("image", "video", h * w)
                self.put("")  # a timestamp
            self.put("video_end_token")
        elif video == "frames":
            for _ in range(t):
                self.put("")  # a timestamp
                self.wrap("video", "video", h * w)
        else:
            self.wrap(part.kind, part.kind, t * h * w + self._model.inner_markers)

    def wrap(self, name: str, kind: str, count: int) -> None:
        marker = name if self._model.token_id(f"{name}_start_token_id") is not None else "vision"
        self.put(f"{marker}_start_token")
        self.put(f"{name}_token", kind, count)
        self.put(f"{marker}_end_token")

    def put(self, name: str, kind: str = "text", count: int = 1) -> None:
        """Tokens with the id that the config has under `name`, or else with that of text."""
        token = self._model.token_id(f"{name}_id")
        self.sequences[-1] += [(self._text_id if token is None else token, kind)] * count

    def note(self, name: str, value: Any) -> None:
        self._lists.setdefault(name, []).append(value)
