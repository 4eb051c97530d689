"""What a block and a request cost the server. Work is measured in memory, not in time."""

import gc
import importlib
import tracemalloc

import pytest

from gpucache.memory.budget import INDEX_BYTES_PER_BLOCK, max_blocks
from gpucache.store import keyspaces
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import RECENT_MISSES_BYTES, TierSize
from tests.store.rig import HOST, KIB, MIB, Rig, contract, keys


@pytest.fixture
def traced():
    importlib.import_module("numpy.ma")  # NumPy would import it in the middle of the count.
    tracemalloc.start()
    yield
    tracemalloc.stop()


def test_tiny_blocks_are_bounded_by_the_index_limit():
    rig, limit = Rig(64 * MIB), max_blocks(64 * MIB)
    for name in range(limit // 8192 + 2):
        assert rig.put(keys(name, 8192), 1) == 8192
    assert len(rig.store.contents) == limit


def test_the_budget_for_the_index_is_an_upper_bound(traced):
    blocks = 1 << 14
    rig = Rig(MIB)
    first = rig.store  # Freeing this store would hide what the next one allocates.
    before = tracemalloc.get_traced_memory()[0]
    rig.store = MemoryStore({HOST: TierSize(blocks * 256, blocks)}, first.limits)
    rig.settle()
    most = 0
    for name in range(5 * blocks // 512):
        rig.put(keys(name, 512), 1, "t" if name < blocks // 512 else "u")
        most = max(most, tracemalloc.get_traced_memory()[0] - before)
    assert len(rig.store.contents) == blocks
    assert 100 < (most - RECENT_MISSES_BYTES) / blocks <= INDEX_BYTES_PER_BLOCK


def test_a_block_costs_no_object_that_the_collector_tracks():
    rig = Rig(256 * MIB)
    gc.collect()
    before = len(gc.get_objects())
    assert rig.put(keys("a", 50_000)) == 50_000
    gc.collect()
    assert len(gc.get_objects()) - before < 500


@pytest.mark.parametrize(("pinned", "tenant"), [(0, "t"), (1, "t"), (0.9999, "t"), (1, "u")])
def test_a_put_into_a_full_store_does_not_look_at_every_block(monkeypatch, pinned, tenant):
    blocks = 1 << 16
    rig = Rig(blocks * 4 * KIB)
    rig.put(keys("all", blocks))
    rig.pin(keys("all", int(pinned * blocks)))
    rig.put(keys("first", 4), tenant=tenant)
    slots, looked_at = rig.store._blocks.slots, []

    class Watched(type(slots.holds)):
        def __getitem__(self, rows):
            looked_at.append(getattr(rows, "size", 1))
            return self.base[rows]

    monkeypatch.setattr(slots, "holds", slots.holds.view(Watched))
    for name in range(50):
        assert rig.put(keys(name, 4), tenant=tenant) == (0 if pinned == 1 else 4)
    assert sum(looked_at) / 50 < 200


def test_a_tenants_keyspaces_are_bounded_and_the_least_recent_is_evicted():
    rig, limit = Rig(64 * MIB), keyspaces.MAX_KEYSPACES_PER_TENANT
    rig.put(keys("a", 1), 1, "other")
    rig.put(keys("a", 1), 1)
    for revision in range(limit - 1):
        put_under_revision(rig, revision)
    assert rig.get(keys("a", 1), 2) == 0  # asking for one more evicts nothing
    assert rig.get(keys("a", 1), 1) == 1
    assert rig.put(keys("a", 1), 2) == 1
    assert len(list(rig.store._blocks.keyspaces)) == limit + 1
    assert rig.store.evicted_blocks == 1
    assert rig.stored(keys("a", 1), 1) == rig.stored(keys("a", 1), 1, "other") == [True]


def put_under_revision(rig, revision):
    holder = rig.holder()
    kind = contract(1, revision=str(revision))
    lease = rig.store.open(holder, holder.newest_number + 1, kind, rig.now, is_fill=True)
    rig.store.reserve(lease, keys("a", 1), rig.now, may_wait=True)
    assert rig.commit(lease) == 1


def test_keyspace_ids_wrap_around_without_meeting_one_in_use(monkeypatch):
    monkeypatch.setattr(keyspaces, "MAX_KEYSPACES_PER_TENANT", 2)
    monkeypatch.setattr(keyspaces, "_MAX_ID", 4)
    rig = Rig(MIB)
    rig.put(keys("a", 1))
    for size in range(1, 20):
        assert rig.stored(keys("a", 1), size) == [False]
        assert all(0 < keyspace.id <= 4 for keyspace in rig.store._blocks.keyspaces)
    assert rig.stored(keys("a", 1)) == [True]
