"""The budget against the kernel's own count."""

import contextlib
import random

import pytest

import gpucache
from tests.support.blocks import contract_of
from tests.support.server_process import ServerProcess, acl
from tests.support.servers import status

MIB = 1 << 20
ROOM_BYTES = 128 * MIB  # In less room, a leak of all of it would hide in the 100 MiB allowed below.
TENANTS = {"default": "shared", "ann": "tcp", "bob": "shared"}
BLOCK_BYTES = [4096, 40_000, 300_000, MIB, 5 * MIB]


@pytest.mark.release
def test_under_churn_at_ten_times_its_room_a_server_stays_within_its_budget(tmp_path):
    config = "".join(acl(name, name) for name in TENANTS)
    dice, written, payload = random.Random(3), 0, memoryview(bytes(5 * MIB))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ServerProcess(tmp_path, ROOM_BYTES, config=config))
        clients = [
            stack.enter_context(
                gpucache.connect(
                    server.address, server.credentials_of(name), data_path=path, timeout=60
                )
            )
            for name, path in TENANTS.items()
        ]
        while written < 10 * ROOM_BYTES:
            size = dice.choice(BLOCK_BYTES)
            keys = [dice.randbytes(32) for _ in range(min(1024, 16 * MIB // size))]
            cache = dice.choice(clients).cache(contract_of(size))
            written += size * cache.put(keys, [payload[:size]] * len(keys))
            report = status(server)
            budget = report["budget"]
            counted = budget["host_bytes"] + budget["index_bytes"] + budget["staging_bytes"]
            assert budget["host_bytes"] <= ROOM_BYTES
            assert report["resident_bytes"] <= 1.05 * counted + 100 * MIB
        assert report["evicted_blocks"] > report["blocks"] > 0
        assert report["resident_bytes"] >= 0.8 * ROOM_BYTES
        # The kernel's high-water mark covers the moments between those looks.
        peak_bytes = server.kernel_says("VmHWM") - server.kernel_says("RssFile")
        most_bytes = ROOM_BYTES + budget["index_bytes"] + budget["staging_bytes"]
        assert peak_bytes <= 1.05 * most_bytes + 100 * MIB
