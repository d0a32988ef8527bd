"""Print versions, the device and the back end in use."""

import argparse
import json
import platform
from importlib import metadata

import torch

from prelayer._version import __version__
from prelayer.ops import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> int:
    missing = loading.why_no_cuda() or (None if torch.cuda.is_available() else "torch sees no GPU")
    facts = {
        "prelayer": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: _installed(name) for name in ("safetensors", "transformers")},
        "platform": platform.platform(),
        "device": f"cpu ({torch.get_num_threads()} threads)" if missing else f"cuda ({torch.cuda.get_device_name()})",
        "backend": "cpu" if missing else "cuda",
        "backend_reason": missing or "the CUDA library is loaded and torch sees a GPU",
    }
    if args.json:
        print(json.dumps(facts))
    else:
        for name, value in facts.items():
            print(f"{name.replace('_', ' '):16}{value or 'not installed'}")
    return 0


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
