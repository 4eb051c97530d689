"""Real shards under one CA that follow one directory, and keys by their owners."""

import contextlib
import itertools
import os
import signal

import gpucache
from gpucache.membership.ownership_table import owner_table, slots_of
from gpucache.security.state_directory import State
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.forked import ForkedServer
from tests.support.servers import eventually, freeze, status

CONTRACT = contract_of(4096)
# With this variable, every member has RDMA on, so that the same tests run over NIXL.
BY_RDMA = bool(os.environ.get("GPUCACHE_TEST_RDMA"))


def snapshot_of(epoch, names):
    """A snapshot of shards that are never dialled, one for each letter of `names`."""
    return gpucache.Snapshot(epoch, [gpucache.Member(name, f"{name}.invalid:1") for name in names])


def owner(names, key):
    return sorted(names)[owner_table(snapshot_of(1, names))[slots_of(key)[0]]]


def key_owned(salt="", **owners):
    """`key_owned(ab="a", abc="c")` is a's among a and b, and c's once c has joined."""
    keys = (chain(CONTRACT, 1, f"{salt}{number}")[0] for number in itertools.count())
    return next(k for k in keys if all(owner(names, k) == one for names, one in owners.items()))


def keys_owned(salt, names, owners):
    """A key for each letter of `owners`, which is that shard's among `names`."""
    return [key_owned(f"{salt}{at}/", **{names: one}) for at, one in enumerate(owners)]


@contextlib.contextmanager
def stopped(server):
    freeze(server)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def put(client, key):
    return client.cache(CONTRACT).put([key], blocks_for(CONTRACT, [key])) == 1


def hits(client, key):
    found = list(map(bytes, client.cache(CONTRACT).get([key])))
    assert found in ([], blocks_for(CONTRACT, [key]))
    return bool(found)


class Members(contextlib.ExitStack):
    """A CA, a directory and the servers started under them, which end when this closes.

    The shards in `plain` get the certificate of an earlier release, and store only their own keys.
    """

    def __init__(self, home, location=None, plain=""):
        super().__init__()
        self.plain = set(plain)
        self.location = str(location or home / "fleet.toml")
        self.servers = {}
        self._rdma_pairs = []
        self._state = State(home)
        with self._state.locked():
            self._state.make_authority()
        self.credentials = self._state.credentials_file()
        self.plane = gpucache.ControlPlane(self.location, self.credentials)

    def start(self, name, listen="127.0.0.1:0", more="", room="16MiB", rdma=None, gpu="0"):
        """Starts a shard. One that is started again gets the same state directory."""
        pem = self._state.shard_credentials_file(name)
        pem.unlink(missing_ok=True)
        self._state.issue_shard(name)
        if name in self.plain:
            pem.write_bytes(self._state.authority().server_credentials())
        config = f'name = "{name}"\nmembership = "{self.location}"\ncredentials = "{pem}"\n'
        config += "rdma = true\n" * (BY_RDMA if rdma is None else rdma)
        self.servers[name] = self.start_outsider(name, config + more, listen, room, gpu)
        return self.servers[name]

    def start_outsider(self, name, config=None, listen="127.0.0.1:0", room="16MiB", gpu="0"):
        """Starts a server under the same CA. By default it is in no fleet."""
        config = config or f'credentials = "{self._state.issue_shard(name)}"'
        options = {"config": config, "state_dir": self._state.path / name, "listen": listen}
        server = self.enter_context(ForkedServer(room, gpu, **options))
        server.credentials = self.credentials
        return server

    def kill(self, name):
        os.kill(self.servers[name].pid, signal.SIGKILL)
        self.servers[name].close()

    def restart(self, name, **options):
        """Starts a shard again at the address that it had."""
        return self.start(name, self.servers[name].address, **options)

    def named(self, names):
        return [gpucache.Member(name, self.servers[name].address) for name in names]

    def apply(self, names, **options):
        return self.plane.apply_membership(self.named(names), **options)

    def status(self, name):
        return status(self.servers[name])

    def membership(self, name):
        return self.status(name)["membership"]

    def peers(self, name):
        return self.status(name)["peers"]

    def await_tables(self, names):
        """Waits until each of these members has heard all that the others hold."""

        def is_full(peers):
            return peers is None or not (peers["filling"] or peers["unannounced_blocks"])

        eventually(lambda: all(is_full(self.peers(name)) for name in names))

    def await_rdma_between(self, reader, holder):
        """A pair's blocks come by lanes until its NIXL processes have made their first read."""

        def is_read():
            key, before = chain(CONTRACT, 1, os.urandom(8))[0], self.peers(reader)
            for name, call in ((holder, put), (reader, hits)):
                with self.connect(local=self.servers[name].address) as client:
                    call(client, key)
            return self.peers(reader)["rdma_bytes_received"] > before["rdma_bytes_received"]

        def processes():
            roles = ((reader, "reading"), (holder, "serving"))
            return tuple(self.peers(name)["rdma"]["pids"].get(role) for name, role in roles)

        if processes() not in self._rdma_pairs:
            eventually(is_read, 120)
            self._rdma_pairs.append(processes())

    def connect(self, timeout=30, **options):
        return gpucache.connect(self.location, self.credentials, timeout=timeout, **options)
