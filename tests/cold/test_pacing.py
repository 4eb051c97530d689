"""When packs are written, how many bytes are under way, and which packs go first."""

import pytest

from gpucache.cold import backlog, reclaim
from gpucache.cold.backlog import Backlog, Group
from gpucache.cold.catalog import Pack
from gpucache.cold.format import new_name
from gpucache.cold.window import Window
from gpucache.store.types import Keyspace
from tests.support.blocks import chain, contract_of

MIB = 1 << 20
RANKS = [Group(Keyspace(n, "t", contract_of(256 << 10, tp_rank=n, tp_size=8))) for n in range(8)]


def packs_of_a_decode(gap_s, for_s, turnover_per_s=0):
    """Each rank gains a block every `gap_s`. Returns the packs' sizes, and the longest wait."""
    now, sizes, longest_s, next_at = 0, [], 0, 0
    waiting = Backlog(64 * MIB, turnover=lambda tenant: now * turnover_per_s)
    while now < for_s or waiting.blocks:
        if next_at <= now < for_s:
            for group in RANKS:
                waiting.add(group, [repr(now).encode()], {}, now)
            next_at += gap_s
        while group := waiting.due(now, at_once=False):
            sizes.append(len(taken := waiting.take(group, now)))
            longest_s = max(longest_s, now - float(next(iter(taken))))
        now += 0.25
    return sizes, longest_s


def test_slow_decoding_at_tp_8_makes_one_pack_a_rank():
    assert packs_of_a_decode(gap_s=0.75, for_s=22.5)[0] == [30] * 8


def test_a_trickle_cannot_fill_the_catalog_and_no_block_waits_for_ever():
    sizes, longest_s = packs_of_a_decode(gap_s=5, for_s=3600)
    assert len(sizes) <= 8 * (backlog.SMALL_PACKS_AT_ONCE + 3600 / 120 + 1)
    assert longest_s <= 120


def test_blocks_do_not_wait_until_they_are_evicted():
    assert packs_of_a_decode(gap_s=0.75, for_s=60, turnover_per_s=0.1)[1] <= 2.75


def test_the_backlog_is_bounded_and_its_groups_take_turns(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BLOCKS", 10)
    (first, second), keys, waiting = RANKS[:2], chain(contract_of(), 9), Backlog(MIB)
    assert (waiting.add(first, keys, {}, 0), waiting.add(second, keys[:3], {}, 0)) == (0, 2)
    assert (waiting.due(0, at_once=False), list(waiting.take(first, 0))) == (first, keys[:4])
    assert list(waiting.take(first, 0)) == keys[4:8]
    assert (waiting.due(0, at_once=False), waiting.size_bytes) == (None, MIB // 2)
    assert waiting.due(0, at_once=True) is second


@pytest.mark.parametrize("life_s", [2, 3600, 86400 * 30])
def test_blocks_share_a_pack_only_if_they_expire_at_about_the_same_time(life_s):
    now_ms, keyspace = 1_800_000_000_000, RANKS[0].keyspace
    expiries = [now_ms + life_s * (1000 + n) for n in range(1000)]
    by_group = {}
    for expires_ms in expiries:
        by_group.setdefault(Group.of(keyspace, 0, expires_ms, now_ms), []).append(expires_ms)
    assert len(by_group) < 40
    assert all(own[-1] - own[0] <= (own[-1] - now_ms) / 16 for own in by_group.values())


@pytest.mark.parametrize("bytes_per_s", [2e5, 5e6, 1e9])
def test_the_window_finds_what_a_link_can_carry_in_time(bytes_per_s):
    window, now, outcomes = Window(64 * MIB, 256 * MIB), 0, []
    for _ in range(12):
        size_bytes, flights = min(64 * MIB, window.size_bytes), []
        while window.admits(size_bytes):
            flights.append(window.begin(size_bytes, 20, now))
        took_s = len(flights) * size_bytes / bytes_per_s
        now += min(took_s, 20)
        outcomes.append(took_s <= 20)
        for each in flights:
            window.end(each, now, 1 if took_s <= 20 else 0.5)
    assert all(outcomes[3:])
    assert window.size_bytes >= min(256 * MIB, 5 * bytes_per_s)


def packs_of(at, count, head=(), first_key=0):
    """A chain's packs, written a second apart, after the packs of its `head`."""
    packs = []
    for n in range(count):
        heads = bytes.fromhex("".join(each.name for each in (*head, *packs)))
        pack = Pack(new_name(), 1, 1, 1, 1, frozenset(), frozenset(), 1000, at + n, heads=heads)
        pack.first_key = first_key + n
        packs.append(pack)
    return packs


def test_reclaim_takes_tails_first_across_turns_and_ranks_and_expires_no_head_before_its_tail():
    opening, other = packs_of(0, 3, first_key=10), packs_of(100, 2, first_key=20)
    turn = packs_of(200, 2, opening, 30)
    everything = reclaim.Excess(100, 0)
    order = reclaim.victims(opening + other + turn, everything, 0)
    assert order == (opening + turn + other)[::-1]
    expired = reclaim.victims(opening + other + turn, reclaim.Excess(0, 0), 1150)
    assert expired == other[::-1]
    ranks = [packs_of(0.5 * rank, 3) for rank in range(2)]
    order = reclaim.victims(ranks[0] + ranks[1], everything, 0)
    assert [each.first_key for each in order] == [2, 2, 1, 1, 0, 0]
