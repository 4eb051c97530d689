"""Decides who may do what, and how fast. It runs before the store, and does no I/O."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gpucache.errors import Cause, Fault
from gpucache.security.acl import MEMBER_PREFIX, NO_TENANT, AclEntry, Permission, TenantLimits
from gpucache.security.revocations import Revocations


class Account(Enum):
    """One call to a fleet may make a request of each kind, so each has the tenant's whole rate."""

    CALLS = auto()
    SEARCHES = auto()  # asking owners before a get or put
    CHECKS = auto()  # asking holders
    EARLY_FETCHES = auto()  # the blocks that a lookup has fetched
    WATCHES = auto()  # asking what one server holds, for a router


@dataclass(slots=True)
class _Bucket:
    """A token bucket that holds one second's worth of its rate. Its level can fall below zero."""

    rate: float
    level: float
    filled_at: float | None = None

    def affords(self, cost: int, now: float) -> int:
        """Refill the bucket up to `now`, and return how many items of this cost it can pay for."""
        elapsed_s = 0 if self.filled_at is None else now - self.filled_at
        self.level, self.filled_at = min(self.rate, self.level + elapsed_s * self.rate), now
        # A full bucket always pays for one item, or a block larger than the rate could never pass.
        return max(int(self.level // cost), self.level >= self.rate)


def _bucket(rate: float | None, earlier: _Bucket | None) -> _Bucket | None:
    if not rate:
        return None
    return _Bucket(rate, earlier.level, earlier.filled_at) if earlier else _Bucket(rate, rate)


class HotSecurity:
    """The ACL, the revocations and each tenant's rate buckets.

    It has no lock: only the server's event loop calls it, and passes the time as an argument. A
    refusal raises a Fault and charges the tenant nothing. An identity that is not in the ACL is
    refused, so an empty ACL admits nobody.
    """

    def __init__(self, acl: Iterable[AclEntry], rates: Mapping[str, TenantLimits]) -> None:
        self._buckets: dict[tuple[str, Account], list[_Bucket | None]] = {}
        self._members: dict[str, AclEntry] = {}
        self._watchers: list[Callable[[], None]] = []
        self.configure(acl, rates)
        self.set_revocations(Revocations())

    def configure(self, acl: Iterable[AclEntry], rates: Mapping[str, TenantLimits]) -> None:
        """Replace the ACL and the limits. Buckets keep their levels, so a reload refills none."""
        self._acl = {entry.identity: entry for entry in acl}
        self.entries = self._acl.values()
        self.tenants = frozenset(entry.tenant for entry in self._acl.values())
        self.tenant_count = len(self.tenants)
        self._rates, earlier, self._buckets = rates, self._buckets, {}
        for (tenant, each), account in itertools.product(rates.items(), Account):
            both, key = (each.items_per_second, each.bytes_per_second), (tenant, account)
            self._buckets[key] = list(map(_bucket, both, earlier.get(key, (None, None))))

    def watch(self, on_change: Callable[[], None]) -> None:
        """Have it called whenever a member may have lost its access."""
        self._watchers.append(on_change)

    def set_members(self, names: Iterable[str]) -> None:
        """Admit these shards as members, in place of the earlier ones. Members have no rate."""
        identities = (MEMBER_PREFIX + name for name in names)
        reads = frozenset({Permission.READ})
        self._members = {each: AclEntry(each, NO_TENANT, reads) for each in identities}
        self._notify()

    def is_member(self, identity: str) -> bool:
        return identity in self._members

    def set_revocations(self, revocations: Revocations) -> None:
        self.revocations = revocations
        self._banned = {each.identity for each in revocations.revoked if each.key is None}
        self._revoked_keys = {each.key for each in revocations.revoked if each.key}
        self._notify()

    def most_connections(self, tenant: str) -> int | None:
        return self._rates[tenant].connections if tenant in self._rates else None

    def identify(self, identity: str, key: str = "") -> AclEntry:
        """Return the identity's ACL entry, or raise a Fault if it is unknown or revoked.

        `key` is the id of its certificate's key. The check for each request leaves it out.
        """
        if identity in self._banned:
            why = "has been revoked; use another"
        elif key in self._revoked_keys:
            why = "has a certificate that was revoked; get credentials with a new key"
        elif entry := self._members.get(identity) or self._acl.get(identity):
            return entry
        elif identity.startswith(MEMBER_PREFIX):
            why = "is no member of this server's fleet, or this server has no member certificate"
        else:
            why = "is not in the server's ACL; add it there"
        raise Fault(Cause.DENIED, f"the identity {identity!r:.200} {why}")

    def admit(
        self,
        identity: str,
        permission: Permission,
        now: float,
        *,
        namespaces: Iterable[str] = (),
        keys: int = 0,
        items_per_key: int = 1,
        bytes_per_key: int = 0,
        find_moving: Callable[[], Sequence[int]] | None = None,
        account: Account = Account.CALLS,
    ) -> int:
        """Check the ACL and then the tenant's rates. Return how many keys pass, and charge them.

        `find_moving` gives the positions of the keys whose bytes will move, if not all will. Only
        those limit how many keys pass, but the caller must still `refund` the others.
        """
        entry = self.identify(identity)
        if permission not in entry.permissions:
            raise Fault(
                Cause.DENIED,
                f"{identity!r} lacks the permission {permission.value!r}; grant it in the ACL",
            )
        for namespace in namespaces:
            if not entry.namespaces & {"*", namespace}:
                raise Fault(
                    Cause.DENIED,
                    f"{identity!r} may not use the namespace {namespace!r}; add it in the ACL",
                )
        by_items = self._charges(entry.tenant, items_per_key, 0, account)
        by_bytes = self._charges(entry.tenant, 0, bytes_per_key, account)
        allowed = min([keys, *(bucket.affords(cost, now) for bucket, cost in by_items)])
        for bucket, cost in by_bytes:
            moving, blocks = (
                find_moving() if find_moving else range(keys),
                bucket.affords(cost, now),
            )
            if blocks < len(moving):
                allowed = min(allowed, moving[blocks])
        if keys and not allowed:
            raise Fault(Cause.RATE_LIMITED, f"the tenant {entry.tenant!r} is over its rate")
        for bucket, cost in by_items + by_bytes:
            bucket.level -= allowed * cost
        return allowed

    def admit_early_fetch(self, tenant: str, blocks: int, block_bytes: int, now: float) -> int:
        """Return how many of these blocks an admitted lookup may have fetched, and charge them."""
        for bucket, cost in self._charges(tenant, 0, block_bytes, Account.EARLY_FETCHES):
            blocks = min(blocks, bucket.affords(cost, now))
            bucket.level -= blocks * cost
        return blocks

    def refund(self, tenant: str, size_bytes: int) -> None:
        """Give back admitted bytes whose blocks turned out to be absent, or stored already."""
        for bucket, _ in self._charges(tenant, 0, size_bytes, Account.CALLS):
            bucket.level = min(bucket.rate, bucket.level + size_bytes)

    def _notify(self) -> None:
        for each in self._watchers:
            each()

    def _charges(
        self, tenant: str, items: int, size_bytes: int, account: Account
    ) -> list[tuple[_Bucket, int]]:
        pairs = zip(self._buckets.get((tenant, account), ()), (items, size_bytes), strict=False)
        return [(bucket, cost) for bucket, cost in pairs if bucket and cost]
