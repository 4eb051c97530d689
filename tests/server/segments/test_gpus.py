"""Which GPUs a server takes, which blocks go to each, and who frees their memory."""

import json

import pytest

import gpucache
from gpucache import vmm
from tests.support import fake_gpu
from tests.support.ranks import MIB, free_bytes
from tests.support.servers import eventually, status

only_fake = pytest.mark.parametrize("fake", ["fake-gpu"], indirect=True)


@only_fake
def test_blocks_rise_to_their_readers_gpu_whatever_each_process_calls_it(
    fake, start_server, start_engine, monkeypatch
):
    first, _, third = fake_gpu.LABELS
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    server = start_server("32MiB", "4MiB", config=f'gpus = ["{first}", "{third}"]')
    engines = [start_engine(server, gpu) for gpu in range(3)]
    engines[0].promote(server, "a", 8, "gpu")
    engines[2].promote(server, "b", 12, "gpu1")
    assert engines[1].put("c", 4) == engines[1].load("c", 4) == 4  # The server lacks its GPU.
    assert [each["uuid"] for each in status(server)["gpus"]] == [first, third]
    engines[1].client.suspend_server()
    assert status(server)["suspension"]["released_bytes"] == 8 * MIB
    engines[1].client.resume_server()
    assert (engines[0].load("a", 8), engines[2].load("b", 12)) == (8, 12)
    assert not any(each.client.stats.payload_bytes_received for each in engines)
    assert engines[0].load("b", 12) == 12  # These are on another GPU, so they come by lane.
    assert status(server)["promoted_blocks"] == 20


def test_gpus_are_named_by_uuid_and_what_cannot_be_had_is_refused_at_the_start(fake, start_server):
    label = vmm.gpus()[0]
    server = start_server("1MiB", "2MiB", config=f'gpus = ["{label}"]')
    assert status(server)["gpus"][0]["uuid"] == label
    too_large = rf"100 TiB does not fit .*{label}.* to the [\d.]+ .iB free"
    for size, gpus, why in [
        ("2MiB", ["GPU-0"], f"not among this process's GPUs .{label}"),
        ("2MiB", [label, label], "each named once"),
        ("100TiB", [label], too_large),
        ("100TiB", [], too_large),
    ]:
        with pytest.raises(gpucache.ConfigError, match=why):
            start_server("1MiB", size, config=f"gpus = {json.dumps(gpus)}" if gpus else "")


def test_an_engine_that_is_killed_with_segments_mapped_leaves_no_pin_and_no_gpu_memory(
    fake, start_server, start_engine_rank
):
    """It reads the GPU's free memory, so nothing else may use the GPU meanwhile."""
    # On a real GPU, the tier must be larger than the server's context to be told from it.
    tier_bytes, at_first = (64 if fake else 1024) * MIB, free_bytes()
    server = start_server("16MiB", tier_bytes)
    rank = start_engine_rank(server)
    assert rank("engine.put('hot', 32), engine.load('hot', 32)") == (32, 32)
    eventually(lambda: status(server)["tiers"]["gpu"]["blocks"] == 32)
    eventually(lambda: status(server)["leases"] == 0)
    rank("engine.begin_endless_load('hot', 32)")
    assert rank("vmm.usage().imported_bytes") >= 8 * MIB
    assert status(server)["leases"] == 1
    rank.close()
    eventually(lambda: status(server)["leases"] == 0)
    eventually(lambda: status(server)["tiers"]["gpu"]["allocated_bytes"] == tier_bytes)
    assert free_bytes() <= at_first - tier_bytes
    server.close()
    eventually(lambda: free_bytes() >= at_first - 32 * MIB)
