"""Builds the three native libraries with ninja.

prelayer/_ops_cpu.so     op schemas and CPU kernels, on torch's stable ABI
prelayer/_ops_cuda.so    CUDA kernels, likewise
prelayer/_host.*.so      the pybind11 module, for one Python version

PRELAYER_CUDA=1 or 0 forces the CUDA library on or off; by default it is built if torch has CUDA and nvcc is
found. TORCH_CUDA_ARCH_LIST ("8.0 9.0+PTX") picks its targets, and MAX_JOBS limits ninja.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10
# Fused multiply-adds would make results depend on the processor.
CXX_FLAGS = "-std=c++20 -O3 -fPIC -fvisibility=hidden -ffp-contract=off -fno-trapping-math -fno-strict-aliasing -Wall"
NVCC_FLAGS = "-std=c++20 -O3 --expt-relaxed-constexpr -lineinfo --threads 0 -Xcompiler -fPIC,-fvisibility=hidden"


@functools.cache
def find_torch() -> Path | None:
    """The folder of the installed torch. pip's build isolation hides it through variables, which -E ignores."""
    code = "import importlib.util; spec = importlib.util.find_spec('torch'); print(spec and spec.origin or '')"
    for flags in ([], ["-E"]):
        folder = Path(subprocess.check_output([sys.executable, *flags, "-c", code], text=True).strip()).parent
        if (folder / "include/torch/csrc/stable/c/shim.h").exists():
            return folder
    return None


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which(f"{home}/bin/nvcc" if home else "nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def wants_cuda() -> bool:
    choice = os.environ.get("PRELAYER_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"PRELAYER_CUDA must be 0 or 1, got {choice!r}")
    if choice == "1" and not find_nvcc():
        raise SystemExit("PRELAYER_CUDA=1, but nvcc is not on PATH or under CUDA_HOME")
    torch = find_torch()
    return choice == "1" if choice else bool(torch and (torch / "lib/libtorch_cuda.so").exists() and find_nvcc())


def cuda_targets(nvcc: str) -> str:
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        targets = re.split(r"[;, ]+", listed.strip().replace(".", ""))
    else:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        targets = [target for target in ("70", "75", "80", "90", "100", "110", "120") if f"sm_{target}" in known]
        targets[-1] += "+PTX"
    flags = []
    for target in targets:
        number = target.removesuffix("+PTX")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if target != number:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return " ".join(flags)


def escape(path: Path | str) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def quote(path: Path | str) -> str:
    return shlex.quote(str(path)).replace("$", "$$")


class NinjaBuild(build_ext):
    """torch's own BuildExtension cannot build CUDA code beside a CPU-only torch, as a release needs to."""

    def get_ext_filename(self, fullname: str) -> str:
        if "_ops_" in fullname:  # no Python in them, so no version tag
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def rules(self) -> list[str]:
        import pybind11

        torch = find_torch()
        if torch is None:
            raise SystemExit("prelayer needs torch 2.10 or later to build")
        cxx = os.environ.get("CXX", "c++")
        flags = f"{STABLE_ABI} -isystem {quote(torch / 'include')}"
        host_flags = f"-isystem {quote(pybind11.get_include())} -isystem {quote(sysconfig.get_path('include'))}"
        # For DLPack's header. It comes last because torch brings a pybind11 of its own.
        host_flags += f" -idirafter {quote(torch / 'include')}"
        cxx_flags = f"{CXX_FLAGS} {os.environ.get('CXXFLAGS', '')}"
        link = f"{cxx} -shared $in -o $out {os.environ.get('LDFLAGS', '')}"
        link_torch = f"-L{quote(torch / 'lib')} -ltorch_cpu"
        commands = {
            "compile_ops_cpu": f"{cxx} {cxx_flags} {flags} -MMD -MF $out.d -c $in -o $out",
            "compile_host": f"{cxx} {cxx_flags} {host_flags} -MMD -MF $out.d -c $in -o $out",
            "link_host": link,
            "link_ops_cpu": f"{link} {link_torch}",
        }
        if wants_cuda() and (nvcc := find_nvcc()):
            cuda_flags = f"{NVCC_FLAGS} {cuda_targets(nvcc)} {os.environ.get('NVCCFLAGS', '')}"
            commands["compile_cu"] = f"{quote(nvcc)} {cuda_flags} -MMD -MF $out.d -c $in -o $out"
            # Through nvcc, which knows where its headers and its static runtime are.
            commands["compile_ops_cuda"] = (
                f"{quote(nvcc)} -std=c++20 -O3 -Xcompiler {','.join(CXX_FLAGS.split()[2:])} {flags}"
                " -MMD -MF $out.d -c $in -o $out"
            )
            commands["link_ops_cuda"] = f"{quote(nvcc)} -shared $in -o $out -Xlinker --exclude-libs,ALL {link_torch}"
        depfile = "\n  depfile = $out.d\n  deps = gcc"
        return [
            f"rule {name}\n  command = {command}{depfile if name.startswith('compile') else ''}"
            for name, command in commands.items()
        ]

    def build_extensions(self) -> None:
        import ninja

        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        lines = self.rules()
        for extension in self.extensions:
            name = extension.name.removeprefix("prelayer._")
            objects = [escape(folder / f"{source}.o") for source in extension.sources]
            for source, target in zip(extension.sources, objects, strict=True):
                kind = "cu" if source.endswith(".cu") else name
                lines.append(f"build {target}: compile_{kind} {escape(Path(source).resolve())}")
            library = escape(Path(self.get_ext_fullpath(extension.name)).resolve())
            lines.append(f"build {library}: link_{name} {' '.join(objects)}")
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        subprocess.run([shutil.which("ninja") or f"{ninja.BIN_DIR}/ninja", "-C", folder, *jobs], check=True)


def library(name: str, *patterns: str) -> Extension:
    return Extension(f"prelayer.{name}", sorted(str(path) for pattern in patterns for path in Path().glob(pattern)))


extensions = [
    library("_host", "torch_ext/host_*.cpp", "csrc/host/*.cpp"),
    library("_ops_cpu", "torch_ext/library.cpp", "torch_ext/cpu.cpp", "csrc/cpu/*.cpp"),
]
if wants_cuda():
    extensions.append(library("_ops_cuda", "torch_ext/cuda.cpp", "csrc/cuda/*.cu"))

setup(
    ext_modules=extensions,
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=[] if find_torch() else ["torch>=2.10"],
)
