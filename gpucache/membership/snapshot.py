"""The members of a fleet in one epoch, validated when they are made. No I/O. Any thread."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpucache.errors import ConfigError
from gpucache.transport.addresses import Address

MAX_SHARDS = 1024
MAX_WEIGHT = 1000
MAX_EPOCH = 2**63 - 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_MAX_ADDRESS_CHARS = 260


@dataclass(frozen=True, slots=True)
class Member:
    """One shard of a fleet. Its name and weight decide what it owns; its address does not."""

    name: str
    address: str
    weight: int = 1

    def __post_init__(self) -> None:
        check_name(self.name)
        if type(self.weight) is not int or not 1 <= self.weight <= MAX_WEIGHT:
            raise ConfigError(
                f"the weight of {self.name} must be a whole number from 1 to {MAX_WEIGHT}, "
                f"without quotes, not {self.weight!r:.40}"
            )
        object.__setattr__(self, "address", _canonical(self.name, self.address))


@dataclass(frozen=True, slots=True, init=False)
class Snapshot:
    """A fleet's members in one epoch, in order of name."""

    epoch: int
    shards: tuple[Member, ...]

    def __init__(self, epoch: int, shards: Iterable[Member]) -> None:
        if type(epoch) is not int or not 1 <= epoch <= MAX_EPOCH:
            raise ConfigError(f"an epoch is a whole number from 1 up, not {epoch!r:.40}")
        object.__setattr__(self, "epoch", epoch)
        object.__setattr__(self, "shards", checked_members(shards))


def check_name(name: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(f"a shard's name is up to 63 letters, digits and . _ -, not {name!a:.80}")


def checked_members(shards: Iterable[Member]) -> tuple[Member, ...]:
    """Sort the members by name, and refuse an empty or oversized fleet and any duplicate."""
    members = tuple(shards)
    if not members:
        raise ConfigError("the fleet would have no shard; list at least one")
    if len(members) > MAX_SHARDS:
        raise ConfigError(f"a fleet has at most {MAX_SHARDS} shards, not {len(members)}")
    names: set[str] = set()
    by_address: dict[str, Member] = {}
    for member in members:
        if not isinstance(member, Member):
            raise ConfigError(f"a shard must be a Member, not {member!r:.60}")
        if member.name.lower() in names:
            raise ConfigError(f"the shard {member.name} is listed twice; give each its own name")
        names.add(member.name.lower())
        if (other := by_address.setdefault(member.address, member)) is not member:
            raise ConfigError(
                f"{other.name} and {member.name} are both at {member.address}; list a server once"
            )
    return tuple(sorted(members, key=lambda member: member.name))


def _canonical(name: str, text: str) -> str:
    """Give each address one spelling, so that a server cannot be listed twice under two."""
    if not isinstance(text, str) or len(text) > _MAX_ADDRESS_CHARS:
        raise ConfigError(f"the address of {name} must be text, HOST:PORT, not {text!r:.60}")
    try:
        address = Address.parse(text)
    except ConfigError as error:
        raise ConfigError(f"the shard {name}: {error}") from None
    try:
        number = ipaddress.ip_address(address.host)
        host, reachable = str(number), not number.is_unspecified
    except ValueError:
        host, reachable = address.host.lower(), ":" not in address.host
    if not (reachable and address.port):
        raise ConfigError(
            f"the shard {name}: no client can dial {address}; write the address that they reach"
        )
    return str(Address(host, address.port))
