"""Admits a request and answers it. No I/O. Trio thread."""

import functools
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from gpucache.base.attributes import ATTRIBUTES
from gpucache.contract import KEY_BYTES, EngineBlockContract, decode
from gpucache.errors import Cause, ConfigError, Fault, InvalidArgument
from gpucache.membership.ownership_table import SlotChange
from gpucache.security.acl import MEMBER_PREFIX, NO_TENANT, Permission
from gpucache.security.hot_security import Account, HotSecurity
from gpucache.server.latencies import Latencies
from gpucache.server.requests.feeds import Feeds
from gpucache.server.requests.interfaces import (
    ColdBlocks,
    MemoryKeys,
    Peers,
    ServerControls,
    SessionRegistry,
)
from gpucache.server.requests.invalidation import Invalidations
from gpucache.server.requests.leasing import Leasing
from gpucache.server.requests.lookups import Lookups
from gpucache.server.requests.operations import Operations
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.server.requests.replies import ReplyCache
from gpucache.server.requests.sample import sample
from gpucache.server.requests.tickets import Tickets
from gpucache.server.timings import DEFAULT_TIMINGS
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Holder
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import MAX_RECORD_BYTES

_LANE_KEY_BYTES = 32
_FEATURES = (m.LIFETIMES, m.PACKING, m.WATCHES)
_ACCOUNTS = {
    m.Purpose.GET: Account.SEARCHES,
    m.Purpose.PUT: Account.SEARCHES,
    m.Purpose.CHECK: Account.CHECKS,
}
_NAMING_NO_TENANT = (m.ReleaseCancel, m.ReadSnapshot, m.OpenLane)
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
        peers: Peers | None = None,
        rdma: MemoryKeys | None = None,
        generation: bytes | None = None,
        ticket_ttl_s: float = DEFAULT_TIMINGS.ticket_ttl_s,
    ) -> None:
        self.generation = generation or secrets.token_bytes(16)
        self.store = store
        self.security = security
        self._sessions = sessions
        self._ownership = ownership or Ownership("", store)
        self._replies = replies or ReplyCache()
        self._cold = cold
        self._peers = peers
        self._rdma = rdma
        self.lane_tickets: Tickets[LaneGrant] = Tickets(ticket_ttl_s)
        self.attach_tickets: Tickets[AttachGrant] = Tickets(ticket_ttl_s)
        self.shortfalls: Counter[str] = Counter()
        self.latencies = Latencies()
        self._operations = Operations(store, self._ownership, cold, peers, controls)
        self._leasing = Leasing(store, security, self._ownership, cold, peers, rdma)
        self._lookups = Lookups(store, self._ownership, cold, peers)
        self._invalidations = Invalidations(store, self._ownership, cold, peers, controls)
        self._feeds = Feeds(store)
        self._socket_path = socket_path
        self._lane_key_bytes = _LANE_KEY_BYTES if seal_lanes else 0
        if peers is not None:
            self._ownership.watch(self._admit_members)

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
        if holder.tenant == NO_TENANT and not isinstance(request, _NAMING_NO_TENANT):
            return self._from_member(peer, holder, request, now)
        match request:
            case m.Fetch() | m.AskKey() | m.ConfirmRead() | m.Announce() | m.Forget():
                raise Fault(Cause.DENIED, f"{peer.identity!r} is no member of this server's fleet")
            case m.Lookup():
                contracts, keys, limited = _admitted_lookup(admit, request)
                return self._lookups.answer(holder.tenant, contracts, keys, request, limited, now)
            case m.Locate():
                if request.tenant:
                    raise Fault(Cause.DENIED, "only a member may name a tenant")
                # A put needs no permission to read, and learns as much from its own reply.
                may_read = Permission.READ in self.security.identify(peer.identity).permissions
                is_write = request.purpose in (m.Purpose.PUT, m.Purpose.CHECK) and not may_read
                permission = Permission.WRITE if is_write else Permission.READ
                admit = functools.partial(
                    admit, account=_ACCOUNTS.get(request.purpose, Account.CALLS)
                )
                return self._locate(
                    holder.tenant, request, _admitted_lookup(admit, request, permission), now
                )
            case m.Register():
                contract = _decode(request.contract)
                admit(Permission.READ, namespaces=[contract.namespace])
                self._member().register(holder.tenant, contract)
                return m.Counted(1)
            case m.Get() | m.ReservePut():
                return self._lease(holder, request, admit, now)
            case m.Commit():
                return self._commit(holder, request, admit, now)
            case m.Recheck():
                admit(Permission.READ)
                self._check_generation(request.generation)
                return self._invalidations.recheck(holder, request, now)
            case m.ReleaseCancel():
                self.security.identify(peer.identity)
                self._check_generation(request.generation)
                numbers = m.unpack_numbers(request.leases).tolist()
                for number in numbers:
                    self.store.release(holder, number)
                return m.Counted(len(numbers))
            case m.Invalidate():
                return self._invalidate(holder, request, admit, now)
            case m.Erase():
                return self._erase(peer, request, admit, now)
            case m.ReadSnapshot():
                self.security.identify(peer.identity)
                return m.Published(self._ownership.snapshot_text)
            case m.Sample():
                contract = _decode(request.contract)
                admit(Permission.READ, namespaces=[contract.namespace], keys=1)
                return m.Sampled(*sample(self.store, holder.tenant, contract))
            case m.Watch():
                admit = functools.partial(admit, account=Account.WATCHES)
                contracts, keys, _ = _admitted_lookup(admit, request)
                return self._feeds.answer(holder.tenant, contracts, keys, request)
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
        if peer.identity.startswith(MEMBER_PREFIX) and request.epoch and self._peers:
            self._check_listed(peer, request.epoch)
        entry = self.security.identify(peer.identity, peer.key)
        if entry.tenant == NO_TENANT and not request.epoch:
            raise Fault(Cause.DENIED, "these are a shard's credentials; use a client's")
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
            max_lease_bytes=self.store.lease_bytes(entry.tenant)
            if entry.tenant
            else limits.lease_bytes,
            lease_ttl_ms=int(limits.ttl_s * 1000),
            retention_ms=int(self._replies.retention_s * 1000),
            shard=self._ownership.name,
            limits_fills=True,
            features=[m.LOCATIONS, *_FEATURES] if self._peers else [*_FEATURES],
        )

    def _member(self) -> Peers:
        if self._peers is None:
            raise Fault(Cause.NOT_OWNER, "this server is no member of a fleet")
        return self._peers

    def _admit_members(self, change: SlotChange) -> None:
        self.security.set_members(member.name for member in change.snapshot.shards)

    def _check_listed(self, peer: Peer, epoch: int) -> None:
        """A member that only another epoch lists is told so, and is not taken for an intruder."""
        if not self.security.is_member(peer.identity):
            self._ownership.check_same_epoch(epoch)

    def _from_member(
        self, peer: Peer, holder: Holder, request: m.Request, now: float
    ) -> m.Reply | PendingReply:
        """The request that this one serves was admitted by its sender, so no rate is charged."""
        if isinstance(request, m.AskKey | m.ConfirmRead):
            return self._for_rdma(peer, holder, request, now)
        if not isinstance(request, m.Announce | m.Forget | m.Locate | m.Fetch):
            raise Fault(Cause.DENIED, "a member may only announce, locate and fetch")
        self._check_listed(peer, request.epoch)
        admit = functools.partial(self.security.admit, peer.identity, now=now)
        admit(Permission.READ)
        if isinstance(request, m.Announce | m.Forget):
            return self._member().hear(peer.identity.removeprefix(MEMBER_PREFIX), request, now)
        if request.tenant not in self.security.tenants:
            raise Fault(Cause.NOT_OWNER, f"the tenant {request.tenant!r:.200} is not in this ACL")
        if isinstance(request, m.Locate):
            return self._locate(request.tenant, request, _admitted_lookup(admit, request), now)
        return self._lease(holder, msgspec.structs.replace(request, held=True), admit, now)

    def _for_rdma(
        self, peer: Peer, holder: Holder, request: m.AskKey | m.ConfirmRead, now: float
    ) -> m.Reply | PendingReply:
        self.security.identify(peer.identity, peer.key)
        if self._rdma is None:
            raise Fault(Cause.UNSUPPORTED, "this member was started without --rdma")
        if isinstance(request, m.AskKey):
            pending = self._rdma.give_key(peer.identity, peer.key, request, now)
            return pending.advance(now, may_wait=now < pending.until)
        self.store.confirm_read(holder, request.lease, request.first, request.count, now)
        return m.Counted(request.count)

    def _locate(
        self, tenant: str, request: m.Locate, admitted: "_Admitted", now: float
    ) -> m.Located:
        contracts, keys, limited = admitted
        self._ownership.check_epoch(request.epoch)
        return self._member().locate(tenant, contracts, keys, request, limited, now)

    def _lease(
        self, holder: Holder, request: m.Get | m.ReservePut, admit: Callable[..., int], now: float
    ) -> m.Reply | PendingReply:
        contract = _decode(request.contract)
        if isinstance(request, m.ReservePut):
            admit_keys = functools.partial(self._admit_fill, holder, request, contract, admit)
            return self._leasing.grant_fill(holder, request, contract, admit_keys, now)
        admitted = _admitted(admit, Permission.READ, [contract], request.keys, contract.block_bytes)
        return self._leasing.grant_pin(holder, request, contract, *admitted, now)

    def _admit_fill(
        self,
        holder: Holder,
        request: m.ReservePut,
        contract: EngineBlockContract,
        admit: Callable[..., int],
        now: float,
    ) -> tuple[bytes, Cause | None]:
        keys, contents = request.keys, self.store.contents
        find_missing = functools.cache(
            lambda: contents.missing(holder.tenant, contract, request.keys).tolist()
        )
        if 0 < request.most_blocks < len(keys) // KEY_BYTES and not len(keys) % KEY_BYTES:
            admit(Permission.WRITE, namespaces=[contract.namespace])
            if len(missing := find_missing()) > request.most_blocks:
                keys = keys[: missing[request.most_blocks] * KEY_BYTES]
        # Stored blocks do not move. If they counted, no chain could outgrow one second's bytes.
        admit = functools.partial(admit, find_moving=find_missing, now=now)
        return _admitted(admit, Permission.WRITE, [contract], keys, contract.block_bytes)

    def _erase(
        self, peer: Peer, request: m.Erase, admit: Callable[..., int], now: float
    ) -> m.Reply | PendingReply:
        entry = self.security.identify(peer.identity)
        is_operator = bool(request.tenant) and Permission.OPERATE in entry.permissions
        if is_operator or request.tenant not in ("", entry.tenant):
            admit(Permission.OPERATE)
        else:  # A label's blocks may be in any namespace.
            admit(Permission.INVALIDATE, namespaces=["*"], keys=1)
        self._ownership.check_erasure(request.epoch)
        return self._invalidations.erase(request.tenant or entry.tenant, request, now)

    def _commit(
        self, holder: Holder, request: m.Commit, admit: Callable[..., int], now: float
    ) -> m.Reply | PendingReply:
        admit(Permission.WRITE)
        self._check_generation(request.generation)
        what = (request.lease, request.count)
        if (reply := self._replies.recall(holder, request.mutation, what, now)) is not None:
            return reply
        lease = holder.leases.get(request.lease)
        attributes = m.unpack_records(request.attributes, ATTRIBUTES, request.count)
        if lease is not None and request.count <= lease.held:
            if len(request.skipped) not in (0, -(-request.count // 8)):
                raise Fault(
                    Cause.INVALID, f"skipped must have a bit for each of {request.count} blocks"
                )
            checksums = m.unpack_checksums(request.checksums, request.count)
            skipped = m.unpack_bits(request.skipped, request.count) != 0
            self.store.forms.note_filled(lease, checksums, skipped if request.skipped else None)
        count = self.store.commit(holder, *what, attributes)
        assert lease is not None
        reply = m.Counted(count, unkept=lease.unkept)
        if self._cold is not None:
            self._cold.note_stored(lease, reply.count)
        remember = functools.partial(
            self._replies.remember, holder, request.mutation, what, now=now
        )
        if self._peers is None or not reply.count:
            return remember(reply)
        remember(m.Counted(reply.count, Cause.TIMEOUT))  # for a repeat that comes early
        self._peers.register(holder.tenant, lease.keyspace.contract)
        heard = self._peers.announce(lease.keys[: count * KEY_BYTES], request.wait_ms, now)

        def attempt(now: float, may_wait: bool) -> m.Counted | None:
            reply = heard(now)
            return reply and remember(msgspec.structs.replace(reply, unkept=lease.unkept))

        return PendingReply(now + request.wait_ms / 1000, attempt).advance(now, may_wait=True)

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
        remember = functools.partial(
            self._replies.remember, holder, request.mutation, what, now=now
        )
        return self._invalidations.perform(
            holder.tenant, contract, keys, request, limited, remember, now
        )

    def _check_generation(self, generation: bytes) -> None:
        if generation != self.generation:
            raise Fault(Cause.LEASE_LOST, "the lease is from before the server restarted")


_Admitted = tuple[list[EngineBlockContract], bytes, Cause | None]


def _admitted_lookup(
    admit: Callable[..., int],
    request: m.Lookup | m.Locate | m.Watch,
    permission: Permission = Permission.READ,
) -> _Admitted:
    if len(request.contracts) * len(request.keys) > m.MAX_LOOKUP_PAIRS * KEY_BYTES:
        raise Fault(Cause.INVALID, f"keys times contracts is over {m.MAX_LOOKUP_PAIRS}")
    contracts = [_decode(each) for each in request.contracts]
    return contracts, *_admitted(admit, permission, contracts, request.keys)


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
