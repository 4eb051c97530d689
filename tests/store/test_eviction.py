import random

import pytest

from gpucache.errors import Cause
from tests.store.rig import KIB, MIB, Rig, keys

ROOM = 64 * 4 * KIB  # 64 blocks


def test_a_chain_loses_its_tail_before_its_head():
    rig = Rig(ROOM)
    rig.put(keys("old", 64))
    assert rig.put(keys("new", 10)) == 10
    assert rig.stored(keys("old", 64)) == [True] * 54 + [False] * 10


@pytest.mark.parametrize(("use", "lost"), [(Rig.get, "b"), (Rig.put, "b"), (Rig.stored, "a")])
def test_reading_or_storing_again_is_use_but_looking_is_not(use, lost):
    rig = Rig(ROOM)
    rig.put(keys("a", 32))
    rig.put(keys("b", 32))
    use(rig, keys("a", 32))
    rig.put(keys("c", 32))
    assert [name for name in "abc" if not any(rig.stored(keys(name, 32)))] == [lost]


def put_in_batches(rig, name, count, batch):
    follows = 0
    for first in range(0, count, batch):
        lease = rig.reserve(keys(name, min(batch, count - first), first), follows=follows)
        rig.commit(lease)
        follows = lease.number


@pytest.mark.parametrize("batch", [7, 64, 200])
def test_a_chain_longer_than_the_room_keeps_its_head(batch):
    rig = Rig(ROOM)
    rig.put(keys("old", 64))
    put_in_batches(rig, "long", 200, batch)
    assert rig.stored(keys("long", 200)) == [True] * 64 + [False] * 136


@pytest.mark.parametrize("seed", range(6))
def test_eviction_is_exactly_lru_with_batches_and_pins(seed):
    rig, choose = Rig(ROOM), random.Random(seed)
    order, pins = [], []  # the next to leave comes last
    for _ in range(250):
        name, count = choose.randrange(12), choose.randint(1, choose.choice([8, 70]))
        chain = [(name, at) for at in range(count)]
        held = {block for _, blocks in pins for block in blocks}
        if choose.random() < 0.2:
            hit = chain[: next((at for at in range(count) if chain[at] not in order), count)]
            pins.append((rig.pin(keys(name, count)), hit))
            order = hit + [block for block in order if block not in hit]
        elif pins and choose.random() < 0.4:
            rig.release(pins.pop(choose.randrange(len(pins)))[0])
        else:
            put_in_batches(rig, name, count, choose.choice([3, 16, 70]))
            order = chain + [block for block in order if block not in chain]
            unheld = [block for block in order if block not in held]
            gone = set(unheld[64 - len(held) :])
            order = [block for block in order if block not in gone]
        stored = {
            (n, at) for n in range(12) for at, hit in enumerate(rig.stored(keys(n, 70))) if hit
        }
        assert stored == set(order)


def test_a_batch_that_follows_a_waiting_one_is_still_its_tail():
    rig = Rig(64 * MIB)
    rig.put(keys("small", 16384))
    head = rig.open(MIB, "u", is_fill=True)
    assert rig.store.reserve(head, keys("a", 32), rig.now, may_wait=True) is None
    tail = rig.reserve(keys("a", 32, 32), MIB, "u", follows=head.number)
    rig.wait_for_room(head, keys("a", 32))
    assert rig.commit(head) == rig.commit(tail) == 32
    rig.put(keys("b", 8), MIB, "u")
    assert rig.stored(keys("a", 64), MIB, "u") == [True] * 56 + [False] * 8


def test_a_head_that_another_writer_won_outlives_the_tail():
    rig = Rig(ROOM)
    short, long = rig.reserve(keys("a", 8)), rig.reserve(keys("a", 16))
    rig.commit(short)
    rig.commit(long)
    rig.put(keys("b", 56))
    assert rig.stored(keys("a", 16)) == [True] * 8 + [False] * 8


def test_pinned_blocks_stay_and_a_put_says_that_it_is_full():
    rig = Rig(ROOM)
    rig.put(keys("a", 64))
    rig.pin(keys("a", 60))
    lease = rig.open(is_fill=True)
    assert rig.store.reserve(lease, keys("b", 10), rig.now, may_wait=True) == (4, Cause.FULL)
    assert rig.get(keys("a", 64)) == 60
