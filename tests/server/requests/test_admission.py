import time

import pytest

import gpucache
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.server_process import EVERYTHING, acl
from tests.support.servers import eventually, status
from tests.support.wire import refusal, until_closed

CONTRACT = contract_of()
STORED, ABSENT = chain(CONTRACT, 4, "stored"), chain(CONTRACT, 4, "absent")
# Rates are so low that what flows back in during a test is less than one block.
LARGE = contract_of(1 << 20)
RATES = """
[tenants.few_items]
items_per_second = 0.001
[tenants.few_bytes]
bytes_per_second = 1000
[tenants.ten_items]
items_per_second = 10
"""
REQUESTS = {
    "Lookup": ("read", lambda wire: m.Lookup([encode(CONTRACT)], b"".join(STORED))),
    "Get": ("read", lambda wire: m.Get(1, encode(CONTRACT), b"".join(STORED))),
    "ReservePut": ("write", lambda wire: m.ReservePut(1, encode(CONTRACT), b"".join(ABSENT))),
    "Commit": ("write", lambda wire: m.Commit(wire.welcome.generation, 1, 1)),
    "Invalidate": ("invalidate", lambda wire: m.Invalidate(encode(CONTRACT), b"".join(STORED))),
    "Attach": ("map", lambda wire: m.Attach()),
    "Status": ("operate", lambda wire: m.Status()),
    "Drain": ("operate", lambda wire: m.Drain(True)),
    "CutOff": ("operate", lambda wire: m.CutOff(wire.name)),
}


@pytest.fixture(scope="module")
def running(launch_for_module):
    entries = [acl("default", "default")]
    for lacking in EVERYTHING:
        rest = [each for each in EVERYTHING if each not in (lacking, "map")]
        entries.append(acl(f"no-{lacking}", "default", rest))
    entries.append(acl("narrow", "default", ["read", "write", "invalidate"], ["mine"]))
    entries += [acl(name, name) for name in ("few_items", "few_bytes", "ten_items")]
    entries.append(acl("sibling", "few_items"))
    server = launch_for_module(config=RATES + "".join(entries))
    server.wire().put(CONTRACT, STORED)
    return server


@pytest.fixture
def server(running):
    """An earlier test's released pin lasts until the thread that sent its blocks has returned."""
    eventually(lambda: status(running)["leases"] == 0)
    return running


def store_of(server):
    report = status(server)
    host = report["tiers"]["host"]
    held = [host[name] for name in ("live_bytes", "filling_bytes", "quarantined_bytes")]
    cut_off = [holder["name"] for holder in report["holders"] if holder["cut_off"]]
    return held, cut_off, [report[name] for name in ("blocks", "leases", "contracts", "draining")]


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_without_its_permission_is_denied_and_changes_nothing(server, kind):
    permission, make = REQUESTS[kind]
    wire, before = server.wire(f"no-{permission}"), store_of(server)
    reply = wire.ask(make(wire))
    assert refusal(reply) is Cause.DENIED
    assert repr(permission) in reply.detail
    assert store_of(server) == before


@pytest.mark.parametrize("kind", ["Lookup", "Get", "ReservePut", "Invalidate"])
def test_a_request_outside_its_namespaces_is_denied_and_changes_nothing(server, kind):
    wire, before = server.wire("narrow"), store_of(server)
    reply = wire.ask(REQUESTS[kind][1](wire))
    assert refusal(reply) is Cause.DENIED
    assert "namespace 'default'" in reply.detail
    assert store_of(server) == before


def test_one_forbidden_contract_denies_a_lookup_of_several(server):
    wire, mine = server.wire("narrow"), contract_of(namespace="mine")
    wire.put(mine, STORED)
    assert wire.get(mine, STORED) == blocks_for(mine, STORED)
    assert refusal(wire.ask(m.Lookup([encode(mine), encode(CONTRACT)], STORED[0]))) is Cause.DENIED


def test_a_writer_that_may_not_read_cannot_read_its_fill_by_lane(server):
    wire = server.wire("no-read")
    assert wire.reserve(CONTRACT, ABSENT).count == 4
    assert wire.lane().read(wire.last_lease, 4, CONTRACT.block_bytes) is Answer.REFUSED
    wire.release()


def test_a_client_that_may_not_map_learns_no_places(server):
    wire = server.wire("no-map")
    assert wire.pin(CONTRACT, STORED, shared=True) == m.Granted(4)
    wire.release()


def test_an_identity_outside_the_acl_is_told_so_and_hung_up_on(server):
    wire = server.wire("nobody", hello=False)
    wire.send(m.Hello(wire.client))
    for _ in range(200):  # unread input must not cost it the reply
        wire.send(m.Lookup([encode(CONTRACT)], bytes(32 * 256)))
    reply = wire.next_frame().message
    assert refusal(reply) is Cause.DENIED
    assert "'nobody'" in reply.detail
    assert until_closed(wire.socket) == b""


def test_nothing_is_answered_before_hello(server):
    wire = server.wire(hello=False)
    assert refusal(wire.ask(m.Status())) is Cause.INVALID
    assert until_closed(wire.socket) == b""


def test_an_empty_acl_admits_nobody(launch):
    server = launch(config="acl = []")
    with pytest.raises(gpucache.PermissionDenied, match="not in the server's ACL"):
        gpucache.connect(server.address, server.credentials, timeout=60)


def test_a_tenant_out_of_items_can_still_commit_and_release_and_slows_nobody_else(server):
    wire = server.wire("few_items")
    granted = wire.reserve(CONTRACT, ABSENT)
    assert (granted.count, granted.cause) == (1, Cause.RATE_LIMITED)
    before = store_of(server)
    for kind in ("Lookup", "Get", "ReservePut", "Invalidate"):
        for each in (wire, server.wire("sibling")):
            assert refusal(each.ask(REQUESTS[kind][1](each))) is Cause.RATE_LIMITED
    assert store_of(server) == before
    assert wire.lane().write(1, blocks_for(CONTRACT, ABSENT[:1])) is Answer.OK
    assert wire.commit(1) == m.Counted(1)
    assert [wire.release() for _ in range(100)] == [m.Counted(1)] * 100
    assert server.wire().get(CONTRACT, STORED) == blocks_for(CONTRACT, STORED)


def test_a_tenant_out_of_bytes_can_still_look_up_and_pays_nothing_for_misses(server):
    wire, keys = server.wire("few_bytes"), chain(LARGE, 2)
    assert [wire.pin(LARGE, keys[:1]) for _ in range(3)] == [m.Granted(0)] * 3
    wire.put(LARGE, keys[:1])
    assert refusal(wire.pin(LARGE, keys)) is Cause.RATE_LIMITED
    assert refusal(wire.reserve(LARGE, keys[1:])) is Cause.RATE_LIMITED
    assert wire.contains(LARGE, keys) == [True, False]


def test_a_rate_lets_a_second_s_worth_through_and_then_recovers(server):
    wire, keys = server.wire("ten_items"), b"".join(chain(CONTRACT, 50))
    for pause_s in (0, 1.05):
        time.sleep(pause_s)
        assert wire.ask(m.Invalidate(encode(CONTRACT), keys)) == m.Counted(10, Cause.RATE_LIMITED)
