#!/bin/sh
# Installs the wheel, the sdist and this repository's HEAD, each into a new environment outside the checkout,
# and serves the built-in example from each. Usage: check_packages.sh PYTHON, after `make dist`.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for source in "$root"/dist/*.whl "$root"/dist/*.tar.gz "git+file://$root"; do
  echo "== $source"
  "$python" -m venv --clear venv
  # Borrows torch and transformers from PYTHON. Its .pth files are not read, so its own prelayer stays hidden.
  "$python" -c 'import pathlib, torch, transformers
for module in torch, transformers: print(pathlib.Path(module.__file__).parents[1])' \
    >"$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
  venv/bin/python -m pip install --quiet --no-deps --ignore-installed "$source"
  venv/bin/python -c 'import pathlib, sys, prelayer
folder = pathlib.Path(prelayer.__file__).parent
if not folder.is_relative_to(sys.prefix) or not (folder / "py.typed").exists(): sys.exit(f"bad install in {folder}")'
  venv/bin/prelayer generate --no-compile --json >answers.jsonl
  cat answers.jsonl
  grep -q Paris answers.jsonl
done
