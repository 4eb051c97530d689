"""What only a real GPU can show: order with the engine's streams, and who frees its memory."""

import subprocess
import sys
import textwrap

import pytest
import torch

import gpucache
from tests.support.blocks import chain
from tests.support.servers import eventually, status

pytestmark = pytest.mark.gpu
SHAPE = {"layers": 4, "kv_heads": 8, "head_dim": 128, "block_tokens": 16}
CONTRACT = gpucache.EngineBlockContract(model="m", revision="r", dtype="float16", **SHAPE)
KEYS = chain(CONTRACT, 32)
CYCLES_A_SECOND = 2_000_000_000


@pytest.fixture
def kv():
    return torch.randn(4, 2, 64, 16, 8, 128, dtype=torch.float16, device="cuda")


def test_a_save_and_a_load_follow_the_work_that_is_queued_on_their_stream(server, kv):
    stream = torch.cuda.Stream()
    with server.connect(timeout=60) as client:
        pages = client.cache(CONTRACT).register(kv)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES_A_SECOND // 4)
            kv.fill_(1)
        assert pages.save(KEYS, range(32), stream=stream).result() == 32
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES_A_SECOND // 4)
            kv.fill_(2)
            load = pages.load(KEYS, range(32, 64))
            load.wait_layer(3)
            seen = kv.clone()
        assert load.result() == 32
        torch.cuda.synchronize()
        assert (seen[:, :, 32:] == 1).all()
        assert (seen[:, :, :32] == 2).all()


def test_a_transfer_behind_a_stuck_stream_times_out_and_never_runs(server, kv):
    with server.connect(timeout=1) as client:
        pages = client.cache(CONTRACT).register(kv)
        eventually(lambda: pages.save(KEYS, range(32)).result() == 32)
        before = kv.clone()
        torch.cuda._sleep(3 * CYCLES_A_SECOND)
        assert pages.load(KEYS, range(32, 64)).result() == 0
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert torch.equal(kv, before)


def test_transfers_do_not_spoil_a_graph_that_the_engine_is_capturing(server, kv):
    counter, graph, side = (
        torch.zeros(1, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    with server.connect(timeout=60) as client:
        pages = client.cache(CONTRACT).register(kv)
        with torch.cuda.graph(graph):
            counter += 1
            assert pages.save(KEYS, range(32), stream=side).result() == 32
            assert pages.load(KEYS, range(32, 64), stream=side).result() == 32
        graph.replay()
        assert counter.item() == 1
        assert torch.equal(kv[:, :, 32:], kv[:, :, :32])


def test_an_engine_that_is_killed_with_segments_mapped_leaves_no_pin_and_no_gpu_memory(
    start_server,
):
    torch.zeros(1, device="cuda")
    at_first, server = torch.cuda.mem_get_info()[0], start_server("256MiB", "1GiB")
    program = f"""
        import os, time, torch, gpucache
        from gpucache.client.pages.gpu import GpuPages
        contract = gpucache.{CONTRACT!r}
        kv = torch.ones(4, 2, 64, 16, 8, 128, dtype=torch.float16, device="cuda")
        client = gpucache.connect({server.address!r}, {str(server.credentials)!r}, timeout=60)
        pages, keys = client.cache(contract).register(kv), contract.keys(range(512))
        assert pages.save(keys, range(32)).result() == pages.load(keys, range(32)).result() == 32
        input()
        GpuPages.copying = lambda *_: (print("holding", flush=True), time.sleep(600))
        pages.load(keys, range(32)).result()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as engine:
        try:
            eventually(lambda: status(server)["tiers"]["gpu"]["blocks"] == 32, 120)
            print(file=engine.stdin, flush=True)
            assert engine.stdout.readline() == "holding\n"
            assert status(server)["leases"] == 1
        finally:
            engine.kill()
    eventually(lambda: status(server)["leases"] == 0)
    assert status(server)["tiers"]["gpu"]["allocated_bytes"] == 1 << 30
    assert torch.cuda.mem_get_info()[0] <= at_first - (1 << 30)
    server.close()
    eventually(lambda: torch.cuda.mem_get_info()[0] >= at_first - (32 << 20))


def test_more_gpu_memory_than_is_free_is_refused_at_start(start_server):
    with pytest.raises(gpucache.ConfigError, match="does not fit"):
        start_server("64MiB", "100TiB")
