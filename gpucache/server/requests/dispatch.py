"""Admits a request and answers it. No I/O. Trio thread."""

import functools
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucache.contract import KEY_BYTES, EngineBlockContract, decode, prefix_length
from gpucache.errors import Cause, ConfigError, Fault, InvalidArgument
from gpucache.security.acl import Permission
from gpucache.security.hot_security import HotSecurity
from gpucache.server.latencies import Latencies
from gpucache.server.requests.interfaces import ColdBlocks, ServerControls, SessionRegistry
from gpucache.server.requests.leasing import Leasing
from gpucache.server.requests.operations import Operations
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply, when_durable
from gpucache.server.requests.replies import ReplyCache
from gpucache.server.requests.sample import sample
from gpucache.server.requests.tickets import Tickets
from gpucache.server.timings import DEFAULT_TIMINGS
from gpucache.store.leases import Holder
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import MAX_RECORD_BYTES

_LANE_KEY_BYTES = 32
_decode = functools.lru_cache(maxsize=1024)(decode)


@dataclass(slots=True, eq=False)
class Peer:
    """The dispatcher's record of one control connection."""

    identity: str
    holder: Holder | None = None  # from its Hello until it closes
    key: str = ""  # identifies its certificate's key
    end: Callable[[], None] = lambda: None  # closes it and its lanes


@dataclass(frozen=True, slots=True)
class LaneGrant:
    """What a lane's ticket stands for."""

    peer: Peer
    to_server_key: bytes
    to_client_key: bytes


@dataclass(frozen=True, slots=True)
class AttachGrant:
    """What a unix socket's ticket stands for. `proof` tells the client it is the same server."""

    peer: Peer
    proof: bytes


class Dispatcher:
    """Answers the requests of all connections. Only the trio thread calls it, and no call blocks.

    A Fault or a bad argument becomes a `Refused` reply, and leaves no lease behind. A
    `PendingReply` must be passed to `resume` until that gives a reply, or else to `give_up`.
    `generation` is new at each start, so that a lease from before a restart is recognized.
    """

    def __init__(
        self,
        store: MemoryStore,
        security: HotSecurity,
        sessions: SessionRegistry,
        controls: ServerControls,
        socket_path: bytes,
        *,
        seal_lanes: bool,
        ownership: Ownership | None = None,
        replies: ReplyCache | None = None,
        cold: ColdBlocks | None = None,
        ticket_ttl_s: float = DEFAULT_TIMINGS.ticket_ttl_s,
    ) -> None:
        self.generation = secrets.token_bytes(16)
        self.store = store
        self.security = security
        self._sessions = sessions
        self._ownership = ownership or Ownership("", store)
        self._replies = replies or ReplyCache()
        self._cold = cold
        self.lane_tickets: Tickets[LaneGrant] = Tickets(ticket_ttl_s)
        self.attach_tickets: Tickets[AttachGrant] = Tickets(ticket_ttl_s)
        self.shortfalls: Counter[str] = Counter()
        self.latencies = Latencies()
        self._operations = Operations(store, self._ownership, cold, controls)
        self._leasing = Leasing(store, security, self._ownership, cold)
        self._socket_path = socket_path
        self._lane_key_bytes = _LANE_KEY_BYTES if seal_lanes else 0

    def handle(self, peer: Peer, request: m.Request, now: float) -> m.Reply | PendingReply:
        return self._answer(lambda: self._handle(peer, request, now))

    def resume(self, pending: PendingReply, now: float) -> m.Reply | PendingReply:
        return self._answer(lambda: pending.advance(now, may_wait=now < pending.until))

    def give_up(self, pending: PendingReply) -> None:
        pending.undo()

    def hang_up(self, peer: Peer) -> None:
        holder, peer.holder = peer.holder, None
        if holder is not None:
            self._sessions.leave(holder, peer.end)
            self.store.disconnect(holder)

    def _answer(self, work: Callable[[], m.Reply | PendingReply]) -> m.Reply | PendingReply:
        try:
            reply = work()
        except Fault as fault:
            reply = m.Refused(fault.cause, str(fault))
        except (InvalidArgument, ConfigError) as mistake:
            reply = m.Refused(Cause.INVALID, str(mistake))
        if cause := getattr(reply, "cause", None):
            self.shortfalls[cause.value] += 1
        return reply

    def _handle(self, peer: Peer, request: m.Request, now: float) -> m.Reply | PendingReply:
        if isinstance(request, m.Hello):
            return self._hello(peer, request)
        if (holder := peer.holder) is None:
            raise Fault(Cause.INVALID, "the first request must be Hello")
        if holder.cut_off:
            raise Fault(Cause.CUT_OFF, "an operator has cut this client off")
        admit = functools.partial(self.security.admit, peer.identity, now=now)
        match request:
            case m.Lookup():
                return self._lookup(holder, request, admit)
            case m.Get() | m.ReservePut():
                return self._lease(holder, request, admit, now)
            case m.Commit():
                return self._commit(holder, request, admit, now)
            case m.ReleaseCancel():
                self.security.identify(peer.identity)
                self._check_generation(request.generation)
                numbers = m.unpack_numbers(request.leases).tolist()
                for number in numbers:
                    self.store.release(holder, number)
                return m.Counted(len(numbers))
            case m.Invalidate():
                return self._invalidate(holder, request, admit, now)
            case m.ReadSnapshot():
                self.security.identify(peer.identity)
                return m.Published(self._ownership.snapshot_text)
            case m.Sample():
                contract = _decode(request.contract)
                admit(Permission.READ, namespaces=[contract.namespace], keys=1)
                return m.Sampled(*sample(self.store.blocks, holder.tenant, contract))
            case m.OpenLane():
                self.security.identify(peer.identity)
                secret = [secrets.token_bytes(self._lane_key_bytes) for _ in range(2)]
                ticket = self.lane_tickets.issue(holder, LaneGrant(peer, *secret), now)
                return m.LaneTicket(ticket, secret[0], secret[1], MAX_RECORD_BYTES)
            case m.Attach():
                admit(Permission.MAP)
                grant = AttachGrant(peer, secrets.token_bytes(16))
                ticket = self.attach_tickets.issue(holder, grant, now)
                return m.AttachTicket(ticket, grant.proof, self._socket_path)
            case _:
                admit(Permission.OPERATE)
                return self._operations.perform(request, now)

    def _hello(self, peer: Peer, request: m.Hello) -> m.Welcome:
        entry = self.security.identify(peer.identity, peer.key)
        if peer.holder is not None:
            raise Fault(Cause.INVALID, "this connection has said Hello already")
        name = f"{peer.identity}/{request.client.hex()}"
        peer.holder = self.store.holders.connect(name, entry.tenant)
        self._sessions.enter(peer.holder, entry, peer.key, peer.end)
        limits = self.store.limits
        permissions = sorted(permission.value for permission in entry.permissions)
        return m.Welcome(
            self.generation,
            peer.identity,
            entry.tenant,
            permissions,
            max_lease_bytes=self.store.credits.lease_bytes(entry.tenant),
            lease_ttl_ms=int(limits.ttl_s * 1000),
            retention_ms=int(self._replies.retention_s * 1000),
            shard=self._ownership.name,
            limits_fills=True,
        )

    def _lookup(self, holder: Holder, request: m.Lookup, admit: Callable[..., int]) -> m.Found:
        if len(request.contracts) * len(request.keys) > m.MAX_LOOKUP_PAIRS * KEY_BYTES:
            raise Fault(Cause.INVALID, f"keys times contracts is over {m.MAX_LOOKUP_PAIRS}")
        contracts = [_decode(each) for each in request.contracts]
        keys, limited = _admitted(admit, Permission.READ, contracts, request.keys)
        self._ownership.check_epoch(request.epoch)
        if request.touch:
            for contract in contracts:
                self.store.touch(holder.tenant, contract, keys)
            return m.Found(b"", limited)
        cold = b""
        if self._cold is None:
            found = self.store.contains(holder.tenant, contracts, keys)
        else:
            found, is_cold = self._cold.contains(holder.tenant, contracts, keys, request.wait_ms)
            cold = np.packbits(is_cold, bitorder="little").tobytes() if is_cold.any() else b""
        if not self._ownership.serves_all and not (served := self._ownership.serves(keys)).all():
            found &= served
            limited = self._ownership.served_prefix(keys)[1]
        if self._cold is not None and request.refill:
            prefix = keys[: prefix_length(found) * KEY_BYTES]
            self._cold.refill_early(holder.tenant, contracts, prefix)
        present = np.zeros(len(request.keys) // KEY_BYTES, np.bool_)
        present[: len(found)] = found
        return m.Found(np.packbits(present, bitorder="little").tobytes(), limited, cold)

    def _lease(
        self, holder: Holder, request: m.Get | m.ReservePut, admit: Callable[..., int], now: float
    ) -> m.Reply | PendingReply:
        contract, keys, permission = _decode(request.contract), request.keys, Permission.READ
        if isinstance(request, m.ReservePut):
            permission = Permission.WRITE
            find_missing = functools.cache(
                lambda: self.store.missing(holder.tenant, contract, request.keys)
            )
            if 0 < request.most_blocks < len(keys) // KEY_BYTES and not len(keys) % KEY_BYTES:
                admit(permission, namespaces=[contract.namespace])
                if len(missing := find_missing()) > request.most_blocks:
                    keys = keys[: missing[request.most_blocks] * KEY_BYTES]
            # Stored blocks do not move. If they counted, no chain could outgrow one second's bytes.
            admit = functools.partial(admit, find_moving=find_missing)
        keys, limited = _admitted(admit, permission, [contract], keys, contract.block_bytes)
        return self._leasing.grant(holder, request, contract, keys, limited, now)

    def _commit(
        self, holder: Holder, request: m.Commit, admit: Callable[..., int], now: float
    ) -> m.Counted:
        admit(Permission.WRITE)
        self._check_generation(request.generation)
        what = (request.lease, request.count)
        if (reply := self._replies.recall(holder, request.mutation, what, now)) is None:
            lease = holder.leases.get(request.lease)
            reply = m.Counted(self.store.commit(holder, *what))
            if self._cold is not None and lease is not None:
                self._cold.note_commit(lease, reply.count)
            self._replies.remember(holder, request.mutation, what, reply, now)
        return reply

    def _invalidate(
        self, holder: Holder, request: m.Invalidate, admit: Callable[..., int], now: float
    ) -> m.Reply | PendingReply:
        contract, what = _decode(request.contract), (request.contract, request.keys)
        # A repeat skips the checks of rate and epoch. Refusing it would wrongly tell the client
        # that the first attempt had no effect.
        admit(Permission.INVALIDATE, namespaces=[contract.namespace])
        if (reply := self._replies.recall(holder, request.mutation, what, now)) is not None:
            return reply
        keys, limited = _admitted(admit, Permission.INVALIDATE, [contract], request.keys)
        self._ownership.check_epoch(request.epoch)
        owned = prefix_length(self._ownership.owns(keys))
        cause = Cause.NOT_OWNER if owned * KEY_BYTES < len(keys) else limited
        keys = keys[: owned * KEY_BYTES]
        self.store.invalidate(holder.tenant, contract, keys)

        def remembered(reply: m.Counted) -> m.Counted:
            self._replies.remember(holder, request.mutation, what, reply, now)
            return reply

        confirmed = functools.partial(remembered, m.Counted(owned, cause))
        if self._cold is None or not keys:
            return confirmed()
        tombstone = self._cold.invalidate(holder.tenant, contract, keys)
        unconfirmed = remembered(m.Counted(0, Cause.COLD))  # for a repeat that comes early
        return when_durable(tombstone, request.wait_ms, now, confirmed, unconfirmed)

    def _check_generation(self, generation: bytes) -> None:
        if generation != self.generation:
            raise Fault(Cause.LEASE_LOST, "the lease is from before the server restarted")


def _admitted(
    admit: Callable[..., int],
    permission: Permission,
    contracts: list[EngineBlockContract],
    keys: bytes,
    block_bytes: int = 0,
) -> tuple[bytes, Cause | None]:
    """Returns the keys that the tenant's rate allows, and the cause if that is not all of them."""
    count, rest = divmod(len(keys), KEY_BYTES)
    if rest:
        raise Fault(Cause.INVALID, f"keys must be {KEY_BYTES} bytes each")
    allowed = admit(
        permission,
        namespaces=[contract.namespace for contract in contracts],
        keys=count,
        items_per_key=len(contracts),
        bytes_per_key=block_bytes,
    )
    return keys[: allowed * KEY_BYTES], Cause.RATE_LIMITED if allowed < count else None
