#!/bin/sh
# Runs the tests that need a whole vLLM, on the CPU. Usage: test_vllm.sh PYTHON [pytest's arguments]
# vLLM gets an environment of its own, laid over PYTHON's, which is only read and supplies torch and transformers.
# Its wheel's compiled parts, and torchvision's, load only beside a CUDA build of torch, so they are left out.
set -eu
base=$1
shift
pins=scripts/vllm_requirements.txt
environment=$PWD/.venv-vllm
python=$environment/bin/python
purelib='import sysconfig; print(sysconfig.get_path("purelib"))'

base_site=$("$base" -c "$purelib")
recipe=$(echo "$base_site" | cat - "$0" "$pins" | cksum)
if [ "$(cat "$environment/recipe" 2>/dev/null)" != "$recipe" ]; then
  "$base" -m venv --clear --without-pip "$environment"
  site=$("$python" -c "$purelib")
  "$base" -m pip --python "$python" install --quiet --no-deps --no-compile --only-binary :all: --requirement "$pins"
  find "$site/vllm" "$site/torchvision" -name '*.so' -delete
  rm -rf "$site/vllm/vllm-rs" "$site/torchvision.libs"
  : >"$site/torchvision/_meta_registrations.py"
  # This checkout comes first. addsitedir also follows the .pth files of PYTHON's environment.
  printf '%s\n' "$PWD/python" "$PWD/tests/integrations/vllm_engine/stand_in" \
    "import site; site.addsitedir('$base_site')" >"$site/checkout.pth"
  echo "$recipe" >"$environment/recipe"
fi

unset PYTHONDONTWRITEBYTECODE  # each of the many processes would compile vLLM anew
export VLLM_CACHE_ROOT="$environment/cache" VLLM_CONFIG_ROOT="$environment/cache" VLLM_NO_USAGE_STATS=1
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
export VLLM_ENABLE_V1_MULTIPROCESSING=0  # fewer processes, each of which takes long to import vLLM
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
# Without a driver, vLLM keeps Triton on only if the list of devices is empty.
export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
exec "$python" -m pytest tests/integrations/vllm_engine "$@"
