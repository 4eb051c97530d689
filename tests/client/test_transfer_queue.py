"""Transfers run side by side, but leave pages and blocks as if they had run in order."""

import random
import threading
import time
import uuid
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from gpucache.client import transfer_queue
from gpucache.client.pages.cpu import CpuPages
from gpucache.client.transfer_queue import LOADS_AT_ONCE
from tests.support.blocks import chain, contract_of
from tests.support.module_server import module_server
from tests.support.servers import eventually

BLOCK_BYTES, PAGES = 64 << 10, 256
CONTRACT = contract_of(BLOCK_BYTES)

server = module_server("256MiB")


def fresh(count):
    return chain(CONTRACT, count, uuid.uuid4())


class Engine:
    """Its copies of the pages in `held` wait until `go` is set. `stored` is in pages 0 to 31."""

    def __init__(self, client, monkeypatch):
        self.client, self.cache = client, client.cache(CONTRACT)
        self.memory = np.random.default_rng(0).integers(256, size=(PAGES, BLOCK_BYTES), dtype="u1")
        self.pages = self.cache.register([self.memory], page_axis=0)
        self.held, self.go, self.arrivals = set(), threading.Event(), threading.Semaphore(0)
        self.stored, copying = fresh(32), CpuPages.copying
        assert self.pages.save(self.stored, range(32)).result() == 32

        def held_up(pages, job):
            if self.held.intersection(job.page_ids.ravel().tolist()):
                self.arrivals.release()
                self.go.wait(30)
            return copying(pages, job)

        monkeypatch.setattr(CpuPages, "copying", held_up)

    def hold(self, move, keys, page_ids):
        self.held.update(page_ids)
        transfer = move(keys, page_ids)
        assert self.arrivals.acquire(timeout=30)
        return transfer


@pytest.fixture
def engine(server, monkeypatch):
    with server.connect(timeout=60) as client:
        engine = Engine(client, monkeypatch)
        yield engine
        engine.go.set()


def test_a_short_load_passes_long_ones_and_another_long_one_waits(engine):
    load, stored = engine.pages.load, engine.stored
    targets = [range(32 * n, 32 * n + 32) for n in range(1, LOADS_AT_ONCE + 2)]
    long = [engine.hold(load, stored, pages) for pages in targets[:-1]]
    waiting = load(stored, targets[-1])
    assert [load(stored[:2], [254, 255]).result(30) for _ in range(8)] == [2] * 8
    assert not waiting.done()
    engine.go.set()
    assert {each.result(30) for each in (*long, waiting)} == {32}


def test_a_short_save_passes_a_long_one_and_a_longer_chain_does_not_repeat_its_blocks(engine):
    keys, written = fresh(40), engine.client.stats.shared_bytes_written
    first = engine.hold(engine.pages.save, keys[:32], range(32, 64))
    longer = engine.pages.save(keys, range(32, 72))
    assert engine.pages.save(fresh(1), [100]).result(30) == 1
    engine.go.set()
    assert (first.result(30), longer.result(30)) == (32, 40)
    assert engine.client.stats.shared_bytes_written - written == 41 * BLOCK_BYTES


def test_a_load_does_not_wait_for_a_save_of_its_page_that_was_cancelled_in_the_queue(engine):
    engine.hold(engine.pages.save, fresh(2), [40, 41])
    cancelled, other = engine.pages.save_batch([(fresh(2), [41, 42]), (fresh(2), [43, 44])])
    load = engine.pages.load(engine.stored[:1], [42])
    assert not load.done()
    cancelled.cancel()
    assert load.result(30) == 1
    engine.go.set()
    assert other.result(30) == 2


@pytest.mark.parametrize("page", [100, 200], ids=["waiting for it", "unrelated"])
def test_a_load_that_runs_again_keeps_its_place_before_many_saves(engine, page):
    save_gate, copying = threading.Event(), CpuPages.copying

    def saves_wait(pages, job):
        assert job.to_pages or save_gate.wait(30)
        return copying(pages, job)

    [load] = engine.hold(
        lambda *request: engine.pages.load_batch([request]),
        [engine.stored[0], *fresh(1)],
        [100, 101],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuPages, "copying", saves_wait)
        saves = [engine.pages.save(fresh(1), [page]) for _ in range(100)]
        engine.go.set()
        assert load.result(30) == 1
        save_gate.set()
        assert {save.result(30) for save in saves} == {1}


def test_a_transfer_keeps_its_pages_and_their_client_open(engine, server):
    memory, keys = np.ones((4, BLOCK_BYTES), np.uint8), fresh(2)
    pages = server.connect(timeout=60).cache(CONTRACT).register([memory], page_axis=0)
    save, alive = engine.hold(pages.save, keys, [0, 1]), weakref.ref(pages)
    del pages
    assert alive()
    engine.go.set()
    assert save.result(30) == 2
    eventually(lambda: not alive())


@pytest.mark.parametrize("after", ["_blockers", "_enter", "_may_run", "_mark_running", "start"])
def test_an_interrupted_load_leaves_nothing_for_close_to_wait_for(engine, after):
    owner = engine.pages._ends.shards.pool if after == "start" else engine.pages._queue
    real = getattr(owner, after)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    eventually(lambda: not engine.pages._queue._running)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, after, interrupted)
        engine.pages.load(engine.stored[:1], [100])
    assert engine.pages.load(engine.stored[:1], [100]).result(30) == 1
    engine.pages.close()
    assert engine.client.stats.shared_bytes_read == BLOCK_BYTES


def test_loads_that_together_exceed_the_clients_credit_all_hit(start_server, monkeypatch):
    server = start_server(config='[leases]\nclient_bytes = "2MiB"')
    with server.connect(timeout=60) as client:
        engine = Engine(client, monkeypatch)
        first = engine.hold(engine.pages.load, engine.stored[:20], range(32, 52))
        others = [engine.pages.load(engine.stored[:20], range(n, n + 20)) for n in (60, 80, 100)]
        assert engine.pages.load(engine.stored[:1], [200]).result(30) == 1
        engine.go.set()
        assert [each.result(30) for each in (first, *others)] == [20] * 4
        assert not client.stats.faults


@pytest.mark.parametrize(
    ("took_s", "may_shed", "results"),
    [
        ((25, 25), True, [0, 0, 2]),
        ((25, 25), False, [2, 2, 2]),
        ((15, 15), True, [2, 2, 2]),
        ((0, 40), True, [2, 2, 2]),
    ],
)
def test_saves_that_would_not_finish_are_shed_whole_but_for_the_newest(
    engine, monkeypatch, took_s, may_shed, results
):
    clock, chains = SimpleNamespace(monotonic=time.monotonic), [fresh(2) for _ in range(3)]
    monkeypatch.setattr(transfer_queue, "time", clock)
    for seconds, queued in zip(took_s, ([], chains), strict=True):
        eventually(lambda: not engine.pages._queue._running)
        engine.go.clear()
        clock.monotonic = time.monotonic
        slow = engine.hold(engine.pages.save, fresh(2), [40, 41])
        waiting = [
            engine.pages.save_batch([(keys, [50, 51])], may_shed=may_shed)[0] for keys in queued
        ]
        clock.monotonic = lambda seconds=seconds: time.monotonic() + seconds
        engine.go.set()
        assert slow.result(30) == 2
    assert [each.result(30) for each in waiting] == results
    assert [engine.cache.lookup(keys) for keys in chains] == results
    assert engine.client.stats.faults.get("busy", 0) == results.count(0)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_transfers_has_the_effect_of_running_them_in_order(server, data_path, seed):
    rng, count = random.Random(seed), 24
    memory = np.repeat(np.arange(count, dtype=np.uint8)[:, None], BLOCK_BYTES, axis=1)
    model, stored, expected, transfers = list(range(count)), fresh(count), {}, []
    with server.connect(timeout=60, data_path=data_path) as client:
        cache = client.cache(CONTRACT)
        pages = cache.register([memory], page_axis=0)
        assert pages.save(stored, range(count)).result() == count
        for _ in range(60):
            free, requests, is_load = rng.sample(range(count), count), [], rng.random() < 0.5
            for _ in range(rng.choice([1, 1, 3])):
                ids = [free.pop() for _ in range(rng.choice([1, 1, 2, 8]))]
                if is_load:
                    blocks = rng.choices(range(count), k=len(ids))
                    keys, hit = [stored[n] for n in blocks], rng.choice([len(ids), len(ids) - 1])
                    keys[hit:] = fresh(len(ids) - hit)
                    for page, block in zip(ids[:hit], blocks, strict=False):
                        model[page] = block
                else:
                    keys, hit = fresh(len(ids)), len(ids)
                    expected.update(zip(keys, (model[page] for page in ids), strict=True))
                requests.append((keys, ids, hit))
            if len(requests) == 1 and rng.random() < 0.5:
                started = [(pages.load if is_load else pages.save)(*requests[0][:2])]
            else:
                move = pages.load_batch if is_load else pages.save_batch
                started = move([each[:2] for each in requests])
            transfers += zip(started, (hit for *_, hit in requests), strict=True)
        assert [transfer.result(30) for transfer, _ in transfers] == [hit for _, hit in transfers]
        assert (memory == np.array(model)[:, None]).all()
        saved = cache.get(list(expected))
        assert [bytes(each) for each in saved] == [
            bytes([n]) * BLOCK_BYTES for n in expected.values()
        ]
