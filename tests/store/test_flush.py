from gpucache.store import cleanup
from gpucache.store.types import Selection
from tests.store.rig import KIB, MIB, Rig, keys


def test_flushed_blocks_miss_at_once_and_their_room_comes_back_in_small_steps():
    rig, count = Rig(16 * MIB), 3 * cleanup.BLOCKS_PER_STEP
    rig.put(keys("a", count))
    rig.put(keys("a", 5), tenant="u")
    assert rig.store.flush(Selection("t")) == count
    assert rig.get(keys("a", count)) == 0
    assert rig.put(keys("a", 7)) == 7
    left = [len(rig.store.contents) for _ in iter(rig.store.clean_up, False)]
    assert left == [12 + each * cleanup.BLOCKS_PER_STEP for each in (2, 1, 0)]
    assert (rig.get(keys("a", count)), rig.get(keys("a", 5), tenant="u")) == (7, 5)
    assert rig.store.evicted_blocks == 0


def test_a_fill_under_way_stores_nothing_and_a_pin_keeps_its_slots():
    rig = Rig(MIB)
    rig.put(keys("a", 4))
    pin, fill = rig.pin(keys("a", 4)), rig.reserve(keys("b", 4))
    rig.store.flush(Selection())
    while rig.store.clean_up():
        pass
    assert rig.commit(fill) == 0
    assert not any(rig.stored(keys("b", 4)))
    assert rig.accounts().quarantined_bytes == 4 * 4 * KIB
    rig.release(pin)
    assert rig.accounts().free_bytes == MIB


def test_a_block_that_is_promoted_during_a_flush_is_freed_too(monkeypatch):
    monkeypatch.setattr(cleanup, "BLOCKS_PER_STEP", 1)
    rig = Rig(64 * MIB, 8 * MIB)
    rig.put(keys("a", 4), MIB)
    rig.get(keys("a", 4), MIB)
    move = rig.store.moves.plan(rig.now)
    rig.store.flush(Selection())
    rig.store.clean_up()
    rig.store.moves.finish(move, 0, copied=True)
    while rig.store.clean_up():
        pass
    assert [each.live_bytes for each in rig.store.accounts().values()] == [0, 0]
