"""A processor's output, read in order: the runs of media tokens in each prompt, and their grids."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from prelayer import _host
from prelayer._checks import bounded, show
from prelayer.positions.inputs.arrays import entries, plain, token_table
from prelayer.positions.inputs.config import MediaConfig
from prelayer.positions.items import Item, Pieces
from prelayer.positions.media import checked_grid, checked_seconds, measured

Run = tuple[str, int, int]  # what the tokens are, offset, length

TOKEN_KINDS = {1: "image", 2: "video", 3: "audio"}  # by their value in mm_token_type_ids
IMAGE_GRID_KEYS = ("image_grid_thw", "target_sizes", "image_grid_hw")
VIDEO_GRID_KEYS = ("video_grid_thw", "target_sizes_videos")
GRID_KEYS = IMAGE_GRID_KEYS + VIDEO_GRID_KEYS
SECONDS_NAMES = ("second_per_grid_ts", "second_per_grids", "video_second_per_grid")
AUDIO_LENGTH_NAMES = ("audio_seqlens", "audio_feature_lengths")


class Source:
    """Hands out each grid and audio length once, to the tokens that come next."""

    def __init__(self, model: MediaConfig, ids: Tensor, outputs: Mapping[str, Any]) -> None:
        self.model, self.ids, self.outputs = model, ids, outputs
        types = outputs.get("mm_token_type_ids")
        self._types = None if types is None else token_table("mm_token_type_ids", types, ids)
        image, video = model.grid_names
        self._grid_size = 3 if image == "image_grid_thw" else 2
        self.names = {"image": image, "video": video, "audio": "audio_seqlens"}
        self.given = {
            "image": entries(image, outputs.get(image)),
            "video": entries(video, outputs.get(video)),
            "audio": _audio_lengths(outputs) if model.has_audio else [],
        }
        self.taken = {"image": 0, "video": 0, "audio": 0}
        self.rows: dict[str, list[int]] = {}  # the row of each entry, for the kinds that were given row by row
        self._seconds = self._read_seconds() if model.family.video == "timed" and self.given["video"] else None

    def id_runs(self, pieces: Pieces, **fields: str) -> list[Run]:
        """Runs of the token ids in these config fields, each under its keyword. An earlier one wins a tie."""
        labels = {self.model.token_id(field): label for label, field in reversed(fields.items())}
        runs = _host.find_runs(self.ids.data_ptr(), pieces, [token for token in labels if token is not None])
        return [(labels[token], offset, length) for token, offset, length in runs]

    def media_runs(self, pieces: Pieces) -> list[Run]:
        if self._types is None:
            return self._runs_from_ids(pieces)
        runs = []
        for value, offset, length in _host.find_runs(self._types.data_ptr(), pieces, None):
            if value not in TOKEN_KINDS or (value == 3 and not self.model.has_audio):
                raise ValueError(f"mm_token_type_ids is {value} at token {offset}, unknown to {self.model.model_type}")
            runs.append((TOKEN_KINDS[value], offset, length))
        if self.given["audio"] and all(kind != "audio" for kind, _, _ in runs):  # types that mark vision only
            runs = sorted(runs + self.id_runs(pieces, audio="audio_token_id"), key=lambda run: run[1])
        return runs

    def padding_runs(self, pieces: Pieces) -> list[Run]:
        """A collator may leave the token types at 0 under the mask."""
        runs = [] if self._types is None else _host.find_runs(self._types.data_ptr(), pieces, list(TOKEN_KINDS))
        typed = [(TOKEN_KINDS[value], offset, length) for value, offset, length in runs]
        kinds = {kind for kind, _, _ in typed}
        return typed + [run for run in self._runs_from_ids(pieces, required=False) if run[0] not in kinds]

    def entry(self, kind: str, number: int) -> tuple[Any, Any]:
        """All that was given for an item."""
        return plain(kind, self.given[kind][number]), self._seconds[number] if kind == "video" and self._seconds else 1

    def measured(self, kind: str) -> list[Item | None]:
        """Every item of this kind, at offset 0. None for an entry of zeros, which stands for no item."""
        given = enumerate(self.given[kind])
        return [None if _is_zeros(plain(kind, entry)) else self._measure(kind, number, 0) for number, entry in given]

    def sizes(self, kind: str) -> list[int]:
        return [item.length if item else 0 for item in self.measured(kind)]

    def keep(self, kind: str, numbers: list[int]) -> None:
        """Forgets the other entries of this kind."""
        self.given[kind] = [self.given[kind][number] for number in numbers]
        if kind in self.rows:
            self.rows[kind] = [self.rows[kind][number] for number in numbers]
        if kind == "video" and self._seconds:
            self._seconds = [self._seconds[number] for number in numbers]

    def left(self, kind: str) -> int:
        return len(self.given[kind]) - self.taken[kind]

    def take(self, kind: str, offset: int, length: int) -> Item:
        """The next item of this kind, for the `length` tokens at `offset`."""
        number = self.taken[kind]
        if number >= len(self.given[kind]):
            raise ValueError(
                f"{kind} {number} has {length} tokens at offset {offset}, but {self.names[kind]} has {number} entries"
            )
        self.taken[kind] += 1
        return self._measure(kind, number, offset)

    def _measure(self, kind: str, number: int, offset: int) -> Item:
        given = self.given[kind][number]
        if kind == "audio":
            count = self.model.audio_tokens(bounded(f"the length of audio {number}", given, 1))
            if count == 0:
                raise ValueError(f"audio {number} has length {given}, which is too short for a token")
            return Item(kind, number, offset, audio=count)
        seconds = checked_seconds(kind, number, self._seconds[number]) if kind == "video" and self._seconds else 1.0
        return measured(self.model, kind, number, offset, checked_grid(kind, number, given, self._grid_size), seconds)

    def take_run(self, kind: str, offset: int, length: int) -> list[Item]:
        """One item, or several with no token between them."""
        items = [self.take(kind, offset, length)]
        while items[-1].stop < offset + length and self.left(kind):
            items.append(self.take(kind, items[-1].stop, length))
        if items[-1].stop != offset + length:
            error = self.mismatch(kind, items[0].number, items[0].length, offset, length)
            if len(items) > 1:
                error = ValueError(f"{error}; with the next {len(items) - 1} it needs {items[-1].stop - offset}")
            raise error
        return items

    def mismatch(self, kind: str, number: int, needed: object, offset: int | None, found: object) -> ValueError:
        given, place = show(self.given[kind][number]), "" if offset is None else f" at offset {offset}"
        needs = f"{kind} {number} needs {needed} tokens ({self.names[kind]}[{number}] is {given})"
        return ValueError(f"{needs}, but the prompt has {found}{place}")

    def finish(self) -> None:
        for kind, number in self.taken.items():
            if self.left(kind):
                found = f"0: its tokens account for {number} of {len(self.given[kind])} entries"
                raise self.mismatch(kind, number, self.take(kind, 0, 0).length, None, found)

    def _runs_from_ids(self, pieces: Pieces, required: bool = True) -> list[Run]:
        fields = {"image": "image_token_id", "video": "video_token_id"}
        for kind, field in fields.items():
            if required and self.given[kind] and self.model.family.video and self.model.token_id(field) is None:
                raise ValueError(f"config has no {field}, so {kind}s can only be found from mm_token_type_ids")
        if self.model.has_audio:
            fields["audio"] = "audio_token_id"
        if self.model.family.video != "image_frames":
            return self.id_runs(pieces, **fields)
        runs, depth = [], 0
        marked = self.id_runs(pieces, **fields, start="video_start_token_id", end="video_end_token_id")
        for label, offset, length in marked:
            if label in fields:
                runs.append(("video" if depth > 0 else label, offset, length))
            else:
                depth += length if label == "start" else -length
        return runs

    def _read_seconds(self) -> list[Any] | None:
        name = next((name for name in SECONDS_NAMES if self.outputs.get(name) is not None), None)
        count = len(self.given["video"])
        if name is None:
            if self.model.has_audio:
                raise ValueError(f"{self.model.model_type} needs video_second_per_grid for its {count} videos")
            return None
        seconds = entries(name, self.outputs[name])
        if len(seconds) != count:
            raise ValueError(f"{name} has {len(seconds)} entries, but video_grid_thw has {count}")
        return seconds


def _is_zeros(entry: Any) -> bool:
    values = entry if isinstance(entry, list | tuple) and entry else [entry]
    return all(type(value) is int and value == 0 for value in values)


def _audio_lengths(outputs: Mapping[str, Any]) -> list[Any]:
    for name in AUDIO_LENGTH_NAMES:
        if outputs.get(name) is not None:
            return entries(name, outputs[name])
    mask = outputs.get("feature_attention_mask")
    return [] if mask is None else token_table("feature_attention_mask", mask).sum(1).tolist()
