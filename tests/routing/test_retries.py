"""What is sent again, and what takes effect, when a reply from one shard of a fleet is lost."""

import functools
import time

import pytest

import gpucache
from gpucache.client import connecting
from gpucache.errors import Fault
from gpucache.routing.ledger import Ledger
from gpucache.routing.mutation import MAX_SENDS
from gpucache.transport.wire import messages as m
from tests.support.blocks import blocks_for
from tests.support.members import CONTRACT, hits, put
from tests.support.proxy import Proxy, lose, once
from tests.support.servers import eventually
from tests.support.wire import Wire


@pytest.fixture
def proxy(running, arrange):
    """A proxy in front of shard b, in a fleet of a and b."""
    with Proxy(running.servers["b"]) as proxy:
        arrange([*running.named("a"), gpucache.Member("b", proxy.address)])
        yield proxy


def lose_replies(sent, proxy, kind, times=1, hook=lose):
    """Loses the replies to the first `times` requests of that kind to shard b."""

    def before(address, request):
        is_for_b = isinstance(request, kind) and address == proxy.address
        if is_for_b and sent.to(kind).count(proxy.address) <= times:
            proxy.to_client = once(hook)

    sent.clear()
    sent.before = before


@pytest.mark.plain_shards
@pytest.mark.parametrize(
    ("kind", "retries", "result", "sends"),
    [
        (m.Get, False, 1, 1),
        (m.Get, True, 1, 1),
        (m.ReservePut, True, 1, 1),
        (m.Commit, False, 1, 1),
        (m.Commit, True, 3, 2),
        (m.Invalidate, False, 2, 1),
        (m.Invalidate, True, 3, 2),
    ],
)
def test_only_a_commit_or_invalidation_is_sent_again_and_only_if_asked(
    running, proxy, sent, new_keys, kind, retries, result, sends
):
    keys = new_keys("ab", "aba")
    blocks = blocks_for(CONTRACT, keys)
    with running.connect(retry_mutations=retries, data_path="tcp") as client:
        cache = client.cache(CONTRACT)
        if kind in (m.Get, m.Invalidate):
            assert cache.put(keys, blocks) == 3
        lose_replies(sent, proxy, kind)
        if kind is m.Get:
            assert cache.get(keys) == blocks[:result]
        elif kind is m.Invalidate:
            assert cache.invalidate(keys) == result
        else:
            assert cache.put(keys, blocks) == result
        assert client.stats.faults == ({} if result == 3 else {"unreachable": 1})
        eventually(lambda: running.status("b")["leases"] == 0)
        assert cache.contains(keys[1:2]) == [kind in (m.Get, m.Commit)]
        assert sent.to(kind).count(proxy.address) == sends
        assert client.stats.ledger_entries == 0


def test_an_invalidation_sent_again_spares_a_block_that_was_stored_meanwhile(
    running, proxy, sent, new_key
):
    key = new_key(ab="b")
    with running.connect(retry_mutations=True) as client, Wire(running.servers["b"]) as other:

        def store_and_lose(link, chunk):
            assert other.contains(CONTRACT, [key]) == [False]
            other.put(CONTRACT, [key])
            return lose(link, chunk)

        assert put(client, key)
        lose_replies(sent, proxy, m.Invalidate, hook=store_and_lose)
        assert client.cache(CONTRACT).invalidate([key]) == 1
        assert len(sent.to(m.Invalidate)) == 2
        assert hits(client, key)


def test_nothing_is_sent_again_to_a_shard_that_restarted_meanwhile(fleet, sent, new_key):
    key = new_key(ab="b")
    with fleet.connect(retry_mutations=True, timeout=50) as client:
        assert put(client, key)

        def restart(_, request):
            # While this runs the connection cannot fail its requests,
            # so the retry finds the new server.
            if isinstance(request, m.Invalidate) and len(sent.to(m.Invalidate)) == 1:
                fleet.kill("b")
                fleet.restart("b")

        sent.before = restart
        assert client.cache(CONTRACT).invalidate([key]) == 0
        eventually(lambda: put(client, key))
        assert len(sent.to(m.Invalidate)) == 1


def test_a_full_ledger_refuses_new_mutations_until_the_ambiguous_one_runs_out(
    running, proxy, sent, new_keys, monkeypatch
):
    monkeypatch.setattr(connecting, "Ledger", functools.partial(Ledger, capacity=1))
    stored, lost, new = new_keys("ab", "aba")
    with running.connect(retry_mutations=True, data_path="tcp") as client:
        assert put(client, stored)
        eventually(lambda: client.stats.ledger_entries == 0)  # The listener settles the commit.
        lose_replies(sent, proxy, m.Invalidate, times=MAX_SENDS)
        assert client.cache(CONTRACT).invalidate([lost]) == 0
        assert (len(sent.to(m.Invalidate)), client.stats.ledger_entries) == (MAX_SENDS, 1)
        sent.clear()
        assert not put(client, new)
        assert client.cache(CONTRACT).invalidate([stored]) == 0
        assert sent.to(m.ReservePut | m.Invalidate) == []
        assert client.stats.faults == {"unreachable": 1, "busy": 2}
        assert hits(client, stored)
        later = time.monotonic() + 31
        assert client._resources.shards()._context.ledger.size(later) == 0
        assert put(client, new)


def test_retries_are_refused_unless_the_shards_remember_for_longer_than_the_timeout(fleet):
    with pytest.raises(gpucache.ConfigError, match=r"timeout of 60 s, and .* does for 60 s"):
        fleet.connect(retry_mutations=True, timeout=60)


def test_an_entry_leaves_the_ledger_only_when_it_is_settled_or_its_time_is_over():
    ledger = Ledger(5, capacity=2)
    first, _ = ledger.enter(0), ledger.enter(1)
    with pytest.raises(Fault, match="2 mutations"):
        ledger.enter(4.9)
    ledger.settle(first)
    assert ledger.enter(4.9) == 3
    assert [ledger.size(now) for now in (5.9, 6, 9.9)] == [2, 1, 0]
