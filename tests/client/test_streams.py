"""The order of transfers with the engine's streams and graphs, which only a real GPU shows."""

import pytest
import torch

import gpucache
from tests.support.blocks import chain
from tests.support.servers import eventually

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
    with server.connect(timeout=0.5) as client:
        pages = client.cache(CONTRACT).register(kv)
        eventually(lambda: pages.save(KEYS, range(32)).result() == 32)
        # On a slow machine the stream may run out before the load does, so it gets more work.
        for stuck_s in (1, 4, 16):
            before = kv.normal_().clone()
            torch.cuda._sleep(stuck_s * CYCLES_A_SECOND)
            loaded = pages.load(KEYS, range(32, 64)).result()
            if is_stuck := not torch.cuda.current_stream().query():
                break
        assert (loaded, is_stuck) == (0, True)
        torch.cuda.synchronize()
        assert torch.equal(kv, before)


def test_transfers_do_not_spoil_a_graph_that_the_engine_is_capturing(server, kv):
    counter = torch.zeros(1, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with server.connect(timeout=60) as client:
        pages = client.cache(CONTRACT).register(kv)
        with torch.cuda.graph(graph):
            counter += 1
            assert pages.save(KEYS, range(32), stream=side).result() == 32
            assert pages.load(KEYS, range(32, 64), stream=side).result() == 32
        graph.replay()
        assert counter.item() == 1
        assert torch.equal(kv[:, :, 32:], kv[:, :, :32])
