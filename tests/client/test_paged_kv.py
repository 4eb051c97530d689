import contextlib
import gc
import os
import random
import signal
import uuid
import weakref

import numpy as np
import pytest
import torch

import gpucache
from gpucache.base.deadline import Deadline
from gpucache.client.pages.gpu_plan import RING_SLOT_BYTES
from gpucache.client.pages.interface import BOUNCE_BYTES, PageCopy
from gpucache.memory.spans import view_at
from gpucache.transport.data_path import Places
from tests.support.blocks import chain
from tests.support.machines import GPUS, raw
from tests.support.module_server import module_server
from tests.support.servers import eventually, freeze, status

PAGES, TOKENS, HEADS, WIDTH = 24, 16, 4, 32
on_gpus = pytest.mark.parametrize("machine", GPUS, indirect=True)

server = module_server("256MiB")  # A smaller one has segments too short for DMA to be chosen.


def contract_for(layers=3, **fields):
    """Each call gives another revision, so that tests which share a server share no block."""
    fields["revision"] = uuid.uuid4().hex
    shape = {"kv_heads": HEADS, "head_dim": WIDTH, "block_tokens": TOKENS, "dtype": "bfloat16"}
    return gpucache.EngineBlockContract(model="m", layers=layers, **shape | fields)


def usual_layers(machine, contract, pages=PAGES):
    shape = (2, pages, contract.block_tokens, contract.kv_heads, contract.head_dim)
    return [machine.random(*shape) for _ in range(contract.layers)]


@contextlib.contextmanager
def frozen(server):
    try:
        freeze(server)
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def block_at(layers, pages, axis=1):
    """The documented order of a block's bytes."""
    return b"".join(
        raw(tensor.select(axis, page))
        for layer in layers
        for page in pages
        for tensor in (layer if isinstance(layer, tuple) else [layer])
    )


# Each has a function that makes a layer, its page axis, the pages of a block, and contract fields.
LAYOUTS = {
    "K and V outermost": (lambda r: r(2, PAGES, TOKENS, HEADS, WIDTH), 1, 1, {}),
    "page outermost": (lambda r: r(PAGES, 2, TOKENS, HEADS, WIDTH), 0, 1, {}),
    "heads before tokens": (lambda r: r(PAGES, HEADS, TOKENS, 2 * WIDTH), 0, 1, {}),
    "heads outermost": (lambda r: r(HEADS, PAGES, TOKENS, 2 * WIDTH), 1, 1, {}),
    "permuted view": (lambda r: r(2, PAGES, HEADS, TOKENS, WIDTH).transpose(2, 3), 1, 1, {}),
    "padded pages": (lambda r: r(PAGES, 3, TOKENS, HEADS, WIDTH)[:, :2], 0, 1, {}),
    "K and V apart": (lambda r: tuple(r(PAGES, TOKENS, HEADS, WIDTH) for _ in "kv"), 0, 1, {}),
    "two pages a block": (lambda r: r(2, PAGES, TOKENS // 2, HEADS, WIDTH), 1, 2, {}),
    "MLA": (lambda r: r(PAGES, TOKENS, 576), 0, 1, {"layer_bytes": [TOKENS * 576 * 2] * 3}),
    "FP8": (
        lambda r: r(2, PAGES, TOKENS, HEADS, WIDTH, dtype=torch.float8_e4m3fn),
        *(1, 1, {"dtype": "float8_e4m3fn"}),
    ),
    "odd bytes": (lambda r: r(PAGES, 1001, dtype=torch.uint8), 0, 1, {"layer_bytes": [1001] * 3}),
    "odd words": (lambda r: r(PAGES, 333, dtype=torch.float32), 0, 1, {"layer_bytes": [1332] * 3}),
}


def test_every_layout_is_saved_in_the_documented_order_and_loaded_bit_equal(
    machine, server, data_path
):
    with server.connect(data_path=data_path, timeout=60) as client:
        for name, (make, axis, per_block, fields) in LAYOUTS.items():
            contract = contract_for(**fields)
            cache, keys = client.cache(contract), chain(contract, 5, name)
            layers = [make(machine.random) for _ in range(3)]
            before = [block_at(layers, [page], axis) for page in range(PAGES)]
            order = random.Random(name).sample(range(PAGES), PAGES)
            saved, loaded = order[: 5 * per_block], order[-5 * per_block :]
            expected = [
                block_at(layers, saved[n * per_block : (n + 1) * per_block], axis) for n in range(5)
            ]
            with machine.register(cache, layers) as pages:
                assert pages.save(keys, saved).result() == 5, name
                assert cache.get(keys) == expected, name
                assert pages.load(keys, loaded).result() == 5, name
            came_from = dict(zip(loaded, saved, strict=True))
            for page in range(PAGES):
                assert block_at(layers, [page], axis) == before[came_from.get(page, page)], name
        assert not client.stats.faults
        assert bool(client.stats.shared_bytes_read) == (data_path == "shared")


@pytest.mark.parametrize(("block_tokens", "blocks"), [(64, 70), (2200, 2)])
def test_transfers_larger_than_the_staging_are_bit_equal(machine, data_path, block_tokens, blocks):
    """Both are larger than the whole ring, and one has blocks larger than a slot of it."""
    contract = contract_for(layers=5, kv_heads=8, head_dim=100, block_tokens=block_tokens)
    assert blocks * contract.block_bytes > 2 * max(RING_SLOT_BYTES, BOUNCE_BYTES)
    layers, keys = usual_layers(machine, contract, blocks + 1), chain(contract, blocks)
    order = random.Random(1).sample(range(blocks + 1), blocks + 1)
    saved, loaded = order[:-1], order[1:]
    expected = [layer.view(torch.int64)[:, saved] for layer in layers]
    # In a server that other tests have used, the blocks could be too scattered for DMA.
    with machine.server("256MiB").connect(data_path=data_path, timeout=120) as client:
        pages = machine.register(client.cache(contract), layers)
        assert pages.save(keys, saved).result() == blocks
        [last] = client.cache(contract).get(keys[-1:])
        assert bytes(last) == block_at(layers, saved[-1:])
        assert pages.load(keys, loaded).result() == blocks
        for layer, bits in zip(layers, expected, strict=True):
            assert torch.equal(layer.view(torch.int64)[:, loaded], bits)
        assert not machine.fake or machine.fake.dma_bytes >= 2 * blocks * contract.block_bytes


@pytest.fixture
def timeout_s():
    return 60


@pytest.fixture
def engine(machine, server, timeout_s):
    """It has saved eight blocks from pages 0 to 7."""

    class Engine:
        contract = contract_for(layers=8)
        layers, keys = usual_layers(machine, contract), chain(contract, 8)
        client = server.connect(timeout=timeout_s)
        cache = client.cache(contract)
        pages = machine.register(cache, layers)

    with Engine.client:
        eventually(lambda: Engine.pages.save(Engine.keys, range(8)).result() == 8)
        yield Engine


def test_a_load_stops_at_the_first_missing_block_and_leaves_the_other_pages(engine):
    engine.cache.invalidate(engine.keys[3:4])
    untouched = block_at(engine.layers, range(13, 18))
    assert engine.pages.load(engine.keys, range(10, 18)).result() == 3
    assert block_at(engine.layers, range(10, 13)) == block_at(engine.layers, range(3))
    assert block_at(engine.layers, range(13, 18)) == untouched


def test_a_save_writes_only_the_missing_blocks_each_from_its_own_page(engine):
    kept = engine.cache.get(engine.keys)
    engine.cache.invalidate([engine.keys[2], engine.keys[5]])
    assert engine.pages.save(engine.keys, range(10, 18)).result() == 8
    kept[2], kept[5] = block_at(engine.layers, [12]), block_at(engine.layers, [15])
    assert engine.cache.get(engine.keys) == kept


def test_a_layer_is_in_place_once_the_stream_has_waited_for_it(machine, engine):
    load = engine.pages.load(engine.keys, range(10, 18))
    for number, layer in enumerate(engine.layers):
        load.wait_layer(number)
        machine.synchronize()
        assert raw(layer[:, 10:18]) == raw(layer[:, :8])
    assert load.result() == 8
    assert load.done()


@on_gpus
@pytest.mark.parametrize("count", [4, 9], ids=["in one slot", "in two slots"])
def test_a_layer_of_a_lease_in_the_gpu_tier_waits_for_the_lease_from_host_memory(
    machine, server, count
):
    contract = contract_for(layers=4, kv_heads=8, head_dim=128, block_tokens=256)
    size, deadline = contract.block_bytes, Deadline.after(60)
    layers = usual_layers(machine, contract, count + 1)
    blocks = machine.random(count + 1, size, dtype=torch.uint8)
    with server.connect() as client, machine.register(client.cache(contract), layers) as registered:
        pages, events_of_layers = registered._ends.pages, []
        with pages.bounce(count * size, deadline, to_pages=True) as pinned:
            view_at(pinned, count * size)[:] = raw(blocks[:count])
            head = Places(pinned + size * np.arange(count), np.zeros(count, np.bool_))
            tail = Places(np.array([blocks[count].data_ptr()]), np.ones(1, np.bool_))
            ids = np.arange(count + 1).reshape(-1, 1)
            machine.synchronize()

            def on_layers(_, events):
                events_of_layers.append(events)

            with (
                pages.copying(PageCopy(head, ids[:count], True, deadline)),
                pages.copying(PageCopy(tail, ids[count:], True, deadline, on_layers)),
            ):
                pages.order(None, events_of_layers[0])
                machine.synchronize()
                first_layers = [block_at(layers[:1], [page]) for page in range(count + 1)]
        pages.discard([event for events in events_of_layers for event in events])
    right = [found == raw(blocks[page, : size // 4]) for page, found in enumerate(first_layers)]
    assert right == [True] * (count + 1)


def test_a_load_into_a_page_that_is_being_saved_waits_for_the_save(engine):
    for salt in range(12):
        keys = chain(engine.contract, 8, salt)
        engine.layers[0][:, 10:18] = salt
        expected = [block_at(engine.layers, [page]) for page in range(10, 18)]
        save = engine.pages.save(keys, range(10, 18))
        assert engine.pages.load(engine.keys, range(10, 18)).result() == save.result() == 8
        assert engine.cache.get(keys) == expected


def test_a_page_that_is_reused_after_a_cancel_is_never_stored_torn(server, engine):
    keys, original = chain(engine.contract, 4, "cancelled"), block_at(engine.layers, [10])
    with frozen(server):
        under_way, queued = (engine.pages.save(keys, range(10, 14)) for _ in range(2))
        queued.cancel()
        assert queued.done()
        under_way.cancel()
        engine.layers[0][:, 10:14] = 1
    assert (under_way.result(), queued.result()) == (0, 0)
    assert block_at(engine.layers, [10]) != original
    assert engine.cache.contains(keys) == [False] * 4
    eventually(lambda: status(server)["leases"] == 0)


def test_a_transfer_goes_on_after_a_wait_for_its_result_has_timed_out(server, engine):
    with frozen(server):
        load = engine.pages.load(engine.keys, range(10, 18))
        with pytest.raises(TimeoutError):
            load.result(timeout=0.01)
    assert load.result() == 8


@pytest.mark.parametrize("timeout_s", [0.4])
def test_a_hung_server_ends_a_load_and_its_layer_waits_and_the_pages_stay_as_they_were(
    server, engine
):
    before = block_at(engine.layers, range(10, 18))
    timeouts = engine.client.stats.faults.get("timeout", 0)
    with frozen(server):
        load = engine.pages.load(engine.keys, range(10, 18))
        load.wait_layer(0)
        assert load.result() == 0
        assert engine.client.stats.faults["timeout"] > timeouts
    eventually(lambda: engine.cache.lookup(engine.keys) == 8)
    eventually(lambda: status(server)["leases"] == 0)
    assert block_at(engine.layers, range(10, 18)) == before


@pytest.mark.parametrize("machine", ["cpu"], indirect=True)
def test_wrong_page_ids_are_refused_before_anything_is_queued(engine):
    for page_ids, complaint in [
        ([0], "need 2 page ids, not 1"),
        ([0, PAGES], f"from 0 to 23, not {PAGES}"),
        ([0, -1], "not -1"),
        ([3, 3], "page 3 is named twice"),
        ([0.5, 1], "integers"),
    ]:
        with pytest.raises(gpucache.InvalidArgument, match=complaint):
            engine.pages.load(engine.keys[:2], page_ids)
    assert engine.pages.load([], []).result() == 0
    with pytest.raises(gpucache.InvalidArgument, match="layer must be from 0 to 7"):
        engine.pages.load(engine.keys[:1], torch.tensor([9])).wait_layer(8)


def test_closing_waits_for_transfers_and_lets_go_of_the_tensors(machine, server):
    contract = contract_for()
    with server.connect(timeout=60) as client:
        layers = usual_layers(machine, contract)
        pages = machine.register(client.cache(contract), layers)
        save, storage = pages.save(chain(contract, 8), range(8)), layers[0].untyped_storage()
        alive = weakref.ref(storage)
        del layers, storage
        assert alive() is not None
        pages.close()
        gc.collect()
        assert save.done()
        assert save.result() == 8
        assert alive() is None
        with pytest.raises(gpucache.InvalidArgument, match="closed"):
            pages.load([], [])
    if machine.fake:
        assert not (machine.fake.memory or machine.fake.registered or machine.fake.events)


@pytest.mark.parametrize("machine", ["fake-gpu"], indirect=True)
def test_a_failing_gpu_is_a_counted_miss_and_stores_nothing(machine, engine):
    machine.fake.broken, keys = True, chain(engine.contract, 2, "new")
    assert engine.pages.load(engine.keys, range(8)).result() == 0
    assert engine.pages.save(keys, range(2)).result() == 0
    assert engine.cache.lookup(keys) == 0
    assert engine.client.stats.faults["gpu_failed"] == 2


@on_gpus
def test_blocks_that_are_read_rise_to_the_gpu_tier_and_every_engine_still_reaches_them(machine):
    server, contract = machine.server("32MiB", "8MiB"), contract_for(layers=16, head_dim=128)
    layers, keys = usual_layers(machine, contract, 48), chain(contract, 24)
    blocks = [block_at(layers, [page]) for page in range(24)]
    with (
        server.connect(timeout=60) as client,
        server.connect(data_path="tcp", timeout=60) as remote,
    ):
        pages = machine.register(client.cache(contract), layers)
        assert pages.save(keys, range(24)).result() == 24
        assert status(server)["tiers"]["gpu"]["blocks"] == 0
        assert pages.load(keys, range(24)).result() == 24
        eventually(lambda: status(server)["tiers"]["gpu"]["blocks"] == 16)

        assert pages.load(keys, range(24, 48)).result() == 24  # This reads from both tiers.
        assert block_at(layers, range(24, 48)) == block_at(layers, range(24))
        assert client.stats.payload_bytes_received == 0
        assert list(map(bytes, remote.cache(contract).get(keys))) == blocks
        # A get's target is host memory, so blocks that are on the GPU come by lane.
        assert list(map(bytes, client.cache(contract).get(keys))) == blocks
        assert client.stats.payload_bytes_received == 24 * contract.block_bytes


@on_gpus
def test_newer_blocks_push_older_ones_down_to_the_host_tier_unharmed(machine):
    server, contract = machine.server("32MiB", "8MiB"), contract_for(layers=16, head_dim=128)
    layers, chains = usual_layers(machine, contract, 48), [chain(contract, 16, n) for n in "ab"]
    with server.connect(timeout=60) as client:
        pages = machine.register(client.cache(contract), layers)
        for number, keys in enumerate(chains):
            assert pages.save(keys, range(16 * number, 16 * number + 16)).result() == 16
            assert pages.load(keys, range(32, 48)).result() == 16
            eventually(lambda n=number: status(server)["promoted_blocks"] == 16 * (n + 1))
        assert (status(server)["demoted_blocks"], status(server)["blocks"]) == (16, 32)
        for number, keys in enumerate(chains):
            assert pages.load(keys, range(32, 48)).result() == 16
            saved = range(16 * number, 16 * number + 16)
            assert block_at(layers, range(32, 48)) == block_at(layers, saved)
