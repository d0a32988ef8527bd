"""The limits on pixels. They are counted in a worker process, which reads one request at a time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MAX_PIXELS = 2**26  # of an image or a frame, as it is shown and as it is resized
MAX_REQUEST_PIXELS = 2**30  # of all the images and sampled frames of a request, likewise

_REQUEST_PIXELS: Counter[str] = Counter()


def start_request() -> None:
    _REQUEST_PIXELS.clear()


def pixels_left() -> int:
    return MAX_REQUEST_PIXELS - _REQUEST_PIXELS["has"]


def check_pixels(width: int, height: int, verb: str = "has") -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it {verb} {width} x {height} pixels, over the limit of {MAX_PIXELS}")


def count_pixels(width: int, height: int, num_frames: int = 1, verb: str = "has") -> None:
    check_pixels(width, height, verb)
    _REQUEST_PIXELS[verb] += width * height * num_frames
    if (total := _REQUEST_PIXELS[verb]) > MAX_REQUEST_PIXELS:
        raise ValueError(f"with it the request {verb} {total} pixels, over the limit of {MAX_REQUEST_PIXELS}")


def limit_resizing() -> None:
    """For the rest of this process. Each processor has its own rule for sizes, but all resize with Pillow or torch."""
    own = Image.Image.resize

    def resize(image: Image.Image, size: tuple[int, int], *args: int, **kwargs: float) -> Image.Image:
        count_pixels(*size, 1, "would be resized to")
        return own(image, size, *args, **kwargs)  # type: ignore[arg-type]

    Image.Image.resize = resize  # type: ignore[assignment, method-assign]
    _LimitedInterpolation().__enter__()


class _LimitedInterpolation(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is functional.interpolate and isinstance(size := (kwargs or {}).get("size"), Sequence):
            count_pixels(size[-1], size[-2], math.prod(args[0].shape[:-3]), "would be resized to")
        return func(*args, **kwargs or {})
