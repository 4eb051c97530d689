#!/usr/bin/env bash
# Tests the vLLM connector against vLLM itself, on the CPU, in an environment that this makes and
# reuses. Usage: vllm_tests.sh [0.32|0.35|0.36|real] [arguments of pytest]. By default all three
# versions run. `real` runs only the tests of 0.32 that start real engines.
#
# vLLM 0.35 and 0.36 are built for CUDA only, so their schedulers are tested but no engine starts.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

versions=(0.36 0.35 0.32)
if [[ ${1:-} == 0.3[256] ]]; then
    versions=("$1")
    shift
elif [[ ${1:-} == real ]]; then
    versions=(0.32) only_real=1
    shift
fi

scripts/ci/install_engine.sh vllm
venv=$PWD/.venv-vllm
unset PYTHONDONTWRITEBYTECODE # Otherwise each process would compile its imports again.
export PATH=$venv/bin:$PATH VLLM_NO_USAGE_STATS=1 VLLM_TARGET_DEVICE=cpu OMP_NUM_THREADS=1
for version in "${versions[@]}"; do
    echo "vLLM $version"
    export VLLM_CACHE_ROOT=$venv/cache/$version # The versions would overwrite each other's files.
    if [[ $version == 0.32 ]]; then
        # Status 5 says that the arguments chose no test, which may hold for one of the folders.
        toy=5 real=0
        [[ -n ${only_real:-} ]] || { python -m pytest tests/engines/vllm "$@" && toy=0 || toy=$?; }
        python -m pytest tests/engines/vllm/real "$@" || real=$?
        [[ "$toy $real" =~ ^(0 [05]|5 0)$ ]] || exit 1
    else
        PYTHONPATH=$venv/$version python -m pytest tests/engines/vllm "$@"
    fi
done
