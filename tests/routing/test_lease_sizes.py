from types import SimpleNamespace

import pytest

from gpucache.routing.transfers.plan import Call, lease_blocks
from tests.support.blocks import contract_of

KIB, GIB = 1 << 10, 1 << 30


@pytest.mark.parametrize(
    ("keys", "block_bytes", "device", "counts"),
    [
        (2048, 2048 * KIB, "a GPU", [112, 1936]),
        (2048, 2048 * KIB, None, [2048]),
        (512, 8192 * KIB, "a GPU", [512]),
        (8192, 16 * KIB, "a GPU", [8192]),
    ],
)
def test_a_short_pin_comes_first_only_where_its_copy_hides_a_long_request(
    keys, block_bytes, device, counts
):
    call, found = Call(contract_of(block_bytes), False, SimpleNamespace(device=device), None), []
    limits = {"server_bytes": 8 * GIB, "path_bytes": 64 * GIB, "is_shared": True}
    while (done := sum(found)) < keys:
        found.append(min(lease_blocks(call, keys, done, **limits), keys - done))
    assert found == counts
