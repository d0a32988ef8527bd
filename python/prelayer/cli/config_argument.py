"""The CONFIG of `show` and `check`."""

import os
from collections.abc import Mapping
from typing import Any

from prelayer.config.reader import read_config
from prelayer.registry.table import known_families

HELP = "a config.json, its folder, a hub id, or a model type such as qwen2_5_vl for that type's defaults"


def config_of(argument: str) -> Mapping[str, Any]:
    if not (argument.isidentifier() or argument in known_families()) or os.path.exists(argument):
        return read_config(argument)
    if argument not in known_families():
        known = ", ".join(sorted(known_families()))
        raise ValueError(f"{argument} is no file, no folder and no model type with M-RoPE. Those are: {known}")
    return {"model_type": argument}
