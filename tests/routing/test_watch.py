"""A watch learns what one server holds, whoever changed that, and of its own tenant only."""

import contextlib
from concurrent.futures import Future

import pytest

import gpucache
from gpucache.contract import encode
from gpucache.server.requests.feeds import MAX_FEEDS_PER_TENANT
from gpucache.transport.control.requests import Requests
from gpucache.transport.wire import messages as m
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import CONTRACT, Members
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import Wire

TINY = contract_of(64)


def put(client, keys, contract=CONTRACT, **terms):
    assert client.cache(contract).put(keys, blocks_for(contract, keys), **terms) == len(keys)


def follow(watch, held, until):
    """Keeps `held` as a caller would, until it equals `until`."""

    def has_arrived():
        for key, is_held in watch.poll().items():
            assert is_held != (key in held)
            held.symmetric_difference_update([key])
        return held == set(until)

    eventually(has_arrived)


@pytest.fixture(scope="module")
def server(launch_for_module):
    config = acl("default", "default") + acl("other", "other") + acl("slow", "slow")
    config += acl("narrow", "default", ["read"], ["one"])
    return launch_for_module("64MiB", config=config + "[tenants.slow]\nitems_per_second = 1000\n")


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:
        yield lambda identity="default": stack.enter_context(
            gpucache.connect(server.address, server.credentials_of(identity), timeout=30)
        )


def test_a_block_counts_while_every_rank_has_it_and_is_told_once(server, connect):
    ranks = [contract_of(tp_rank=rank, tp_size=2) for rank in (0, 1)]
    keys, writer, watch = chain(ranks[0], 3, "ranks"), connect(), connect().watch(ranks)
    put(writer, keys[:1], ranks[0])
    watch.add(keys)
    assert watch.poll() == {}
    put(writer, keys, ranks[1], label="gone")
    assert (watch.poll(), watch.poll()) == ({keys[0]: True}, {})
    watch.discard(keys[2:])
    put(writer, keys, ranks[0])
    assert watch.poll() == {keys[1]: True}
    assert writer.erase("gone")
    assert watch.poll() == dict.fromkeys(keys[:2], False)
    assert not any(status(server)["tenants"]["default"]["missed_blocks"].values())


def test_a_feed_has_only_the_ends_of_its_own_tenants_and_namespaces_keys(server, connect):
    mine, elsewhere = contract_of(namespace="one"), contract_of(namespace="two")
    keys = chain(mine, 2, "apart")
    with Wire(server, server.credentials_of("narrow")) as wire:
        first = wire.ask(m.Watch([encode(mine)], b""))
        again = m.Watch([encode(mine)], b"".join(keys), first.feed, first.cursor)
        put(connect("other"), keys, mine)
        put(connect(), keys, elsewhere)
        assert wire.ask(again) == m.Watched(first.feed, first.cursor, b"", False, 2, b"\0")
        put(connect(), keys[1:], mine)
        assert wire.ask(again) == m.Watched(first.feed, 1, keys[1][-8:], False, 2, b"\2")
        assert wire.ask(m.Watch([encode(mine)], b"", first.feed, 2)).has_gap
        assert wire.ask(m.Watch([encode(elsewhere)], b"")).cause == "denied"
        with Wire(server, server.credentials_of("other")) as other:
            for number in range(MAX_FEEDS_PER_TENANT + 1):
                other.ask(m.Watch([encode(contract_of(namespace=str(number)))], b""))
            assert other.ask(again).has_gap
        assert not wire.ask(again).has_gap


@pytest.mark.release
def test_a_watch_that_has_fallen_behind_the_feed_catches_up(connect):
    client, keys, held = connect(), chain(TINY, 4, "behind"), set()
    watch, current = client.watch([TINY]), client.watch([TINY])
    watch.add(keys)
    put(client, keys[:2], TINY)
    follow(watch, held, keys[:2])
    client.cache(TINY).invalidate(keys[:1])
    put(client, keys[2:], TINY)
    others = chain(TINY, m.MAX_KEYS, "others")
    for _ in range(m.MAX_FEED_BLOCKS // m.MAX_KEYS // 2):
        client.cache(TINY).put(others, [bytes(64)] * len(others))
        assert client.cache(TINY).invalidate(others) == len(others)
        assert current.poll() == {}
    follow(watch, held, keys[1:])


def test_a_rate_delays_a_watch_and_takes_nothing_from_the_tenants_calls(connect):
    client, keys = connect("slow"), chain(TINY, 1100, "slow")
    watch = client.watch([TINY])
    watch.add(keys)
    assert watch.poll() == {}
    put(client, keys[200:], TINY)
    watch.discard(keys[:1000])
    follow(watch, set(), keys[1000:])


def test_a_watch_with_more_to_ask_than_time_allows_goes_on_at_the_next_poll(
    server, clock, monkeypatch
):
    def ask_slowly(*arguments):
        answer = ask(*arguments)
        answer.result(60)
        clock.skip_to(clock.now() + clock.timeout_s * 0.3)
        return answer if clock.now() < give_up_at else Future()

    pem = server.credentials_of("default")
    with gpucache.connect(server.address, pem, timeout=clock.timeout_s) as client:
        keys, told = chain(TINY, 6, "late"), {}
        put(client, keys, TINY)
        monkeypatch.setattr(m, "MAX_KEYS", 1)
        watch, ask = client.watch([TINY]), Requests.ask
        watch.add(keys)
        monkeypatch.setattr(Requests, "ask", ask_slowly)
        for _ in range(4):
            give_up_at = clock.now() + clock.timeout_s
            told |= watch.poll()
        assert told == dict.fromkeys(keys, True) and not client.stats.faults


@pytest.fixture
def own_fleet(tmp_path):
    with Members(tmp_path) as fleet:
        fleet.start("a")
        fleet.start("b")
        fleet.apply("ab")
        fleet.await_tables("ab")
        yield fleet


@pytest.mark.release
def test_a_member_is_watched_for_its_own_memory_across_a_restart(own_fleet):
    fleet = own_fleet
    keys, held = chain(CONTRACT, 4, "member"), set()
    with fleet.connect() as far, pytest.raises(gpucache.InvalidArgument, match="with local"):
        far.watch([CONTRACT])
    with (
        fleet.connect(local=fleet.servers["a"].address) as here,
        fleet.connect(local=fleet.servers["b"].address) as there,
    ):
        watch = here.watch([CONTRACT])
        watch.add(keys)
        put(there, keys)
        assert watch.poll() == {}
        assert len(here.cache(CONTRACT).get(keys[:3])) == 3
        follow(watch, held, keys[:3])
        fleet.kill("a")
        follow(watch, held, [])
        fleet.restart("a")
        eventually(lambda: not here.stats.shards_down)
        with fleet.connect(local=fleet.servers["a"].address) as another:
            put(another, keys[:1])
        follow(watch, held, keys[:1])


def test_a_server_without_the_feature_is_not_asked(connect):
    client, keys = connect(), chain(CONTRACT, 1, "old")
    put(client, keys)
    watch = client.watch([CONTRACT])
    watch._shard.welcome.features.remove(m.WATCHES)
    watch.add(keys)
    assert (watch.poll(), watch.poll()) == ({}, {})
    assert client.stats.faults["unsupported"] == 1
