"""Checks what a processor returned for one prompt, and cuts it into the items that a vision encoder encodes."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prelayer._checks import raise_if_out_of_memory, show
from prelayer.engine.cache.sizing import TOKEN_TYPES
from prelayer.engine.inputs.digests import digest_of
from prelayer.positions.build import build_layout
from prelayer.positions.layout import Layout

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_TIMES = "second_per_grid_ts"  # it moves positions, and leaves the features as they are
_IGNORED = ("input_ids", "video_metadata", "labels")


class Item(NamedTuple):
    """An image or a video of a model with grids. In any other model, all the images or all the videos."""

    inputs: dict[str, Tensor]
    token_id: int
    places: Tensor  # of its tokens in the prompt
    digest: bytes  # equal digests give equal features
    group: tuple[object, ...]  # items of one group are encoded together


class Media(NamedTuple):
    token_ids: Tensor  # [1, n]
    inputs: dict[str, Tensor]  # all that the model would be given beside the ids
    items: list[Item]
    layout: Layout | None
    fault: Exception | None = None  # why there are no items. model.generate may still take the inputs


class UnplacedError(ValueError):
    """The media may be sound, but their model does not put them under placeholder tokens."""


@dataclasses.dataclass(eq=False)
class Features:
    """Of one item, shared by all prompts that show it, and freed with the last of them."""

    digest: bytes
    token_id: int
    num_tokens: int
    group: tuple[object, ...]
    inputs: dict[str, Tensor]  # on the device, and empty once they are encoded
    rows: Tensor = dataclasses.field(init=False)  # [tokens, hidden], and then any deepstack levels


def text_layout(model: PreTrainedModel) -> Layout:
    """An empty prompt, which tells the axes and the dtype of the model's positions."""
    try:
        return build_layout(model.config, [0])
    except ValueError:  # axes that we cannot place. Text is alike on all of them, and the probe refuses media
        return Layout.text(1, 1)


class MediaReader:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config
        self._name, self._dtype = type(model).__name__, model.dtype
        self._token_ids = {kind: getattr(config, f"{kind}_token_id", None) for kind in PIXELS}
        taken = inspect.signature(model.forward).parameters
        self._known = {*taken, *TOKEN_TYPES}
        self._fields = config.to_dict() if text_layout(model).num_dims > 1 else None
        self.needs_token_types = "mm_token_type_ids" in taken and self._fields is not None
        self._merge = getattr(getattr(config, "vision_config", None), "spatial_merge_size", 1)

    def read(self, token_ids: list[int], media: object) -> Media | None:
        """None if there are no pixels."""
        if not isinstance(media, Mapping):
            raise TypeError(f"media must be a dict of what the processor returned, got {show(media)}")
        try:
            return self._split(token_ids, media)
        except (TypeError, ValueError) as error:
            given = {name: value for name, value in media.items() if value is not None and name not in _IGNORED}
            return Media(torch.tensor([token_ids], dtype=torch.int64, device="cpu"), given, [], None, error)

    def _split(self, token_ids: list[int], media: Mapping[str, object]) -> Media | None:
        inputs = self._checked_inputs(media, len(token_ids))
        kinds = [kind for kind, name in PIXELS.items() if name in inputs]
        if not kinds:
            if others := sorted(set(inputs) - set(TOKEN_TYPES)):
                if any(inputs[name].is_floating_point() and inputs[name].dim() > 1 for name in others):
                    raise UnplacedError(f"it takes {', '.join(others)}, and not {' or '.join(PIXELS.values())}")
                raise ValueError(f"media has {', '.join(others)}, but no {' or '.join(PIXELS.values())}")
            return None
        ids = torch.tensor([token_ids], dtype=torch.int64, device="cpu")
        items = [item for kind in kinds for item in self._items(kind, ids[0], inputs)]
        layout = None if self._fields is None else build_layout(self._fields, ids, **inputs)
        return Media(ids, inputs, sorted(items, key=lambda item: int(item.places[0])), layout)

    def _checked_inputs(self, media: Mapping[str, object], num_tokens: int) -> dict[str, Tensor]:
        inputs = {}
        for name, value in media.items():
            if value is None or name in _IGNORED:
                continue
            if name not in self._known:
                raise ValueError(f"media has {show(name)}, which {self._name} does not take")
            try:
                tensor = torch.as_tensor(value).detach()
            except (RuntimeError, TypeError, ValueError) as error:
                raise_if_out_of_memory(error)
                raise TypeError(f"media[{name!r}] must be a tensor, got {show(value)}") from error
            if name in (*TOKEN_TYPES, "attention_mask"):
                if tensor.numel() != num_tokens:
                    raise ValueError(f"media[{name!r}] has shape {list(tensor.shape)}, for {num_tokens} token_ids")
                tensor = tensor.reshape(1, num_tokens)
            inputs[name] = self._checked_pixels(name, tensor) if name in PIXELS.values() else tensor.cpu()
        if "attention_mask" in inputs and not inputs.pop("attention_mask").all():
            raise ValueError("media['attention_mask'] marks padding: give each prompt without any")
        return inputs

    def _checked_pixels(self, name: str, pixels: Tensor) -> Tensor:
        if pixels.dim() < 2 or not pixels.numel() or not pixels.is_floating_point():
            raise ValueError(f"media[{name!r}] must hold floats, got {pixels.dtype} of shape {list(pixels.shape)}")
        pixels = pixels.to(self._dtype)
        if not all(bound.isfinite() for bound in pixels.aminmax()):
            raise ValueError(f"media[{name!r}] must be finite as {self._dtype}, with no NaN or infinity")
        return pixels

    def _items(self, kind: str, ids: Tensor, inputs: dict[str, Tensor]) -> list[Item]:
        token_id, places = self._placeholders(kind, ids, inputs)
        own = {
            n: t for n, t in inputs.items() if n not in (*TOKEN_TYPES, _TIMES) and ("video" in n) == (kind == "video")
        }
        pixels, grids = PIXELS[kind], f"{kind}_grid_thw"
        if self._fields is not None and set(own) == {pixels, grids} and own[grids].shape[1:] == (3,):
            patches = own[grids].prod(1).tolist()
            if sum(patches) != len(own[pixels]):
                raise ValueError(f"media[{pixels!r}] has {len(own[pixels])} patches, but {grids} has {sum(patches)}")
            counts = [count // self._merge**2 for count in patches]
            if sum(counts) == len(places) and min(counts) > 0:
                parts = zip(own[pixels].split(patches), own[grids].split(1), places.split(counts), strict=True)
                group = kind, own[pixels].shape[1:]
                return [_item({pixels: part, grids: grid}, token_id, at, group) for part, grid, at in parts]
        # Only the model knows how many rows these give. Among equals, a wrong count cannot hide behind another's.
        return [_item(own, token_id, places, (kind, len(places), *sorted((n, t.shape) for n, t in own.items())))]

    def _placeholders(self, kind: str, ids: Tensor, inputs: dict[str, Tensor]) -> tuple[int, Tensor]:
        token_id = self._token_ids[kind]
        if token_id is None:
            raise UnplacedError(f"it has no {kind}_token_id to put features under")
        is_own = ids == token_id
        if self._fields is not None and "mm_token_type_ids" in inputs:  # GLM puts image tokens under videos too
            is_known = (ids == self._token_ids["image"]) | is_own
            is_own = is_known & (inputs["mm_token_type_ids"][0] == (1 if kind == "image" else 2))
        places = is_own.nonzero()[:, 0]
        if not len(places):
            raise ValueError(f"media has {PIXELS[kind]}, but token_ids has no {kind} token ({token_id})")
        return int(ids[places[0]]), places


def _item(inputs: dict[str, Tensor], token_id: int, places: Tensor, group: tuple[object, ...]) -> Item:
    return Item(inputs, token_id, places, digest_of({**inputs, "rows": torch.tensor(len(places))}), group)
