#!/bin/sh
# Runs the kernels' tests, bad indices included, under compute-sanitizer. Usage: sanitize_gpu.sh [TOOL...]
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- memcheck racecheck
# Each tensor gets an allocation of its own, so that a stray access lands in no other.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 PRELAYER_REQUIRE_GPU=1 PRELAYER_EXAMPLES="${PRELAYER_EXAMPLES:-10}"

for tool in "$@"; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --kernel-name kns=prelayer \
    "${PYTHON:-python}" -m pytest -q -m "gpu and not compiles" -k "not graph_replay and not one_launch" --tb=short \
    ${TESTS:-tests/ops/test_bad_input.py tests/state/test_step_properties.py tests/rotary/test_rotary.py \
      tests/rotary/test_cache.py tests/rotary/test_gradients.py tests/state/test_media.py}
done
