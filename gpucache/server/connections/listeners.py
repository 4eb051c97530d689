"""Opens the listening sockets, or says which setting to change. Trio thread."""

import contextlib
import errno
import grp
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from gpucache.errors import ConfigError
from gpucache.transport.addresses import Address, bindable
from gpucache.transport.shared import packets

_BACKLOG = 1024


def listen_tcp(address: Address, flag: str = "--listen") -> socket.socket:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, where = found[0]
        both = family == socket.AF_INET6 and address.host == "::"
        sock = socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"cannot listen on {address}: {why}; give another {flag}") from None
    # Connections inherit these. A vanished machine is noticed within a minute.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 3),
    ):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


@contextlib.contextmanager
def listen_unix(path: Path, group: str | None) -> Iterator[socket.socket]:
    with packets.new_socket() as sock:
        try:
            group_id = -1 if group is None else grp.getgrnam(group).gr_gid
        except KeyError:
            raise ConfigError(f"socket_group {group!r} is not a group on this machine") from None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with bindable(path) as name:
                _remove_if_stale(name)
                sock.bind(name)
            # Nobody can connect before `listen`, so there is no moment with looser rights.
            os.chown(path, -1, group_id)
            os.chmod(path, 0o600 if group is None else 0o660)
            sock.listen(_BACKLOG)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {path}: {error.strerror or error}; set another socket"
            ) from None
        try:
            yield sock
        finally:
            path.unlink(missing_ok=True)


def _remove_if_stale(name: str) -> None:
    with contextlib.suppress(FileNotFoundError), packets.new_socket() as probe:
        if stat.S_ISSOCK(os.lstat(name).st_mode) and probe.connect_ex(name) == errno.ECONNREFUSED:
            os.unlink(name)
