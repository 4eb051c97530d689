"""The checks of the credentials, and of the connection to a server or to each shard."""

import argparse
import contextlib
import datetime
import secrets
from collections.abc import Iterator

from cryptography import x509

from gpucache.cli import operating
from gpucache.cli.doctor.outcome import Failed, NotRun
from gpucache.client.connecting import connect, find_address, find_credentials, open_shards
from gpucache.contract import EngineBlockContract
from gpucache.errors import AuthenticationError, PermissionDenied, Unavailable
from gpucache.membership.directory import names_directory, published
from gpucache.membership.opening import open_directory
from gpucache.routing.sharded_client import ShardedClient
from gpucache.security.authority import identity_of, why_out_of_date
from gpucache.transport.addresses import StateDirectory
from gpucache.transport.control.tls import Credentials, read_pem
from gpucache.transport.wire import messages

_PROBE = EngineBlockContract(
    model="gpucache-doctor",
    revision="1",
    dtype="uint8",
    layers=1,
    kv_heads=1,
    head_dim=128,
    block_tokens=16,
)
# A certificate with less than this share of its lifetime left should have been renewed.
_LEAST_LIFETIME_LEFT = 0.1


class Service:
    """The checks that need credentials. The main thread calls them in the order of this class.

    `certificates` keeps the credentials, and `server` keeps the addresses that admitted them. If
    one of those two finds nothing to keep, the checks after it raise `NotRun`.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._given = options.credentials
        self._address = find_address(options.address)
        self._credentials: Credentials | None = None
        self._servers: list[str] = []

    def certificates(self) -> str:
        try:
            self._path = find_credentials(self._given, self._address)
        except AuthenticationError as missing:
            raise (Failed if self._address else NotRun)(str(missing)) from None
        credentials = Credentials.at(self._path)
        credentials.context(server_side=False)
        try:
            own = x509.load_pem_x509_certificate(read_pem(credentials.certificate))
        except ValueError as why:
            raise Failed(f"{credentials.certificate} is malformed ({why}); issue another") from None
        if why_not := why_out_of_date(own):
            raise Failed(f"{credentials.certificate} {why_not}; renew it, or set the clock")
        self._credentials = credentials
        ends, now = own.not_valid_after_utc, datetime.datetime.now(datetime.UTC)
        until = f"until {ends:%Y-%m-%d %H:%M} UTC"
        if ends - now < (ends - own.not_valid_before_utc) * _LEAST_LIFETIME_LEFT:
            raise Failed(f"{credentials.certificate} is valid only {until}; renew it")
        return f"{self._path} names {identity_of(own)!r} {until}"

    def server(self) -> str:
        if self._address is None and not StateDirectory.default().address_file.exists():
            raise NotRun("none is named, and none has run here; give --address")
        if self._credentials is None:
            raise NotRun("it needs credentials")
        where = self._address or str(StateDirectory.default().address())
        servers = [where]
        if names_directory(where):
            servers = [each.address for each in published(open_directory(where)).shards]
        for server in servers:
            with self._connected(server) as shards:
                shards.operate(messages.ReadSnapshot(), messages.Published)
        self._servers = servers
        at_shards = f" at {len(servers)} shards" if servers != [where] else ""
        return f"{where} admits these credentials{at_shards}"

    def lanes(self) -> str:
        self._check_reached()
        try:
            with connect(self._address, self._path, data_path="tcp") as client:
                cache, block = client.cache(_PROBE), secrets.token_bytes(_PROBE.block_bytes)
                keys = _PROBE.keys_from_hashes([secrets.token_bytes(32)])
                cache.put(keys, [block])
                got = cache.get(keys)
                # Without the permission to invalidate, the block stays until it is evicted.
                with contextlib.suppress(PermissionDenied):
                    cache.invalidate(keys)
                causes = ", ".join(client.stats.faults) or "no cause"
        except PermissionDenied as denied:
            raise NotRun(str(denied)) from None
        if got != [block]:
            raise Failed(f"a block did not come back ({causes}); see gpucache status")
        return "a block went there and back over TCP"

    def shared_path(self) -> str:
        self._check_reached()
        why = ""
        for server in self._servers:
            try:
                connect(server, self._path, data_path="shared").close()
            except (Unavailable, PermissionDenied) as refusal:
                why = str(refusal)
            else:
                return f"attached to {server}"
        raise NotRun(f"it needs a server on this machine, and the permission 'map': {why}")

    def cold_tier(self) -> str:
        self._check_reached()
        found = []
        for server in self._servers:
            try:
                with self._connected(server) as shards:
                    cold = operating.ask(shards, messages.Status()).cold
            except PermissionDenied as denied:
                raise NotRun(str(denied)) from None
            if cold and cold.trouble:
                raise Failed(f"{server}: {cold.trouble}; check {cold.location} from there")
            found += [cold] if cold else []
        if not found:
            raise NotRun("the server has none; start it with --cold")
        if len({each.cluster for each in found}) > 1:
            raise Failed("the shards have different key files; copy one to them all")
        blocks = sum(each.blocks for each in found)
        return f"{found[0].location} is {found[0].state}, with {blocks:,} blocks"

    def _check_reached(self) -> None:
        if not self._servers:
            raise NotRun("it needs a server")

    @contextlib.contextmanager
    def _connected(self, server: str) -> Iterator[ShardedClient]:
        with contextlib.closing(open_shards(server, self._path)) as shards:
            yield shards
