import numpy as np
import pytest

from gpucache.base import index
from gpucache.store.slots import NAME

CAPACITY = 3000
HASHES = {
    "its own": lambda hashes: hashes,
    "few buckets": lambda hashes: hashes & ~0x3FF0,
    "few values": lambda hashes: hashes & 3,
}


@pytest.mark.parametrize("spoil", HASHES)
def test_the_index_agrees_with_a_dict_as_it_grows_however_hashes_collide(monkeypatch, spoil):
    hashes = index.Index._hashes
    monkeypatch.setattr(index.Index, "_hashes", lambda *args: HASHES[spoil](hashes(*args)))
    monkeypatch.setattr(index, "_FIRST_BUCKETS", 2)
    choose = np.random.default_rng(0)
    # Names that differ in one byte, anywhere, and the name of all zeros.
    every = np.zeros((4000, NAME.itemsize), np.uint8)
    every[np.arange(4000), np.arange(4000) % NAME.itemsize] = np.arange(4000) // NAME.itemsize
    every = every.view(NAME).ravel()
    table, model, free = index.Index(np.zeros(CAPACITY, NAME)), {}, set(range(CAPACITY))
    for _ in range(40):
        names = choose.choice(every, min(choose.integers(400), len(free)))
        rows = choose.permutation(sorted(free))[: len(names)]
        won = [model.setdefault(*pair) for pair in zip(names.tolist(), rows.tolist(), strict=True)]
        assert table.add(names, rows).tolist() == won
        gone = [name for name in model if choose.random() < 0.03]
        table.remove(np.array([model.pop(name) for name in gone], np.int64))
        free = set(range(CAPACITY)) - set(model.values())
        assert table.find(every).tolist() == [model.get(name, -1) for name in every.tolist()]
        assert len(table) == len(model)
    assert len(model) > CAPACITY / 2


def test_keys_that_count_upwards_find_room_in_their_buckets():
    names = np.zeros((50_000, NAME.itemsize // 4), np.uint32)
    names[:, -1] = np.arange(len(names))
    names = names.view(NAME).ravel()
    table = index.Index(np.zeros(len(names), NAME))
    table._factors = np.random.default_rng(0).integers(1 << 63, size=len(table._factors))
    table.add(names, np.arange(len(names)))
    assert table.find(names).tolist() == list(range(len(names)))
    assert len(table._overflow) < len(names) / 100
