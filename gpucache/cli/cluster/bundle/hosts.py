"""Reads a list of machines: one `HOST` or `HOST:PORT` a line, with comments after `#`."""

from pathlib import Path

from gpucache.base import text_files
from gpucache.errors import ConfigError
from gpucache.membership.snapshot import Member, checked_members
from gpucache.membership.snapshot_text import MAX_TEXT_BYTES
from gpucache.transport.addresses import Address

_DEFAULT_PORT = 7380


def read_hosts(path: Path) -> tuple[Member, ...]:
    try:
        with path.open("rb") as file:
            lines = text_files.decode(file.read(MAX_TEXT_BYTES + 1), MAX_TEXT_BYTES).split("\n")
        entries = enumerate((each.partition("#")[0].strip() for each in lines), 1)
        return checked_members(_member(number, entry) for number, entry in entries if entry)
    except OSError as error:
        raise ConfigError(f"cannot read the list of hosts {path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _member(number: int, entry: str) -> Member:
    """The name is the host, and its port if that is not the usual one."""
    has_port = ":" in entry and not entry.endswith("]")
    if entry.startswith("[") and ":" not in entry:  # An inventory's `[db]` would pass for IPv6.
        raise ConfigError(f"line {number}: {entry!a:.80} is a heading; list only the hosts")
    try:
        address = Address.parse(entry if has_port else f"{entry}:{_DEFAULT_PORT}")
    except ConfigError:
        raise ConfigError(
            f"line {number}: {entry!a:.80} is not a host; write one HOST[:PORT] a line"
        ) from None
    name = address.host.lower().replace(":", "-").strip("-")
    try:
        return Member(
            name if address.port == _DEFAULT_PORT else f"{name}-{address.port}", str(address)
        )
    except ConfigError as error:
        raise ConfigError(f"line {number}: {error}") from None
