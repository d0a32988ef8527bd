#!/bin/sh
# Runs the core's tests on the wheel, beside the oldest versions that it declares and beside the newest torch that
# has been tried. Usage: check_versions.sh PYTHON, after `make dist`. Each torch from PyPI takes about 6 GB.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for versions in "torch==2.10.0 safetensors==0.5.0" "torch==2.16.0 safetensors==0.7.0"; do
  echo "== $versions"
  "$1" -m venv --clear "$work/venv"
  python=$work/venv/bin/python
  # shellcheck disable=SC2086
  "$python" -m pip install --quiet --no-compile $versions "$root"/dist/*.whl
  (cd "$work" && "$python" -m prelayer info) # before pytest brings what the wheel may have failed to ask for
  "$python" -m pip install --quiet pytest hypothesis numpy
  # These need no transformers, which would ask for a newer safetensors.
  (cd "$root" && "$python" -m pytest -q -m "not weights" tests/adapters/test_files.py tests/adapters/test_limits.py \
    tests/state/test_step_properties.py tests/state/test_results.py \
    tests/ops/test_bad_input.py tests/ops/test_direct.py tests/ops/test_merge_embeds.py tests/rotary/test_rotary.py \
    tests/rotary/test_buffers.py tests/rotary/test_compiled_views.py tests/rotary/test_dtensor.py \
    tests/rotary/test_gradients.py tests/ops/test_fuzz_compiled.py tests/ops/test_toolchain.py \
    tests/state/test_media.py)
done
