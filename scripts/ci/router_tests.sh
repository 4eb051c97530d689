#!/usr/bin/env bash
# Tests vllm-router and Dynamo's indexer in front of real vLLM engines. Arguments go to pytest.
# The routers listen on every address, so the tests run in a network namespace with only loopback.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

scripts/ci/install_engine.sh vllm
venv=$PWD/.venv-routers
[[ -x $venv/bin/python ]] || python3 -m venv "$venv"
.venv-vllm/bin/uv pip install --quiet --python "$venv/bin/python" --no-deps \
    --requirement tests/engines/vllm/routers/requirements.txt

export ROUTERS_PYTHON=$venv/bin/python
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh \
    scripts/ci/vllm_tests.sh real -m release -k test_routers "$@"
