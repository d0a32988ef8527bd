#!/bin/sh
# Installs the wheel, the sdist and this repository's HEAD, each with the `generate` extra into a new environment
# outside the checkout, and runs the demo's job from each. Usage: check_packages.sh PYTHON, after `make dist`.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$root/examples/demo" .
# PYTHON's own environment would hide a dependency that the package fails to ask for, so take the one that made it.
base=$("$python" -c 'import sys; print(sys.base_prefix)')/bin/python3

for source in "file://$(echo "$root"/dist/*.whl)" "file://$(echo "$root"/dist/*.tar.gz)" "git+file://localhost$root"; do
  echo "== $source"
  rm -rf .venv
  sh "$root/scripts/make_venv.sh" "$base"
  .venv/bin/python -m pip install --quiet "prelayer[generate] @ $source"
  .venv/bin/python -c 'import pathlib, sys, prelayer
folder = pathlib.Path(prelayer.__file__).parent
if not folder.is_relative_to(sys.prefix) or not (folder / "py.typed").exists(): sys.exit(f"bad install in {folder}")'
  .venv/bin/python demo/pictures.py
  .venv/bin/prelayer generate --model HuggingFaceTB/SmolVLM-256M-Instruct --requests demo/requests.jsonl --json >answers
  .venv/bin/prelayer generate --json >>answers # the built-in example, whose files the package must hold
  cat answers
  for word in red rouge triangle green Paris; do grep -qiw "$word" answers; done
done
