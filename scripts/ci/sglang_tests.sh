#!/usr/bin/env bash
# Tests the SGLang backend against SGLang itself, on the CPU, in an environment that this makes and
# reuses. SGLang compiles its page hashing, so it needs a C++ compiler and OpenSSL's headers.
# Arguments go to pytest; `-m release` runs the tests that each start engines of their own.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

scripts/ci/install_engine.sh sglang
venv=$PWD/.venv-sglang
unset PYTHONDONTWRITEBYTECODE # Otherwise each process would compile its imports again.
export PATH=$venv/bin:$PATH TORCH_EXTENSIONS_DIR=$venv/extensions OMP_NUM_THREADS=1
exec python -m pytest tests/engines/sglang "$@"
