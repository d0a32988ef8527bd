"""Finds the two files of a PEFT adapter, on disk or on the Hugging Face Hub."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from prelayer._checks import show
from prelayer.config import hub

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFolder(NamedTuple):
    config: Path
    repo: str | None = None
    prefix: str = ""  # within the repo: nothing, or a subfolder and a slash
    revision: str | None = None

    def weights(self) -> Path:
        """Safetensors if there are any. On the hub, this downloads them."""
        if self.repo is not None:
            safe, pickled = (self.prefix + name for name in WEIGHTS)
            try:
                return hub.fetch(self.repo, safe, self.revision)
            except FileNotFoundError as error:
                if not hub.is_absent(error, self.repo, safe, self.revision):  # a .bin beside them may be older
                    raise
            return hub.fetch(self.repo, pickled, self.revision)
        for name in WEIGHTS:
            if os.path.lexists(file := self.config.with_name(name)):
                return file
        raise FileNotFoundError(errno.ENOENT, f"holds neither {' nor '.join(WEIGHTS)}", str(self.config.parent))


def find_adapter(
    path: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None
) -> AdapterFolder:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be an adapter's folder or a hub id, got {show(path)}")
    for name, value in (("revision", revision), ("subfolder", subfolder)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, got {show(value)}")
    if (inner := PurePosixPath(subfolder or "")).is_absolute() or ".." in inner.parts:
        raise ValueError(f"subfolder must lie within the adapter's folder, got {show(subfolder)}")
    if hub.is_hub_id(path):
        return _on_hub(str(path), revision, "".join(f"{part}/" for part in inner.parts))
    if revision is not None:
        raise ValueError(f"revision is {show(revision)}, but {path} is a local path, not a hub id")
    folder = Path(path, inner)
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "no such adapter folder", str(folder))
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, f"is a file; give the folder that holds {CONFIG}", str(folder))
    if os.path.lexists(folder / CONFIG):
        return AdapterFolder(folder / CONFIG)
    only = _only_subfolder(folder, (file.parent.name for file in folder.glob(f"*/{CONFIG}")))
    if only is None:
        raise FileNotFoundError(errno.ENOENT, f"no {CONFIG} here or in a subfolder", str(folder))
    return AdapterFolder(folder / only / CONFIG)


def _on_hub(repo: str, revision: str | None, prefix: str) -> AdapterFolder:
    try:
        return AdapterFolder(hub.fetch(repo, prefix + CONFIG, revision), repo, prefix, revision)
    except FileNotFoundError as error:
        if prefix or not hub.is_absent(error, repo, CONFIG, revision):
            raise
        name = _only_subfolder(repo, (file.partition("/")[0] for file in hub.list_files(repo, revision, f"*/{CONFIG}")))
        if name is None:
            raise
    return _on_hub(repo, revision, f"{name}/")


def _only_subfolder(source: Path | str, names: Iterable[str]) -> str | None:
    """PEFT saves an adapter that is not called "default" in a subfolder of its name."""
    visible = sorted(name for name in names if not name.startswith("."))
    if len(visible) > 1:
        raise ValueError(f"{source} holds {len(visible)} adapters, {show(visible)}: give the subfolder of one")
    return visible[0] if visible else None
