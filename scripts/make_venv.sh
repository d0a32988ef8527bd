#!/bin/sh
# Makes .venv with a torch that fits this machine. Usage: make_venv.sh PYTHON
set -eu
python=$1
torch_version=2.13.0
# Prints the folder that holds torch, if it is new enough.
find_torch='import pathlib, torch; assert torch.__version__ >= (2, 10); print(pathlib.Path(torch.__file__).parents[1])'

[ -x .venv/bin/python ] || "$python" -m venv .venv
if .venv/bin/python -c "$find_torch" >/dev/null 2>&1; then
  exit 0
elif folder=$("$python" -c "$find_torch" 2>/dev/null); then
  echo "Using the torch in $folder"
  echo "$folder" >"$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/base-torch.pth"
elif nvidia-smi -L >/dev/null 2>&1; then
  echo "Installing torch $torch_version for CUDA"
  .venv/bin/python -m pip install --quiet "torch==$torch_version"
else
  # Without +cpu, pip takes a CUDA build of several gigabytes. Try the sources that pip knows, then PyTorch's.
  echo "Installing torch $torch_version for the CPU"
  .venv/bin/python -m pip install --quiet "torch==$torch_version+cpu" 2>/dev/null ||
    .venv/bin/python -m pip install --quiet "torch==$torch_version+cpu" --extra-index-url https://download.pytorch.org/whl/cpu
fi
