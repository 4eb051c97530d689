"""vLLM's pages go through PagedKV bit for bit while the engine replays a CUDA graph."""

import math
from types import SimpleNamespace

import pytest
import torch

import gpucache
from gpucache.engines.vllm.pages import gains_by_packing, page_views
from tests.support.blocks import chain
from tests.support.machines import Machine
from tests.support.servers import eventually, status
from tests.support.vllm_pages import CASES, arranged

LAYERS = 4
DECODING_PAGE = 5
KINDS = {  # heads, the bytes of a head's token, and the type that vLLM shows
    "bf16": (8, 2 * 128 * 2, torch.bfloat16),
    "fp8": (8, 2 * 128, torch.uint8),
    "mla": (1, 576 * 2, torch.bfloat16),
    "fp8 mla": (1, 656, torch.uint8),
}


@pytest.fixture
def machine(request, monkeypatch, start_server, tmp_path):
    return Machine(request.param, monkeypatch, start_server, tmp_path)


class Decoder:
    """An engine whose every step adds one to a page, in a graph, on a stream of its own."""

    def __init__(self, page):
        self.steps = 0
        self._page, self._graph, self._last = page, None, None
        if page.is_cuda:
            self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            self._weights = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._forward()  # cuBLAS cannot set itself up during a capture
            torch.cuda.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._forward()
                page.add_(1)

    def during(self, move, keys, page_ids):
        """A step is queued from before the transfer starts until it is done."""
        self._step()
        transfer = move(keys, page_ids)
        self._step()
        while self._graph is not None and not transfer.done():
            self._step()
        return transfer.result()

    def finish(self):
        if self._last is not None:
            self._last.synchronize()

    def _forward(self):
        for _ in range(8):
            torch.mm(self._weights, self._weights)

    def _step(self):
        self.steps += 1
        if self._graph is None:
            self._page.add_(1)
            return
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        queued = self._stream.record_event()
        self.finish()  # the step before, so the GPU is never without one
        self._last = queued


@pytest.mark.parametrize(
    ("machine", "kind"),
    [("fake-gpu", "bf16"), *(pytest.param("gpu", kind, marks=pytest.mark.gpu) for kind in KINDS)],
    indirect=["machine"],
)
def test_every_page_order_round_trips_beside_a_running_graph_and_touches_no_other_byte(
    machine, kind
):
    server = machine.server(*(("64MiB", "64MiB") if machine.fake else ("512MiB", "512MiB")))
    with (
        server.connect(data_path="shared", timeout=120) as near,
        server.connect(data_path="tcp", timeout=120) as far,
    ):
        for order, split in CASES:
            round_trip(machine, server, near, far, KINDS[kind], order, split)
        assert near.stats.faults == far.stats.faults == {}


def round_trip(machine, server, near, far, kind, order, split):
    heads, content_bytes, dtype = kind
    blocks, tokens = (2, 4) if machine.fake else (16, 64)
    page_count = 5 * blocks + 1
    shape = (LAYERS, page_count * split, heads, tokens // split, content_bytes)

    def by_page(memory):
        return arranged(memory, order, shape).unflatten(1, (page_count, split))

    memory = machine.random(math.prod(shape), dtype=torch.uint8)
    expected = by_page(memory.cpu().clone())
    views = page_views(
        [layer.view(dtype) for layer in arranged(memory, order, shape)], [tokens] * LAYERS
    )
    contract = gpucache.EngineBlockContract(
        model="m",
        revision=f"{order} {split}",
        dtype=dtype,
        layers=LAYERS,
        kv_heads=heads,
        head_dim=128,
        block_tokens=tokens,
        layer_bytes=views.layer_bytes,
    )
    shuffled = torch.randperm(page_count, generator=torch.Generator().manual_seed(0))
    saved, from_host, from_gpu, by_tcp, _ = shuffled[shuffled != DECODING_PAGE].view(5, -1).tolist()
    keys, promoted = chain(contract, blocks), status(server)["promoted_blocks"]
    with (
        machine.register(near.cache(contract), views.layers, page_axis=0) as pages,
        machine.register(far.cache(contract), views.layers, page_axis=0) as far_pages,
    ):
        decoder = Decoder(by_page(memory)[:, DECODING_PAGE])
        assert decoder.during(pages.save, keys, saved) == blocks
        assert decoder.during(pages.load, keys, from_host) == blocks
        eventually(lambda: status(server)["promoted_blocks"] == promoted + blocks)
        assert decoder.during(pages.load, keys, from_gpu) == blocks
        assert decoder.during(far_pages.load, keys, by_tcp) == blocks
        decoder.finish()

    for loaded in (from_host, from_gpu, by_tcp):
        expected[:, loaded] = expected[:, saved]
    expected[:, DECODING_PAGE] += decoder.steps % 256
    assert torch.equal(by_page(memory.cpu()), expected), (order, split)


def test_only_bfloat16_on_a_gpu_is_packed_by_default():
    types = (torch.bfloat16, torch.uint8, torch.float16)
    kv, indexer, half = (SimpleNamespace(is_cuda=True, dtype=each) for each in types)
    assert gains_by_packing([kv, kv])
    assert not any(map(gains_by_packing, ([kv, indexer], [half], [torch.zeros(1).bfloat16()])))
