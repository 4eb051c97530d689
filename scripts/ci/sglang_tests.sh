#!/usr/bin/env bash
# Tests the SGLang backend against SGLang itself, on the CPU, in an environment that this makes and
# reuses. SGLang compiles its page hashing: it needs a C++ compiler and OpenSSL's headers.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

venv=$PWD/.venv-sglang
pins=tests/engines/sglang/requirements.txt
wanted=$({ pwd; cat "$pins" scripts/constraints.txt; } | sha256sum)

if [[ ! -x $venv/bin/python || $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
    python3 -m venv --clear "$venv"
    install=("$venv/bin/python" -m pip install --quiet --no-compile)
    "${install[@]}" --constraint scripts/constraints.txt torch
    "${install[@]}" --no-deps --requirement "$pins" --editable .
    echo "$wanted" > "$venv/installed"
fi

unset PYTHONDONTWRITEBYTECODE # or each start would compile SGLang and torch again
export PATH=$venv/bin:$PATH TORCH_EXTENSIONS_DIR=$venv/extensions
exec python -m pytest tests/engines/sglang "$@"
