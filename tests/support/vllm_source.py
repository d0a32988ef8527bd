"""Makes vLLM's own, unmodified model-state code importable. The rest of the engine is mocked."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from benchmarks import peers

_UTILITIES = "vllm/utils/torch_utils.py"


class _Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, members, files):
        self.members, self.files = members, files

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "vllm":
            return None
        for file in (name.replace(".", "/") + ending for ending in (".py", "/__init__.py")):
            if file in self.files:
                return importlib.util.spec_from_file_location(name, peers.ROOT / file)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        def mocked(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock if name[0].isupper() else MagicMock(return_value=None)

        vars(module).update(self.members.get(module.__name__, {}), __getattr__=mocked)


def _dense_positions(out, table, deltas, slots, starts, prefill_lens, num_computed):
    """vLLM's CPU kernel is C++, so this stands in for it, written from its definition."""
    for b, slot in enumerate(slots.tolist()):
        for token in range(starts[b], starts[b + 1]):
            i = num_computed[slot] + token - starts[b]
            in_prompt = i < prefill_lens[slot]
            out[:, token] = table[slot * len(out) :][: len(out), i] if in_prompt else i + deltas[slot]


@contextlib.contextmanager
def vllm_source(device):
    """Within this, `import vllm...` works."""
    if missing := [file for file in (*peers.RUNNER_FILES, _UTILITIES) if not (peers.ROOT / file).exists()]:
        pytest.skip(f"needs vLLM's source, such as {missing[0]}: run python -m benchmarks.peers")
    numpy = pytest.importorskip("numpy")
    triton = pytest.importorskip("triton") if device.type == "cuda" else MagicMock()
    upload = peers.definitions(_UTILITIES, ("async_tensor_h2d",), np=numpy, PIN_MEMORY=device.type == "cuda")
    members = {
        "vllm": {"__version__": peers.VLLM, "_cpu_ops": SimpleNamespace(prepare_mrope_positions_cpu=_dense_positions)},
        "vllm.distributed.kv_transfer.kv_connector.utils": {
            "get_transferred_mrope_position_delta": lambda config, sampling_params: sampling_params.position_delta
        },
        "vllm.envs": {"VLLM_PLUGINS": None},
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.model_executor.models.interfaces": {"SupportsMRoPE": object},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.platform_utils": {"is_uva_available": lambda: True, "is_pin_memory_available": lambda: True},
        "vllm.platforms": {"current_platform": peers.PLATFORM},
        "vllm.utils.torch_utils": {
            "TORCH_DTYPE_TO_ARRAY_TYPECODE": {torch.int32: "i", torch.int64: "q"},
            "async_tensor_h2d": upload.async_tensor_h2d,
        },
    }
    with _importable(members, peers.RUNNER_FILES):
        yield


def vllm_mock(version=peers.VLLM, folder="no-such-folder"):
    """A vLLM in which every name is a mock, for tests that need no source. It says that its own is in `folder`."""
    return _importable({"vllm": {"__version__": version, "__path__": [f"{folder}/vllm"]}}, ())


@contextlib.contextmanager
def _importable(members, files):
    finders, real = list(sys.meta_path), _take_modules()
    sys.meta_path.insert(0, _Package(members, files))
    try:
        yield
    finally:
        sys.meta_path[:] = finders
        _take_modules()
        sys.modules.update(real)


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "vllm"}
