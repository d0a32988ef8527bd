"""The one place where a model's config is read."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prelayer._checks import show
from prelayer._files import read_object
from prelayer.config import hub
from prelayer.config.schema import EngineConfig
from prelayer.registry.fields import HFConfig, is_plain, plain_copy

_SENTENCE_BERT = "sentence_bert_config.json"


def read_config(config: Any) -> Mapping[str, Any]:
    """The fields of config.json, from a dict, a transformers config, the file, its folder or a hub id.

    A `load_config` result gives its current fields. These, and a plain dict, are not copied: do not change
    the result.
    """
    if isinstance(config, EngineConfig):
        return config.model_config.hf_config.as_dict()
    if type(config) is dict and is_plain(config):
        return config
    return config.as_dict() if isinstance(config, HFConfig) else read_with_source(config)[0]


def read_with_source(config: Any) -> tuple[Mapping[str, Any], str]:
    """A copy of the fields, and what messages should call them."""
    source = "config"
    if isinstance(config, str | os.PathLike):
        if hub.is_hub_id(config):
            path, source = hub.fetch(str(config), "config.json"), f"{config}/config.json (hub)"
        else:
            path = _local_file("config", config, "config.json")
            source = str(path)
        config = read_object(path, may_wait=not os.path.isdir(os.path.expanduser(config)))
    elif not isinstance(config, Mapping) and (isinstance(config, type) or not hasattr(config, "to_dict")):
        raise TypeError(f"config must be a dict, a transformers config, a path or a hub id, got {show(config)}")
    fields = plain_copy(config, source)
    if not isinstance(fields, dict):
        raise TypeError(f"{source} must hold named fields, got {show(fields)}")
    return fields, source


def read_sentence_bert(given: Any, config: Any) -> tuple[HFConfig | None, str | None]:
    """A copy of `given`, or else of the file that the folder or hub model `config` has; and any warning."""
    if isinstance(given, Mapping):
        return HFConfig(plain_copy(given, "sentence_bert_config"), "sentence_bert_config: "), None
    path = warning = None
    if isinstance(given, str | os.PathLike):
        path = _local_file("sentence_bert_config", given, _SENTENCE_BERT)
    elif given is not None:
        raise TypeError(f"sentence_bert_config must be a dict or a path, got {show(given)}")
    elif hub.is_hub_id(config):
        path, warning = hub.fetch_optional(config, _SENTENCE_BERT)
    elif isinstance(config, str | os.PathLike):
        beside = Path(os.path.expanduser(config), _SENTENCE_BERT)
        path = beside if os.path.lexists(beside) else None
    named = given is not None and not os.path.isdir(os.path.expanduser(given))
    return (None if path is None else HFConfig(read_object(path, may_wait=named), f"{path}: ")), warning


def _local_file(argument: str, given: str | os.PathLike[str], name: str) -> Path:
    if given == "":
        raise ValueError(f"{argument} must name a file or a folder, got ''")
    path = Path(os.path.expanduser(given))
    if not path.exists():
        why = "no such file or folder"
        if argument == "config" and isinstance(given, str) and not given.lower().endswith(".json"):
            why += " (a hub id is written owner/model, where owner is not the name of a local folder)"
        raise FileNotFoundError(errno.ENOENT, why, os.fspath(given))
    return path / name if path.is_dir() else path
