"""Members on hosts of their own, across a network that loses packets and is cut."""

import pytest

import gpucache
from gpucache.security.state_directory import State
from gpucache.testing import EmbeddedServer
from tests.cold.rig import hits, put
from tests.server.peers.switch import Switch
from tests.support.blocks import contract_of
from tests.support.members import keys_owned
from tests.support.servers import eventually, status

pytestmark = pytest.mark.release
CONTRACT = contract_of(1 << 20)


class Hosts:
    """A member and an engine on each of a, b and c, and on `far` an engine that maps nothing."""

    def __init__(self, switch, home):
        self.switch, self.servers, self.engines = switch, {}, {}
        state, snapshot = State(home), home / "fleet.toml"
        with state.locked():
            state.make_authority()
        pem = state.credentials_file()
        for name in "abc":
            config = f'name = "{name}"\nmembership = "{snapshot}"\n'
            config += f'credentials = "{state.issue_shard(name)}"\n'
            options = {"config": config, "listen": f"{switch.addresses[name]}:7380"}
            server = switch.enter_context(switch.on(name, EmbeddedServer, "128MiB", **options))
            server.credentials, self.servers[name] = pem, server
        members = [gpucache.Member(name, each.address) for name, each in self.servers.items()]
        switch.on("far", gpucache.ControlPlane(snapshot, pem).apply_membership, members)
        for name in switch.addresses:
            where = {"data_path": "tcp"} if name == "far" else {"local": self.servers[name].address}
            client = switch.on(name, gpucache.connect, snapshot, pem, timeout=10, **where)
            self.engines[name] = switch.enter_context(client)

    def put(self, name, keys):
        self.switch.on(name, put, self.engines[name], keys, CONTRACT)

    def hits(self, name, keys):
        return self.switch.on(name, hits, self.engines[name], keys, CONTRACT)

    def invalidate(self, name, keys):
        return self.switch.on(name, self.engines[name].cache(CONTRACT).invalidate, keys)

    def status(self, name):
        return self.switch.on(name, status, self.servers[name])


@pytest.fixture
def hosts(tmp_path):
    with Switch(["a", "b", "c", "far"]) as switch:
        yield Hosts(switch, tmp_path)


def test_blocks_cross_a_network_that_loses_packets(hosts):
    hosts.switch.loss = 0.02
    for writer, readers in (("a", ("b", "far")), ("far", "abc")):
        keys = keys_owned(writer, "abc", "abcabcab")
        hosts.put(writer, keys)
        for reader in readers:
            eventually(lambda reader=reader, keys=keys: hosts.hits(reader, keys) == 8, 60)
    assert hosts.switch.lost > 20
    assert hosts.status("b")["peers"]["copied_blocks"] >= 8


def test_a_member_that_is_cut_off_costs_its_own_blocks_and_catches_up(hosts):
    kept, lost, late = (keys_owned(salt, "abc", "abcabc") for salt in range(3))
    hosts.put("a", kept)
    hosts.put("c", lost)
    hosts.switch.cut = {frozenset(("c", other)) for other in ("a", "b", "far")}
    for reader in ("far", "b"):
        eventually(lambda reader=reader: hosts.hits(reader, kept) == 6, 60)
    assert (hosts.hits("far", lost), hosts.hits("c", lost)) == (0, 6)
    hosts.put("c", late)
    assert hosts.invalidate("far", lost[:1]) == 1
    eventually(lambda: hosts.status("a")["peers"]["down"] == ["c"], 60)

    hosts.switch.cut = set()
    eventually(lambda: hosts.hits("far", late) == hosts.hits("a", late) == 6, 60)
    eventually(lambda: hosts.hits("c", lost) == 0, 60)
    assert (hosts.hits("far", lost), hosts.hits("far", lost[1:])) == (0, 5)
    eventually(lambda: not any(hosts.status(name)["leases"] for name in "abc"), 60)


def test_a_member_fetches_from_another_holder_when_it_cannot_reach_the_first(hosts):
    keys = keys_owned("direct", "abc", "bbb")
    hosts.put("c", keys)
    hosts.switch.cut = {frozenset("ac")}
    assert hosts.hits("far", keys) == 3
    assert hosts.hits("b", keys) == 3
    eventually(lambda: hosts.hits("a", keys) == 3, 60)
