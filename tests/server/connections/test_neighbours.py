"""What one tenant can and cannot cost another."""

import contextlib
import re
from collections import Counter

import pytest
import trio
import trio.testing

import gpucache
from gpucache.errors import Cause
from gpucache.server import settings
from gpucache.server.connections.fairness import FairSemaphore, TenantFairness
from gpucache.server.quotas import quotas_of
from gpucache.store.types import Quota
from gpucache.transport.wire import messages as m
from tests.cli.commands import command, output
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.manual import text_of
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import refusal

CONTRACT = contract_of(16 << 10)
USER = ["read", "write", "map"]
ACL = acl("default", "operators") + acl("ann", "ann", USER) + acl("bob", "bob", USER)
MANUAL = text_of("docs/security.md#tenants")


@pytest.mark.parametrize(
    ("limits", "hits"),
    [
        ("", 0),
        ('[tenants.ann]\nguaranteed_memory = "1MiB"', 48),
        ('[tenants.bob]\nmemory = "2MiB"\nleased_memory = "256KiB"', 48),
    ],
    ids=["no limit", "a guarantee", "a quota"],
)
def test_a_tenant_keeps_its_hits_while_another_floods(launch, limits, hits):
    server, kept = launch("4MiB", config=ACL + limits), chain(CONTRACT, 48)

    def put(client, keys):
        return client.cache(CONTRACT).put(keys, blocks_for(CONTRACT, keys))

    ann, bob = (
        server.enter_context(gpucache.connect(server.address, server.credentials_of(n), timeout=30))
        for n in ("ann", "bob")
    )
    assert put(ann, kept) == 48
    assert [put(bob, chain(CONTRACT, 64, str(n))) for n in range(12)] == [64] * 12
    assert list(map(bytes, ann.cache(CONTRACT).get(kept))) == blocks_for(CONTRACT, kept)[:hits]
    figures = status(server)["tenants"]
    assert figures["ann"]["hit_blocks"]["host"] == hits == 48 - figures["ann"]["evicted_blocks"]
    assert figures["bob"]["evicted_blocks"] == 768 - figures["bob"]["held_bytes"] // (16 << 10)


def test_a_flush_needs_an_operator_voids_a_fill_and_frees_the_room(launch):
    server, keys = launch(config=ACL), chain(CONTRACT, 8)
    ann, bob = server.wire("ann"), server.wire("bob")
    for each in (ann, bob):
        each.put(CONTRACT, keys[:4])
    ann.reserve(CONTRACT, keys[4:])
    ann.lane().write(ann.last_lease, blocks_for(CONTRACT, keys[4:]))
    assert refusal(bob.ask(m.Flush("ann"))) is Cause.DENIED
    server.wire().ask(m.Flush("ann"))
    assert ann.commit(4) == m.Counted(0)
    assert (sum(ann.contains(CONTRACT, keys)), sum(bob.contains(CONTRACT, keys))) == (0, 4)
    eventually(lambda: status(server)["tenants"]["ann"]["held_bytes"] == 0)
    assert re.search(r"bob +64 KiB", output(command("status", server=server)))


def test_a_light_tenant_waits_for_one_request_of_a_heavy_one_with_many_connections():
    fairness, served, waited = TenantFairness(), [], []

    async def heavy():
        while True:
            await fairness.wait("heavy")
            served.append(fairness.charge("heavy", 0, 0.01))
            await trio.lowlevel.checkpoint()

    async def main():
        fairness.charge("light", 0, 0.001)
        fairness.charge("heavy", 0, 0.01)
        async with trio.open_nursery() as tasks:
            for _ in range(50):
                tasks.start_soon(heavy)
            while len(served) < 200:
                before = len(served)
                await trio.lowlevel.checkpoint()  # as when a request comes in from its socket
                await fairness.wait("light")
                waited.append(len(served) - before)
            tasks.cancel_scope.cancel()

    trio.run(main)
    assert max(waited) == 1


def test_clients_get_equal_shares_of_the_workers_however_many_lanes_each_uses():
    places, turns = FairSemaphore(6), Counter()

    async def lane(client):
        while True:
            async with places.held_by(client):
                await trio.sleep(1)
                turns[client] += 1

    async def main():
        with trio.move_on_after(100):
            async with trio.open_nursery() as lanes:
                for client in "a" * 16 + "b" * 8 + "c" * 3:
                    lanes.start_soon(lane, client)
        # The cancelled lanes have left every place free, and one client may have them all.
        with trio.fail_after(1):
            async with contextlib.AsyncExitStack() as held:
                for _ in range(6):
                    await held.enter_async_context(places.held_by("a"))

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert turns == pytest.approx(dict.fromkeys("abc", 200), abs=10)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "config.toml").write_text(text)
        return settings.load(path)

    return load


def test_the_manuals_example_loads(load):
    [example] = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    assert quotas_of(load(example)) == {
        "chat": Quota(guaranteed_bytes=16 << 30),
        "batch": Quota(24 << 30, 0, 4 << 30, 1 << 30),
    }


@pytest.mark.parametrize(
    ("limits", "why"),
    [("memory = 8", "give a unit"), ('memory = "1G"\nguaranteed_memory = "2G"', "over its memory")],
)
def test_limits_that_cannot_be_meant_are_refused(load, limits, why):
    with pytest.raises(gpucache.ConfigError, match=why):
        load(f"{ACL}[tenants.ann]\n{limits}")
