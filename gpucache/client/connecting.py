"""`connect`: from arguments, the environment and the state directory to a Client."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from gpucache.client.client import Client
from gpucache.errors import AuthenticationError, ConfigError, InvalidArgument
from gpucache.routing.shard import Dialing
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.addresses import Address, StateDirectory
from gpucache.transport.stats import Tally
from gpucache.transport.tls import Credentials

DEFAULT_TIMEOUT_S = 5.0
_MAX_TIMEOUT_S = 3600


def connect(
    address: str | os.PathLike[str] | None = None,
    credentials: str | os.PathLike[str] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_S,
    data_path: Literal["auto", "tcp", "shared"] = "auto",
) -> Client:
    """Connect to the server at `address`, "host:port".

    `credentials` is one PEM file with key, certificate and CA, or a directory with `tls.key`,
    `tls.crt` and `ca.crt`. Both default to `GPUCACHE_ADDRESS` and `GPUCACHE_CREDENTIALS`, and then
    to what the local server left in its state directory. `timeout` bounds each call, in seconds.

    A server that is down is no error: calls miss until it is up.
    """
    return Client(open_shards(address, credentials, timeout, data_path))


def open_shards(
    address: str | os.PathLike[str] | None,
    credentials: str | os.PathLike[str] | None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    data_path: Literal["auto", "tcp", "shared"] = "tcp",
) -> ShardedClient:
    is_number = isinstance(timeout_s, int | float) and not isinstance(timeout_s, bool)
    if not is_number or not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {_MAX_TIMEOUT_S} seconds, not {timeout_s!r}"
        )
    if data_path not in ("auto", "tcp", "shared"):
        raise InvalidArgument(f"data_path must be 'auto', 'tcp' or 'shared', not {data_path!r}")
    state = StateDirectory.default()
    locate = _locator(_given("address", address), state)
    path = _given("credentials", credentials)
    if path is None and not os.path.exists(state.credentials_file()):
        raise AuthenticationError(
            f"no credentials: there is no {state.credentials_file()}; pass the server's "
            "credentials/default.pem, or name it in GPUCACHE_CREDENTIALS"
        )
    if path and "-----BEGIN" in path:  # an error that named this "path" would print the key
        raise InvalidArgument("credentials must be the path of a PEM file, not its text")
    try:
        found = Credentials.at(Path(os.path.expanduser(path)) if path else state.credentials_file())
    except OSError as error:
        raise AuthenticationError(
            f"cannot read the credentials {path!r:.200}: {error.strerror}"
        ) from None
    return ShardedClient(
        locate, Dialing(found.context(server_side=False), timeout_s, data_path, Tally())
    )


def _given(name: str, value: object) -> str | None:
    if value is None:
        return os.environ.get(f"GPUCACHE_{name.upper()}") or None
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgument(f"{name} must be text or a path, not {value!r:.60}")
    return text


def _locator(address: str | None, state: StateDirectory) -> Callable[[], Address]:
    last = Address.parse(address) if address else state.address()

    def locate() -> Address:
        """The local server may come back on another port."""
        nonlocal last
        if address is None:
            with contextlib.suppress(ConfigError):
                last = state.address()
        return last

    return locate
