"""The `vllm.general_plugins` entry point."""

import importlib
import importlib.abc
import importlib.machinery
import logging
import os
import re
import sys
from types import ModuleType
from typing import Any

from prelayer._checks import show
from prelayer.integrations.vllm.states import CpuRopeState, GpuRopeState, RunnerPromptEmbedsState

# These names are private to vLLM, so only a release whose source they were checked against will do.
_KNOWN_VERSION = re.compile(r"0\.35\.0(\.post\d+)?(\+.*)?")
_REPLACEMENTS: dict[str, tuple[str, type]] = {
    "vllm.v1.worker.gpu.mm.rope": ("RopeState", GpuRopeState),
    "vllm.v1.worker.gpu.model_states.default": ("PromptEmbedsState", RunnerPromptEmbedsState),
    "vllm.v1.worker.cpu.rope": ("RopeState", CpuRopeState),
}

_logger = logging.getLogger("vllm.prelayer")  # under vLLM's, so that it shows in the engine's log


def register() -> bool:
    """Puts prelayer's states into vLLM's runners, if the user asked for that. Returns whether it did.

    Ask with PRELAYER_VLLM=1, or by naming `prelayer` in VLLM_PLUGINS. vLLM calls this in each of its processes.
    """
    if not _is_asked_for():
        return False
    version = importlib.import_module("vllm").__version__
    if not _KNOWN_VERSION.fullmatch(version):
        _logger.warning("prelayer's plugin knows vLLM 0.35.0, but this is %s: nothing was changed", version)
        return False
    for name in _REPLACEMENTS.keys() & sys.modules.keys():
        _replace(sys.modules[name])
    if not any(isinstance(finder, _OnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OnImport())
    return True


def _is_asked_for() -> bool:
    switch = os.environ.get("PRELAYER_VLLM", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"PRELAYER_VLLM must be 0 or 1, got {show(switch)}")
    return switch == "1" if switch else "prelayer" in os.environ.get("VLLM_PLUGINS", "").split(",")


def _replace(module: ModuleType) -> None:
    name, replacement = _REPLACEMENTS[module.__name__]
    if getattr(module, name) is not replacement:
        setattr(module, name, replacement)
        _logger.info("prelayer replaced %s.%s", module.__name__, name)


class _OnImport(importlib.abc.MetaPathFinder):
    """Waits for vLLM to import a runner's module itself.

    Importing it here would load the runners into the front end too, and on a CPU would bind them to helpers that
    vLLM's worker has yet to replace.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _REPLACEMENTS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = _ReplacingLoader(spec.loader)
                return spec
        return None


class _ReplacingLoader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _replace(module)
