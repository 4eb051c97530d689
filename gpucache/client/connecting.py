"""Builds a Client from arguments, the environment and the state directory. Any thread may call."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from gpucache.base.threads import ThreadPool
from gpucache.client.client import Client
from gpucache.errors import AuthenticationError, ConfigError, InvalidArgument
from gpucache.membership.directory import Follower, ShardDirectory, names_directory
from gpucache.membership.opening import open_directory
from gpucache.routing.connections import ConnectionPool
from gpucache.routing.fleet import Fleet
from gpucache.routing.ledger import Ledger
from gpucache.routing.local import LocalServer
from gpucache.routing.owners import OneServer
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.addresses import Address, StateDirectory
from gpucache.transport.control.tls import ClientTls, Credentials
from gpucache.transport.network import Sockets
from gpucache.transport.stats import StatsRecorder

DEFAULT_TIMEOUT_S = 5.0
_MAX_TIMEOUT_S = 3600


def connect(
    address: str | os.PathLike[str] | None = None,
    credentials: str | os.PathLike[str] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_S,
    data_path: Literal["auto", "tcp", "shared"] = "auto",
    local: str | None = None,
    retry_mutations: bool = False,
    verify: bool = True,
) -> Client:
    """Connect to a server, "host:port", or to a fleet: its snapshot's path or URL.

    `credentials` is one PEM file with key, certificate and CA, or a directory with `tls.key`,
    `tls.crt` and `ca.crt`. Both default to `GPUCACHE_ADDRESS` and `GPUCACHE_CREDENTIALS`, and then
    to what the local server left in its state directory. `timeout` bounds each call, in seconds.
    Renewed credentials are picked up by the next connection.

    `local` is the "host:port" of a server on this machine that takes the same credentials, and for
    a fleet it defaults to `GPUCACHE_LOCAL`. A member of the fleet stores what this client puts, and
    fetches what it gets. Any other server is read first, filled from the fleet's hits, and written
    and invalidated beside the fleet.

    `retry_mutations` sends a commit or an invalidation again when its connection breaks. The
    servers must remember requests for longer than `timeout`, so that it applies once.

    With `verify`, each block is saved with a checksum, and one that fails it is a miss.

    A server that is down is no error: calls miss until it is up.
    """
    if not isinstance(verify, bool):
        raise InvalidArgument(f"verify must be True or False, not {verify!r:.60}")
    if local is None and (where := find_address(address)) and names_directory(where):
        local = _given("local", None)
    shards = open_shards(address, credentials, timeout, data_path, local, retry_mutations)
    return Client(shards, verify)


def open_shards(
    address: str | os.PathLike[str] | None,
    credentials: str | os.PathLike[str] | None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    data_path: Literal["auto", "tcp", "shared"] = "tcp",
    local: str | None = None,
    retry_mutations: bool = False,
) -> ShardedClient:
    """Do `connect`'s work, but return the routing layer, which also takes operators' requests."""
    is_number = isinstance(timeout_s, int | float) and not isinstance(timeout_s, bool)
    if not is_number or not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {_MAX_TIMEOUT_S} seconds, not {timeout_s!r}"
        )
    if data_path not in ("auto", "tcp", "shared"):
        raise InvalidArgument(f"data_path must be 'auto', 'tcp' or 'shared', not {data_path!r}")
    if not isinstance(local, str | None):
        raise InvalidArgument(f"local must be a server's HOST:PORT, not {local!r:.60}")
    if not isinstance(retry_mutations, bool):
        raise InvalidArgument(f"retry_mutations must be True or False, not {retry_mutations!r:.60}")
    state, where = StateDirectory.default(), find_address(address)
    is_fleet = where is not None and names_directory(where)
    target = open_directory(where) if where and is_fleet else _locator(where, state)
    locate_local = None if local is None else _locator(local, state)
    tls, recorder = _tls(find_credentials(credentials, where)), StatsRecorder()
    ledger = Ledger(timeout_s) if retry_mutations else None
    pool = ThreadPool()
    network = Sockets(tls, timeout_s, recorder, pool)
    context = ClientContext(network, timeout_s, data_path, recorder, pool, ledger)
    local_server = LocalServer(locate_local, context) if locate_local else None
    if local_server and data_path != "tcp":
        # Only the local server must offer the shared path, and beside a member no other is mapped.
        context = dataclasses.replace(
            context, data_path="auto", may_attach=local_server.is_outsider
        )
    if isinstance(target, ShardDirectory):
        fleet = Fleet(functools.partial(Follower, target), context, ConnectionPool(context))
        return ShardedClient(fleet, context, local_server)
    return ShardedClient(OneServer(target, context), context, local_server)


def find_address(given: object) -> str | None:
    """Return the address to connect to, or None for the local server, whose port may change."""
    state = StateDirectory.default()
    address, fleet = _given("address", given), state.path / "fleet.toml"
    if address is None and not os.path.exists(state.address_file) and os.path.exists(fleet):
        return str(fleet)
    return address


def find_credentials(given: object, address: str | None) -> Path:
    """Return the path of the credentials that were given or that the environment names.

    Failing that, take those that `cluster up` leaves beside a snapshot file, and then the local
    server's.
    """
    if path := _given("credentials", given):
        if "-----BEGIN" in path:  # An error that quoted this text would print the private key.
            raise InvalidArgument("credentials must be the path of a PEM file, not its text")
        return Path(os.path.expanduser(path))
    states = [StateDirectory.default()]
    if address and names_directory(address) and "://" not in address:
        states.insert(0, StateDirectory(Path(os.path.expanduser(address)).parent))
    for state in states:
        if os.path.exists(state.credentials_file()):
            return state.credentials_file()
    raise AuthenticationError(
        f"no credentials: there is no {states[0].credentials_file()}; pass the server's "
        "credentials/default.pem, or name it in GPUCACHE_CREDENTIALS"
    )


def _tls(path: Path) -> ClientTls:
    try:
        # Each connection reads the files again, and by then the working directory may have changed.
        return ClientTls(Credentials.at(path.absolute()), _given("server_name", None))
    except OSError as error:
        raise AuthenticationError(
            f"cannot read the credentials {str(path)!r:.200}: {error.strerror}"
        ) from None


def _given(name: str, value: object) -> str | None:
    if value is None:
        return os.environ.get(f"GPUCACHE_{name.upper()}") or None
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgument(f"{name} must be text or a path, not {value!r:.60}")
    return text


def _locator(address: str | None, state: StateDirectory) -> Callable[[], Address]:
    last = state.address() if address is None else Address.parse(address)

    def locate() -> Address:
        """The local server may come back on another port."""
        nonlocal last
        if address is None:
            with contextlib.suppress(ConfigError):
                last = state.address()
        return last

    return locate
