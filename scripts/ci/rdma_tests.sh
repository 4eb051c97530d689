#!/usr/bin/env bash
# Runs the tests of RDMA, and those of a fleet's members again with RDMA on. Arguments go to pytest.
# NIXL runs over UCX's TCP on loopback, unless the first argument is --card.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

if [[ ${1:-} == --card ]]; then
    export GPUCACHE_TEST_CARD=1
    shift
fi
export PATH=$PWD/.venv/bin:$PATH
status=0
python -m pytest -m rdma tests/server/peers/test_rdma.py tests/transport/test_rdma.py \
    tests/cli/test_bench.py "$@" || status=1
GPUCACHE_TEST_RDMA=1 python -m pytest tests/routing/test_members.py tests/server/peers/test_cold.py \
    tests/routing/test_lifetimes.py::test_copies_on_other_members_expire_and_are_erased \
    "$@" || status=1
exit $status
