"""Stands for a model and for the settings that bear on all its answers, without loading it."""

import functools
import os
from pathlib import Path

from transformers.utils import cached_file

from prelayer._files import read_object
from prelayer.adapters.folders import CONFIG
from prelayer.batch.contents import content_of, stamp_of
from prelayer.batch.keys import digest_of
from prelayer.batch.settings import Settings

# What transformers reads, and not what a trainer leaves beside it.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_TEXT = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "added_tokens.json", "special_tokens_map.json")
_OTHERS = ("config.json", "*_config.json", "chat_template.*", "additional_chat_templates/*")


class ModelIdentity:
    """A hub model is known by its commit, and a folder by its files' content, wherever it lies."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._paths: list[Path] = []
        self._names: list[object] = [settings.dtype, settings.ignore_eos, settings.seed, settings.chat_template]
        try:
            self._add(settings.model)
        except Exception as error:  # the hub client has its own
            raise ValueError(f"model {settings.model} cannot be loaded: {error}") from error
        self.stamp = digest_of([self._names, stamp_of(self._paths)])

    @functools.cached_property
    def digest(self) -> str:
        return digest_of([self._names, content_of(self._paths)])

    def matches(self, digest: str, stamp: str) -> bool:
        """An answer with this very stamp has the digest already, so the weights are not read."""
        if stamp == self.stamp:
            vars(self).setdefault("digest", digest)
        return digest == self.digest

    def check_unchanged(self) -> None:
        if ModelIdentity(self._settings).stamp != self.stamp:
            raise OSError(f"model {self._settings.model} changed while it was loading")

    def _add(self, name: str) -> None:
        if os.path.isdir(name):
            folder = Path(name)
            patterns = *_WEIGHTS, *_TEXT, *_OTHERS, *["*.py"] * self._settings.trust_remote_code
            paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
            self._paths += paths
            self._names += [path.name for path in paths]
        else:
            config = cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False)
            folder = Path(config or cached_file(name, CONFIG)).parent
            self._names.append(folder.name)  # the cache has a folder for each commit
        if (folder / CONFIG).exists() and not (folder / "config.json").exists():  # a LoRA
            self._add(read_object(folder / CONFIG)["base_model_name_or_path"])
