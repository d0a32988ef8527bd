"""The one place where a model's config is read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prelayer._checks import show
from prelayer._files import read_object


def read_config(config: Any) -> Mapping[str, Any]:
    """The fields of config.json, from a dict, a transformers config, the file or its folder.

    The result may be the caller's own dict: do not change it.
    """
    if isinstance(config, Mapping):
        return config
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        return read_object(path / "config.json" if path.is_dir() else path)
    if callable(getattr(config, "to_dict", None)):
        return dict(config.to_dict())
    raise TypeError(f"config must be a dict, a transformers config or a path, got {show(config)}")
