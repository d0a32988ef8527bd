"""The CONFIG of `show` and `check`."""

import os
from collections.abc import Mapping
from typing import Any

from prelayer.config.reader import read_config
from prelayer.positions.families import known_families

HELP = "a config.json, its folder, or a model type such as qwen2_5_vl for that type's defaults"


def config_of(argument: str) -> Mapping[str, Any]:
    if argument in known_families() and not os.path.exists(argument):
        return {"model_type": argument}
    return read_config(argument)
