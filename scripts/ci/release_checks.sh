#!/usr/bin/env bash
# The long checks that a release must pass besides .ci/run. They need what .ci/run needs.
#
#   release_checks.sh           runs them in full; the fault campaign alone takes 30 minutes
#   release_checks.sh --short   tries this script in minutes: it makes short campaigns, only lists
#                               the long tests, and leaves out Soft-RoCE and vm_regression.py
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

case $* in
    "") minutes=30 seeds=10000 inputs=10000000 pytest_flags=() ;;
    --short) minutes=1 seeds=20 inputs=20000 pytest_flags=(--collect-only) ;;
    *)
        echo "usage: $0 [--short]" >&2
        exit 2
        ;;
esac

step_limit=4h
source scripts/ci/steps.sh
export PATH=$PWD/.services/path:$PATH
unset PYTHONDONTWRITEBYTECODE # Otherwise each process would compile its imports again.
evidence=$(mktemp -d -t gpucache-release-XXXXXX)
echo "Logs and findings are kept in $evidence"

start services scripts/ci/install_services.sh
start install python3 scripts/run.py install
finish

start kubernetes scripts/ci/install_kubernetes.sh
finish

# The campaign fails on a late call, so it has the machine to itself.
start campaign .venv/bin/python scripts/ci/campaign.py --minutes $minutes --output "$evidence/campaign"
finish

start simulation .venv/bin/python -m gpucache.testing.simulation --seeds $seeds
start fuzzing .venv/bin/python scripts/ci/fuzz_parsers.py --inputs $inputs --keep "$evidence/fuzzing"
finish

start "long tests" python3 scripts/run.py test --quiet -m release "${pytest_flags[@]}"
finish

start "SGLang variants" scripts/ci/sglang_tests.sh --quiet -m release "${pytest_flags[@]}"
finish

start "vLLM 0.32" scripts/ci/vllm_tests.sh 0.32 --quiet "${pytest_flags[@]}"
start "vLLM 0.35" scripts/ci/vllm_tests.sh 0.35 --quiet "${pytest_flags[@]}"
start "vLLM 0.36" scripts/ci/vllm_tests.sh 0.36 --quiet "${pytest_flags[@]}"
finish

start "vLLM's models" scripts/ci/vllm_tests.sh 0.32 --quiet -m release "${pytest_flags[@]}"
finish

start routers scripts/ci/router_tests.sh --quiet "${pytest_flags[@]}"
finish

if (($# == 0)); then
    start Soft-RoCE scripts/ci/soft_roce.sh --quiet
    finish

    profile=cpu
    nvidia-smi > /dev/null 2>&1 && profile=gpu
    start regression python3 scripts/ci/vm_regression.py \
        --offline --profile $profile --output "$evidence/regression"
    finish
fi
