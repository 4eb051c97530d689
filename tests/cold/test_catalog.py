import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucache.cold import fingerprint_index, reclaim
from gpucache.cold.catalog import MANIFESTS_BYTES, Catalog, Pack, TombstoneRecord
from gpucache.cold.format import Tombstone, new_name

SCOPE = bytes(16)
SCOPES = frozenset([SCOPE])
ALL = np.arange(12, dtype=np.uint64)


def pack_of(blocks=1, after=(), written_at=0, retention_s=100):
    sizes = (blocks, 1000, 1000)
    return Pack(new_name(), 1, *sizes, frozenset(after), SCOPES, retention_s, written_at)


STEPS = st.tuples(
    st.sampled_from(["put", "put", "invalidate", "flush", "merge"]),
    st.sets(st.integers(0, 11), min_size=1),
)


@given(st.lists(STEPS, max_size=20), st.randoms())
def test_a_block_is_there_if_it_was_put_last_in_whatever_order_the_objects_are_read(steps, chance):
    writer, there, objects = Catalog(1 << 30), set(), []
    for verb, numbers in steps:
        fingerprints = np.array(sorted(numbers), np.uint64)
        if verb == "put":
            objects.append((writer.tombstones_of(fingerprints, SCOPES), fingerprints))
            writer.add_pack(pack_of(len(fingerprints), objects[-1][0]), fingerprints)
            there |= numbers
        elif verb == "merge":
            runs = writer.index.take_runs()
            if runs:
                writer.index.replace(runs, fingerprint_index.merged(runs, writer.numbers()))
        else:
            tombstone = (
                Tombstone(scope=SCOPE) if verb == "flush" else Tombstone(fingerprints.tobytes())
            )
            objects.append((new_name(), tombstone))
            writer.add_tombstone(TombstoneRecord(*objects[-1], 0))
            there = set() if verb == "flush" else there - numbers
    reader = Catalog(1 << 30)
    for first, second in chance.sample(objects, len(objects)):
        if isinstance(second, Tombstone):
            reader.add_tombstone(TombstoneRecord(first, second, 0))
        else:
            reader.add_pack(pack_of(len(second), first), second)
    for record in list(reader.tombstones.values()):
        if not reader.killed_by(record):
            reader.forget(record)
    for catalog in (writer, reader):
        assert {at for at, pack in enumerate(catalog.locate(ALL)) if pack} == there


def test_a_large_index_finds_every_fingerprint_while_it_merges_and_drops_forgotten_packs():
    catalog = Catalog(1 << 30)
    fingerprints = np.random.default_rng(1).integers(1 << 63, size=(60, 8192), dtype=np.uint64)
    packs = [pack_of(8192) for _ in fingerprints]
    for pack, own in zip(packs[:50], fingerprints, strict=False):
        catalog.add_pack(pack, own)
    for pack in packs[:20]:
        catalog.forget(pack)
    assert catalog.needs_merge
    runs = catalog.index.take_runs()
    run = fingerprint_index.merged(runs, catalog.numbers())
    for pack, own in zip(packs[50:], fingerprints[50:], strict=True):
        catalog.add_pack(pack, own)
    catalog.index.replace(runs, run)
    assert catalog.locate(fingerprints[:, 77].copy()) == [None] * 20 + packs[20:]
    assert len(catalog.index) == catalog.blocks == 40 * 8192


@pytest.mark.parametrize(("excess_bytes", "count"), [(0, 1), (1000, 1), (1001, 2), (10**6, 4)])
def test_expired_packs_go_first_then_the_least_used_and_never_one_not_enrolled(excess_bytes, count):
    expired, old, young, renewed = (pack_of(written_at=at) for at in (0, 60, 70, 0))
    renewed.renewed_at = 80
    packs = [renewed, young, pack_of(retention_s=0), old, expired]
    chosen = reclaim.victims(packs, reclaim.Excess(excess_bytes, 0), now=150)
    assert chosen == [expired, old, young, renewed][:count]


def test_a_block_that_is_put_and_invalidated_over_and_over_makes_its_dead_copies_go():
    catalog, fingerprints = Catalog(1 << 20), ALL[:1]
    for at in range(100):
        catalog.add_tombstone(TombstoneRecord(new_name(), Tombstone(fingerprints.tobytes()), at))
        catalog.add_pack(
            newest := pack_of(1, catalog.tombstones_of(fingerprints, SCOPES), at), fingerprints
        )
    assert catalog.locate(fingerprints) == [newest]
    assert catalog.is_full  # of the 5,050 names of tombstones that its packs hold
    excess = reclaim.Excess(0, reclaim.over(catalog.size_bytes, catalog.limit_bytes))
    for pack in reclaim.victims(catalog.packs.values(), excess, now=0):
        catalog.forget(pack)
    assert 0.75 < catalog.size_bytes / catalog.limit_bytes <= reclaim.LOW_SHARE
    assert catalog.locate(fingerprints) == [newest]


def test_manifests_are_kept_while_there_is_room_and_a_forgotten_pack_makes_room():
    catalog, packs = Catalog(1 << 30), [pack_of() for _ in range(4)]
    for pack in packs:
        pack.manifest = bytes(MANIFESTS_BYTES // 2)
    for pack in packs[:3]:
        catalog.add_pack(pack, ALL[:1])
    catalog.forget(packs[0])
    catalog.add_pack(packs[3], ALL[:1])
    assert [bool(pack.manifest) for pack in packs[1:]] == [True, False, True]
