"""The server on the engine's own machine: a member of the fleet, or a cache in front of it.

A member fetches from the fleet by itself. Any other local server is filled by the client, as
`read_through.py` describes.
"""

import contextlib

from gpucache.contract import EngineBlockContract, encode
from gpucache.errors import Cause, ConfigError, Error, Fault
from gpucache.routing.owners import OneServer, Owners, ShardPart
from gpucache.transport.wire import messages


class LocalServer(OneServer):
    """The connection to the local server. Any thread may call.

    What kind of server it is becomes known with the first connection. Until then it is taken for
    one outside the fleet.
    """

    @property
    def member_name(self) -> str | None:
        """Its name, if it is a member."""
        welcome = self._shard.welcome
        return welcome.shard if welcome and self._shard.is_member else None

    def is_outsider(self) -> bool:
        """Whether it is known to be no member."""
        return self._shard.welcome is not None and not self._shard.is_member

    def can_copy_attributes(self, owners: Owners) -> bool:
        """Whether a block from these shards would expire here too, and be erased by its label."""
        if (own := self._shard.welcome) is None or messages.LIFETIMES not in own.features:
            return False
        return all(e.welcome.tenant == own.tenant for e in owners.open_shards() if e.welcome)

    @property
    def stores_packed(self) -> bool:
        return (own := self._shard.welcome) is not None and messages.PACKING in own.features

    def part(self, keys: bytes) -> ShardPart:
        return ShardPart(self._shard, 0, keys, None, self._count, in_parts=self._shard.is_member)

    def check_kind(self, *, in_front_of_fleet: bool) -> None:
        """Refuse a shard that would accept only its own keys, or that belongs to no fleet here."""
        if not (welcome := self._shard.welcome) or not welcome.shard:
            return
        shard = f"local is the shard {welcome.shard!r:.70} of a fleet"
        if not in_front_of_fleet:
            raise ConfigError(f"{shard}; give that fleet's snapshot as the address")
        if not self._shard.is_member:
            raise ConfigError(
                f"{shard}, but has no member certificate or is of an earlier release; upgrade it, "
                "run gpucache credentials renew and restart it, or leave local out"
            )

    def register(self, contract: EngineBlockContract) -> None:
        """Tell a member, without waiting. If this is lost, the contract's first load tells it."""
        if self._shard.is_member:
            with contextlib.suppress(Fault, Error):
                request = messages.Register(encode(contract))
                self._shard.session(None).control.ask(request, messages.Counted)

    def _count(self, fault: Fault) -> None:
        if fault.cause is not Cause.NOT_OWNER:  # That only sends the call on to the fleet.
            self._shard.count(fault)
