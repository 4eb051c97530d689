"""A batch costs about as much as one transfer, and each of its transfers has its own result."""

import threading
import uuid

import numpy as np
import pytest

import gpucache
from gpucache.client import page_memory
from gpucache.client.pages.cpu import CpuPages
from gpucache.transport.tcp import payload
from gpucache.transport.tcp.steps import StepSizer
from tests.support.blocks import chain, contract_of
from tests.support.machines import raw
from tests.support.members import Members, keys_owned, stopped
from tests.support.module_server import module_server
from tests.support.servers import eventually, status

BLOCK_BYTES, PAGES = 1 << 20, 48

server = module_server("256MiB")


class Engine:
    """It has three chains of 4, 2 and 3 blocks in the pages from 0 on, and saves nothing itself."""

    def __init__(self, machine, client):
        self.client, self.contract = client, contract_of(BLOCK_BYTES)
        self.cache = client.cache(self.contract)
        self.layer = machine.random(PAGES, BLOCK_BYTES // 2)
        self.pages = machine.register(self.cache, [self.layer], page_axis=0)
        self.chains = [chain(self.contract, count, uuid.uuid4()) for count in (4, 2, 3)]
        self.places = [range(4), range(4, 6), range(6, 9)]

    def save(self):
        return results(self.pages.save_batch(zip(self.chains, self.places, strict=True)))

    def start_loads(self):
        targets = [range(20 + each.start, 20 + each.stop) for each in self.places]
        return self.pages.load_batch(zip(self.chains, targets, strict=True))

    def has_loaded(self, counts):
        pages = [page for each, n in zip(self.places, counts, strict=True) for page in each[:n]]
        return all(raw(self.layer[20 + page]) == raw(self.layer[page]) for page in pages)

    def rpcs(self, server):
        eventually(lambda: not status(server)["leases"])
        self.cache.lookup(self.chains[0])  # Its reply follows those of the releases.
        return self.client.stats.rpcs - 1


def results(transfers):
    return [transfer.result(30) for transfer in transfers]


@pytest.fixture
def engine(machine, server, data_path):
    with server.connect(timeout=60, data_path=data_path) as client:
        engine = Engine(machine, client)
        yield engine
        engine.cache.invalidate([key for keys in engine.chains for key in keys])


on_cpu = pytest.mark.parametrize("machine", ["cpu"], indirect=True)
by_shared_path = pytest.mark.parametrize("data_path", ["shared"])


@pytest.fixture
def gate(monkeypatch):
    """A copy to or from a page in `gate.pages` waits until the gate is set."""
    gate, copying = threading.Event(), CpuPages.copying
    gate.pages, gate.reached = set(), threading.Event()

    def gated(pages, job):
        if gate.pages.intersection(job.page_ids.ravel().tolist()):
            gate.reached.set()
            gate.wait(30)
        return copying(pages, job)

    monkeypatch.setattr(CpuPages, "copying", gated)
    yield gate
    gate.set()


def test_each_transfer_of_a_batch_gets_its_own_blocks(engine, monkeypatch):
    monkeypatch.setattr(page_memory, "SLICE_BYTES", 2 * BLOCK_BYTES)
    assert engine.save() == [4, 2, 3]
    assert results(engine.start_loads()) == [4, 2, 3]
    assert engine.has_loaded([4, 2, 3])
    assert not engine.client.stats.faults


@on_cpu
@pytest.mark.parametrize("data_path", ["tcp"])
def test_a_batch_crosses_a_lane_in_one_step_a_record(engine, monkeypatch):
    def counting(*arguments, **options):
        steps = lay_out(*arguments, **options)
        counts.append(len(steps))
        return steps

    counts, lay_out = [], payload.lay_out
    monkeypatch.setattr(payload, "lay_out", counting)
    monkeypatch.setattr(StepSizer, "step_bytes", BLOCK_BYTES // 64)
    assert engine.save() == results(engine.start_loads()) == [4, 2, 3]
    assert set(counts) == {1}
    assert engine.pages.load(engine.chains[0], range(20, 24)).result() == 4
    assert max(counts) > 1


@on_cpu
@by_shared_path
def test_a_batch_takes_one_lease(engine, server):
    before = engine.rpcs(server)
    engine.save()
    results(engine.start_loads())
    # The four are ReservePut, Commit, Get and ReleaseCancel, and the other is `rpcs` itself.
    assert engine.rpcs(server) - before == 4 + 1


@pytest.mark.parametrize(("which", "gone"), [(0, 2), (1, 0), (1, 1), (2, 2)])
def test_a_miss_shortens_only_its_own_load(engine, which, gone):
    engine.save()
    engine.cache.invalidate([engine.chains[which][gone]])
    expected = [gone if n == which else len(keys) for n, keys in enumerate(engine.chains)]
    assert results(engine.start_loads()) == expected
    assert engine.has_loaded(expected)
    stats = engine.client.stats
    assert stats.shared_bytes_read + stats.payload_bytes_received == sum(expected) * BLOCK_BYTES
    assert not engine.client.stats.faults


@on_cpu
@by_shared_path
def test_a_miss_in_a_batch_is_counted_once_by_the_server(engine, server):
    def missed():
        eventually(lambda: not status(server)["leases"])
        return sum(status(server)["tenants"]["default"]["missed_blocks"].values())

    engine.save()
    engine.cache.invalidate(engine.chains[1][1:])
    before = missed()
    results(engine.start_loads())
    assert missed() - before == 1


@on_cpu
@by_shared_path
def test_a_short_load_is_done_before_a_longer_one_of_its_batch(engine, gate, monkeypatch):
    monkeypatch.setattr(page_memory, "SLICE_BYTES", BLOCK_BYTES)
    engine.save()
    gate.pages = {23}
    longest, shortest, middle = engine.start_loads()
    assert results([shortest, middle]) == [2, 3]
    assert engine.has_loaded([0, 2, 3])
    assert not longest.done()
    assert longest.timing() is None
    gate.set()
    assert longest.result(30) == 4
    assert shortest.timing()[0] <= shortest.timing()[1] < longest.timing()[1]


@on_cpu
def test_a_cancelled_save_stores_nothing_and_the_rest_of_its_batch_is_stored(engine, gate):
    gate.pages = {4}
    saves = engine.pages.save_batch(zip(engine.chains, engine.places, strict=True))
    assert gate.reached.wait(30)
    saves[1].cancel()
    engine.layer[4:6] = 0
    gate.set()
    assert results(saves) == [4, 0, 3]
    assert [engine.cache.lookup(keys) for keys in engine.chains] == [4, 0, 3]


@on_cpu
def test_a_cancelled_load_leaves_the_rest_of_its_batch_whole(engine, gate):
    engine.save()
    gate.pages = {24}
    loads = engine.start_loads()
    assert gate.reached.wait(30)
    loads[1].cancel()
    gate.set()
    assert results(loads)[::2] == [4, 3]
    assert engine.has_loaded([4, 0, 3])


def test_a_head_that_saves_have_in_common_is_sent_once(engine):
    head, one, other = engine.chains
    saves = [(head + one, range(6)), (head[:3], range(3)), (head + other, [*range(4), 6, 7, 8])]
    assert results(engine.pages.save_batch(saves)) == [6, 3, 7]
    stats = engine.client.stats
    assert stats.shared_bytes_written + stats.payload_bytes_sent == 9 * BLOCK_BYTES
    loads = engine.pages.load_batch([(head + other, range(20, 27)), (head + one, range(30, 36))])
    assert results(loads) == [7, 6]
    assert raw(engine.layer[20:27]) == raw(engine.layer[:4]) + raw(engine.layer[6:9])
    assert raw(engine.layer[30:36]) == raw(engine.layer[:6])


@on_cpu
@by_shared_path
def test_a_wrong_batch_is_refused_whole(engine):
    keys = engine.chains[1]
    assert engine.pages.load_batch([]) == []
    assert results(engine.pages.load_batch([([], []), (keys, [0, 1])])) == [0, 0]
    for loads, why in [
        ([(keys, [0, 1]), (keys, [1, 2])], "page 1 is named twice"),
        ([(keys, [0, 1]), (keys, [2, PAGES])], "page ids must be from 0"),
        ([(keys, [0, 1]), (keys, [2])], "need 2 page ids"),
        ([keys[0]], "must be a pair"),
        (None, "must be a list"),
    ]:
        with pytest.raises(gpucache.InvalidArgument, match=why):
            engine.pages.load_batch(loads)


@on_cpu
@by_shared_path
def test_a_load_keeps_its_prefix_if_running_again_fails(engine, gate, server):
    engine.save()
    engine.cache.invalidate(engine.chains[0][3:])
    gate.pages = {20}
    [load] = engine.pages.load_batch([(engine.chains[0], range(20, 24))])
    assert gate.reached.wait(30)
    with stopped(server):
        gate.set()
        eventually(lambda: load._state.good)
        load.cancel()
        assert load.result(30) == 3
    assert engine.has_loaded([3, 0, 0])


def test_a_hung_shard_costs_a_batch_only_the_loads_that_need_it(tmp_path):
    chains = [keys_owned(name, "ab", owners) for name, owners in enumerate(["ba", "bbb", "bbbb"])]
    memory = np.random.default_rng(0).integers(256, size=(18, 4096), dtype=np.uint8)
    with Members(tmp_path, plain="ab") as fleet:
        servers = [fleet.start(name) for name in "ab"]
        fleet.apply("ab")
        with fleet.connect(3) as client:
            pages = client.cache(contract_of(4096)).register([memory], page_axis=0)
            places = [range(2), range(2, 5), range(5, 9)]
            assert results(pages.save_batch(zip(chains, places, strict=True))) == [2, 3, 4]
            targets = [range(9 + each.start, 9 + each.stop) for each in places]
            with stopped(servers[0]):
                assert results(pages.load_batch(zip(chains, targets, strict=True))) == [1, 3, 4]
    assert (memory[11:] == memory[2:9]).all()


@pytest.mark.parametrize("stored", [8192, 8100, 100])
def test_one_new_block_behind_a_stored_chain_takes_at_most_three_requests(
    start_server, data_path, stored
):
    """The server allows a lease of only a few blocks, as it does where blocks are megabytes."""
    server, contract = start_server(config='[leases]\nclient_bytes = "64KiB"'), contract_of(1024)
    keys, memory = chain(contract, stored + 1), np.ones((stored + 1, 1024), np.uint8)
    with server.connect(timeout=60, data_path=data_path) as client:
        pages = client.cache(contract).register([memory], page_axis=0)
        assert pages.save(keys[:-1], range(stored)).result() == stored
        before = client.stats.rpcs
        assert pages.save(keys, range(stored + 1)).result() == stored + 1
        assert client.stats.rpcs - before <= 3
        assert not client.stats.faults
