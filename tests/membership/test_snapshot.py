import hashlib
import re
from pathlib import Path

import numpy as np
import pytest

from gpucache import ConfigError, Member, Snapshot
from gpucache.membership.ownership_table import (
    SLOTS,
    keeper_table,
    moved_share,
    owner_table,
    shares,
    slots_of,
)
from gpucache.membership.snapshot_text import from_text, to_text

DOCUMENT = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
TYPED = """epoch = 3
[[shard]]
name = "b"
address = "[fd00::2]:7380"
weight = 2
[[shard]]
name = "a"
address = "cache-1.example:7380"
"""
MEANT = Snapshot(3, [Member("a", "cache-1.example:7380"), Member("b", "[fd00::2]:7380", 2)])


def fleet(**weights):
    return Snapshot(1, [Member(name, f"{name}:1", weight) for name, weight in weights.items()])


def equals(count):
    return fleet(**{f"s{number}": 1 for number in range(count)})


def owner_by_the_recipe(snapshot, slot):
    def rank(member):
        seed = int.from_bytes(hashlib.sha256(member.name.encode()).digest()[:8], "little")
        x = (seed + (slot + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        draw = x ^ x >> 31
        top = draw >> 33 | 1
        log = top.bit_length() - 1
        m = top << (30 - log)
        for _ in range(24):
            m = m * m >> 30
            m, log = m >> (m >> 31), log << 1 | m >> 31
        return (((31 << 24) - log) << 16) // member.weight, -draw

    return min(snapshot.shards, key=rank)


@pytest.mark.parametrize("snapshot", [equals(5), fleet(a=1, b=1, c=2, d=7, e=7)])
def test_the_table_follows_from_the_documented_recipe(snapshot):
    table = owner_table(snapshot)
    for slot in [*range(0, SLOTS, 61), SLOTS - 1]:
        assert snapshot.shards[table[slot]] == owner_by_the_recipe(snapshot, slot)


def test_the_documented_vector_is_what_the_code_makes():
    names = "".join("abc"[place] for place in owner_table(fleet(a=1, b=1, c=2)))
    assert names[:32] in DOCUMENT
    assert hashlib.sha256(names.encode()).hexdigest() in DOCUMENT
    key = bytes.fromhex(re.search(r"^  ([0-9a-f]{64})$", DOCUMENT, re.MULTILINE)[1])
    slot = int.from_bytes(key[:8], "little") * 0x9E3779B97F4A7C15 % 2**64 >> 48
    assert slots_of(key + key).tolist() == [slot, slot]
    assert f"in slot {slot}." in DOCUMENT


def test_shares_follow_weights():
    assert shares(fleet(a=1, b=2, c=3, d=4)) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)


@pytest.mark.parametrize("order", ["little", "big"])
def test_keys_whose_routes_are_mere_counters_spread_too(order):
    keys = b"".join(number.to_bytes(8, order) + bytes(24) for number in range(8000))
    assert np.bincount(owner_table(equals(8))[slots_of(keys)]).max() < 1200


def test_a_ninth_shard_takes_a_ninth_and_nothing_else_moves():
    before, after = owner_table(equals(8)), owner_table(equals(9))
    assert set(after[before != after]) == {8}
    assert moved_share(equals(8), equals(9)) == pytest.approx(1 / 9, abs=0.005)


def test_a_greater_weight_moves_slots_to_that_shard_alone():
    before, after = owner_table(fleet(a=1, b=1, c=1)), owner_table(fleet(a=1, b=3, c=1))
    assert set(after[before != after]) == {1}


@pytest.mark.parametrize(
    "data",
    [
        to_text(MEANT),
        TYPED.encode(),
        TYPED.replace("\n", "\r\n").encode("utf-8-sig"),
        TYPED.replace("\n", "\r").encode(),
        TYPED.encode("utf-16"),
        TYPED.replace("fd00::2", "FD00:0:0::0002").replace("cache-1", " Cache-1").encode(),
        TYPED.replace("\n", "  # ours\n\n\t").rstrip().encode(),
    ],
    ids=["written", "typed", "windows", "cr", "utf-16", "spelling", "comments"],
)
def test_a_snapshot_is_read_as_people_type_it(data):
    assert from_text(data, "f") == MEANT


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"b"', '"A"', "listed twice"),
        ("[fd00::2]", "CACHE-1.example", "both at cache-1.example:7380"),
        (TYPED, "epoch = 3", "no shard"),
        ("epoch = 3", "epoch = 0", "from 1 up"),
        ("epoch = 3", "epoch = true", "from 1 up"),
        ("epoch = 3", "format = 2", "upgrade"),
        ("weight = 2", "weight = 0.5", "whole number from 1 to 1000"),
        ("weight = 2", "wieght = 2", "line 5: unknown key 'wieght'; did you mean 'weight'"),
        ("weight = 2", "epoch = 4", "move it above"),
        ("[[shard]]", "[[shards]]", "line 2: unknown key 'shards'; did you mean 'shard'"),
        ("epoch = 3", 'name = "c"', r"begin each shard with \[\[shard\]\]"),
        ('name = "a"', "", "shard 2 has no name"),
        ('"a"', '"a\\u001b"', r"name is up to 63 .* 'a\\x1b'"),
        ('"a"', "\u201ca\u201d", r"line 7.*\\u201c"),
        ("[fd00::2]:7380", "fd00::2", r"\[IPV6\]:PORT"),
        ("[fd00::2]", "0.0.0.0", "no client can dial"),
        (":7380", ":0", "no client can dial"),
        ("epoch = 3", "#" * 600_000, "at most 512 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_snapshot_is_refused_with_its_cause(old, new, cause):
    with pytest.raises(ConfigError, match=f"^f: .*{cause}"):
        from_text(TYPED.replace(old, new).encode(), "f")


def test_the_largest_fleet_fits_in_a_snapshot_and_a_larger_is_refused():
    host = ".".join(["h" * 62] * 4)
    members = [Member(f"{number:063}", f"{host}:{60000 + number}", 1000) for number in range(1025)]
    largest = Snapshot(2**63 - 1, members[:-1])
    assert from_text(to_text(largest), "f") == largest
    with pytest.raises(ConfigError, match="at most 1024"):
        Snapshot(1, members)


@pytest.mark.parametrize("weights", [(1, 1, 1, 1), (1, 2, 2, 5), (3, 1, 1, 1), (1, 2, 3, 4)])
def test_a_slot_s_standby_is_its_owner_once_the_owner_has_left(weights):
    shards = [
        Member(name, f"{name}:1", weight) for name, weight in zip("abcd", weights, strict=True)
    ]
    owners, standbys = keeper_table(Snapshot(1, shards))
    for gone in range(4):
        after = owner_table(Snapshot(2, shards[:gone] + shards[gone + 1 :]))
        assert (after + (after >= gone) == standbys)[owners == gone].all()
