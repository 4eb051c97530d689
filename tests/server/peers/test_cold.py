"""Members on one cold tier: each catalogs its own slots, and a dead holder's blocks come back."""

import contextlib

import pytest

import gpucache
from gpucache.cold.format import Kind
from gpucache.membership.ownership_table import slots_kept, slots_of
from tests.cold.rig import CONTRACT, hits, put
from tests.support.blocks import chain
from tests.support.members import Members, keys_owned
from tests.support.proxy import Proxy, swallow
from tests.support.servers import eventually


@pytest.fixture
def start(directory, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(names, listed=None):
            fleet = stack.enter_context(Members(tmp_path / "fleet"))
            for name in names:
                fleet.start(name, more=directory.table())
            fleet.apply(listed or names)
            await_catalogs(fleet, listed or names)
            return fleet

        yield start


def await_catalogs(fleet, names):
    eventually(lambda: all(fleet.status(name)["cold"]["state"] == "ready" for name in names))


def kept(fleet, name, keys):
    return int(slots_kept(fleet.plane.snapshot(), name)[slots_of(b"".join(keys))].sum())


def test_a_dead_holder_s_blocks_come_back_but_not_the_invalidated_ones(start, directory):
    fleet = start("abc")
    chains = [keys_owned(salt, "abc", "abcbca") for salt in range(4)]
    everything = [key for keys in chains for key in keys]
    with fleet.connect(local=fleet.servers["a"].address) as writer:
        for keys in chains:
            put(writer, keys)
        for name in "bc":
            count = kept(fleet, name, everything)
            eventually(lambda n=name, c=count: fleet.status(n)["cold"]["blocks"] == c)
        assert writer.cache(CONTRACT).invalidate([chains[0][0], chains[1][4]]) == 2
    assert len(directory.names(Kind.TOMBSTONE)) == 2
    fleet.kill("a")
    with fleet.connect() as client, fleet.connect(local=fleet.servers["b"].address) as node:
        for reader, some, counts in ((client, chains[::2], [0, 6]), (node, chains[1::2], [4, 6])):
            assert [reader.lookup_async([CONTRACT], keys).result(30) for keys in some] == counts
            assert [hits(reader, keys) for keys in some] == counts


def test_a_member_catalogs_the_slots_that_it_keeps_in_each_epoch(start, directory):
    keys = [chain(CONTRACT, 1, salt)[0] for salt in range(200)]
    directory.plant(keys)
    fleet = start("abcd", "abc")
    for names in ("abc", "abcd", "bd"):
        fleet.apply(names)
        await_catalogs(fleet, names)
        counts = [fleet.status(name)["cold"]["blocks"] for name in names]
        assert counts == [kept(fleet, name, keys) for name in names]
        assert sum(counts) == 2 * len(keys)
        with fleet.connect() as client:
            assert client.cache(CONTRACT).lookup(keys) == 200


@pytest.mark.release
def test_a_member_that_missed_an_invalidation_does_not_write_its_copy_again(directory, tmp_path):
    keys = keys_owned("missed", "ab", "a")
    with Members(tmp_path / "fleet") as fleet:
        for name in "ab":
            fleet.start(name, more=directory.table())
        link = fleet.enter_context(Proxy(fleet.servers["b"]))
        fleet.plane.apply_membership([*fleet.named("a"), gpucache.Member("b", link.address)])
        fleet.await_tables("ab")
        engine = fleet.enter_context(fleet.connect(local=fleet.servers["b"].address))
        put(engine, keys)
        eventually(lambda: fleet.status("a")["cold"]["blocks"] == 1)
        link.to_server = swallow
        with fleet.connect(timeout=2) as client:
            assert client.cache(CONTRACT).invalidate(keys) == 1
        eventually(lambda: fleet.status("b")["cold"]["tombstones"] == 1)
        assert hits(engine, keys) == 1
        eventually(lambda: not fleet.status("b")["cold"]["queued_blocks"])
        assert fleet.status("b")["cold"]["written_blocks"] == 1
        link.heal()
        eventually(lambda: not hits(engine, keys))


@pytest.mark.release
def test_a_standby_reads_the_tombstones_of_an_owner_that_becomes_a_member(directory, tmp_path):
    keys = keys_owned("upgraded", "ab", "a")
    with Members(tmp_path / "fleet", plain="a") as fleet:
        for name in "ab":
            fleet.start(name, more=directory.table())
        fleet.apply("ab")
        with fleet.connect() as client:
            put(client, keys)
            eventually(lambda: fleet.status("b")["cold"]["blocks"] == 1)
            assert client.cache(CONTRACT).invalidate(keys) == 1
        fleet.kill("a")
        fleet.plain.clear()
        fleet.restart("a", more=directory.table())
        eventually(lambda: not fleet.peers("b")["not_members"])
        fleet.kill("a")
        with fleet.connect() as client:
            assert hits(client, keys) == 0
