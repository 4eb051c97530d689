"""Who may speak as a member, and what a member may ask for."""

import pytest

import gpucache
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.security import credentials
from gpucache.security.authority import is_member_certificate
from gpucache.security.state_directory import State
from gpucache.transport.control.tls import Credentials
from gpucache.transport.wire import messages as m
from tests.support.blocks import blocks_for
from tests.support.members import CONTRACT, Members
from tests.support.server_process import acl
from tests.support.wire import Wire, refusal

ENCODED = encode(CONTRACT)


def as_member(fleet, name, epoch):
    wire = Wire(
        fleet.servers["a"], fleet.credentials.parents[1] / f"shards/{name}.pem", hello=False
    )
    return wire, wire.ask(m.Hello(wire.client, epoch))


def peer_requests(epoch, key):
    return [
        m.Announce(bytes(16), 1, epoch, [], [], b"", b"", b""),
        m.Forget(bytes(16), 2, epoch, "default", ENCODED, key, 0),
        m.Locate([ENCODED], key, epoch, m.Purpose.LOOKUP, tenant="default"),
        m.Fetch(1, ENCODED, key, epoch=epoch, tenant="default"),
    ]


def test_a_client_may_not_announce_forget_or_name_a_tenant(fleet, new_key):
    with Wire(fleet.servers["a"]) as wire:
        assert wire.welcome.features == ["locations", "lifetimes", "packing", "watches"]
        wire.put(CONTRACT, [key := new_key(ab="a")])
        for request in peer_requests(fleet.plane.snapshot().epoch, key):
            assert refusal(wire.ask(request)) is Cause.DENIED
        assert wire.contains(CONTRACT, [key]) == [True]


def test_only_a_member_of_the_present_snapshot_is_admitted(fleet, new_key):
    epoch = fleet.plane.snapshot().epoch
    for claimed, cause in (
        (epoch, Cause.DENIED),
        (0, Cause.DENIED),
        (epoch + 1, Cause.SHARD_BEHIND),
    ):
        wire, reply = as_member(fleet, "c", claimed)
        with wire:
            assert refusal(reply) is cause
    wire, welcome = as_member(fleet, "b", epoch)
    with wire:
        assert (welcome.identity, welcome.tenant) == ("gpucache://member/b", "")
        fleet.apply("ac")
        for request in peer_requests(epoch + 1, new_key(ab="a")):
            assert refusal(wire.ask(request)) is Cause.DENIED
    with pytest.raises(gpucache.PermissionDenied, match="a shard's credentials"):
        gpucache.connect(fleet.servers["a"].address, fleet.credentials.parents[1] / "shards/c.pem")


def test_a_member_may_neither_write_nor_operate_nor_read_an_unknown_tenant(fleet, new_key):
    epoch, key = fleet.plane.snapshot().epoch, new_key(ab="a")
    wire, _ = as_member(fleet, "b", epoch)
    with wire:
        for request in (
            m.ReservePut(1, ENCODED, key),
            m.Get(1, ENCODED, key),
            m.Status(),
            m.Attach(),
        ):
            assert refusal(wire.ask(request)) is Cause.DENIED
        for tenant in ("", "nobody"):
            assert (
                refusal(wire.ask(m.Fetch(2, ENCODED, key, epoch=epoch, tenant=tenant)))
                is Cause.NOT_OWNER
            )


def test_a_member_that_has_forgotten_a_block_does_not_fetch_it_while_it_is_barred(fleet, new_keys):
    epoch, (barred, free) = fleet.plane.snapshot().epoch, new_keys("ab", "bb")
    wire, _ = as_member(fleet, "b", epoch)
    with wire, Wire(fleet.servers["b"]) as holder, Wire(fleet.servers["a"]) as reader:
        holder.put(CONTRACT, [free, barred])
        forget = m.Forget(bytes(16), 1, epoch, "default", ENCODED, barred, m.MAX_WAIT_MS)
        assert isinstance(wire.ask(forget), m.Heard)
        assert reader.pin(CONTRACT, [free, barred], wait_ms=m.MAX_WAIT_MS).count == 1


@pytest.mark.plain_shards
def test_a_shard_with_no_member_certificate_offers_nothing_and_admits_no_member(fleet, new_key):
    with Wire(fleet.servers["a"]) as wire:
        assert wire.welcome.features == ["lifetimes", "packing", "watches"]
        assert refusal(wire.ask(m.Register(ENCODED))) is Cause.NOT_OWNER
    assert fleet.peers("a") is None


def test_tenants_with_equal_keys_neither_find_nor_fetch_each_other_s_blocks(tmp_path, new_keys):
    tenants, keys = [f"t{number}" for number in range(12)], new_keys("ab", "abab")
    config = acl("default", "default") + "".join(acl(each, each) for each in tenants)
    with Members(tmp_path) as fleet:
        servers = [fleet.start(name, more=config) for name in "ab"]
        fleet.apply("ab")

        def cache(tenant, server):
            client = gpucache.connect(
                fleet.location, pems[tenant], local=server.address, timeout=30
            )
            return fleet.enter_context(client).cache(CONTRACT)

        pems = {each: State(tmp_path).issue(each) for each in tenants}
        own = {
            each: blocks_for(CONTRACT, [each.encode() + key for key in keys]) for each in tenants
        }
        for tenant in tenants[1:]:
            assert cache(tenant, servers[0]).put(keys, own[tenant]) == 4
        stranger = cache(tenants[0], servers[1])
        assert (stranger.lookup(keys), stranger.get(keys), stranger.invalidate(keys)) == (0, [], 4)
        assert [cache(each, servers[1]).get(keys) == own[each] for each in tenants[1:]] == [
            True
        ] * 11


def test_renewing_or_rotating_gives_a_released_shard_its_member_certificate(tmp_path):
    state = State(tmp_path)
    with state.locked():
        state.make_authority()
    for name, task in (
        ("a", lambda: credentials.renew(state, "a")),
        ("b", lambda: credentials.rotate(state)),
    ):
        path = state.issue_shard(name)
        assert not is_member_certificate(Credentials.at(path), "other")
        path.write_bytes(state.authority().server_credentials())
        assert not is_member_certificate(Credentials.at(path), name)
        task()
        assert is_member_certificate(Credentials.at(path), name)
