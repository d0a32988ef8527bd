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

    def weights(self) -> Path:
        """Safetensors if there are any. On the hub, this downloads them."""
        if self.repo is not None:
            try:
                return hub.fetch(self.repo, self.prefix + WEIGHTS[0])
            except FileNotFoundError:
                if (file := hub.fetch_optional(self.repo, self.prefix + WEIGHTS[1])[0]) is None:
                    raise
                return file
        for name in WEIGHTS:
            if os.path.lexists(file := self.config.with_name(name)):
                return file
        raise FileNotFoundError(errno.ENOENT, f"holds neither {' nor '.join(WEIGHTS)}", str(self.config.parent))


def find_adapter(path: str | os.PathLike[str]) -> AdapterFolder:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be an adapter's folder or a hub id, got {show(path)}")
    if hub.is_hub_id(path):
        return _on_hub(str(path))
    folder = Path(path)
    if not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "no such adapter folder", str(folder))
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, f"is a file; give the folder that holds {CONFIG}", str(folder))
    if os.path.lexists(folder / CONFIG):
        return AdapterFolder(folder / CONFIG)
    name = _only_subfolder(folder, (file.parent.name for file in folder.glob(f"*/{CONFIG}")))
    if name is None:
        raise FileNotFoundError(errno.ENOENT, f"no {CONFIG} here or in a subfolder", str(folder))
    return AdapterFolder(folder / name / CONFIG)


def _on_hub(repo: str) -> AdapterFolder:
    try:
        return AdapterFolder(hub.fetch(repo, CONFIG), repo)
    except FileNotFoundError as missing:
        import huggingface_hub

        try:
            files = [PurePosixPath(file).parts for file in huggingface_hub.list_repo_files(repo)]
        except Exception:  # the first error says the same, and better
            raise missing from missing.__cause__
        name = _only_subfolder(repo, (parts[0] for parts in files if parts[1:] == (CONFIG,)))
        if name is None:
            raise
    return AdapterFolder(hub.fetch(repo, f"{name}/{CONFIG}"), repo, f"{name}/")


def _only_subfolder(source: Path | str, names: Iterable[str]) -> str | None:
    """PEFT saves an adapter that is not called "default" in a subfolder of its name."""
    visible = sorted(name for name in names if not name.startswith("."))
    if len(visible) > 1:
        raise ValueError(f"{source} holds {len(visible)} adapters, {show(visible)}: give the local folder of one")
    return visible[0] if visible else None
