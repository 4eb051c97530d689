"""Counts what leases hold, by client and by tenant, and applies the limits. Trio thread."""

from collections import defaultdict

from gpucache.store.leases.lease import Credit, Holder, Lease, LeaseLimits
from gpucache.store.tenants import Tenants


class Credits:
    """The leases, blocks and bytes that are charged to each holder and each tenant.

    MemoryStore asks before it grants and charges afterwards, on the trio thread. A lease stays
    charged until its slots are given back, so one that is in quarantine still counts.
    """

    def __init__(self, limits: LeaseLimits, tenants: Tenants) -> None:
        self.by_tenant: dict[str, Credit] = defaultdict(Credit)
        self._limits = limits
        self._tenants = tenants

    def lease_bytes(self, tenant: str) -> int:
        """The most that one of this tenant's leases may hold."""
        own = self._tenants[tenant].quota.leased_bytes
        most_bytes = self._limits.lease_bytes
        # A configured size is a subclass of int, which the wire's encoder refuses.
        return most_bytes if own is None else min(int(own), most_bytes)

    def allows_another_lease(self, holder: Holder, tenant: str) -> bool:
        return all(credit.leases < limit.leases for credit, limit in self._bounded(holder, tenant))

    def blocks_allowed(self, lease: Lease) -> int:
        """How many more blocks the lease may hold."""
        size, bounded = lease.block_bytes, self._bounded(lease.holder, lease.keyspace.tenant)
        left = (credit.blocks_left(limit, size) for credit, limit in bounded)
        return max(0, min(self._limits.lease_bytes // size - len(lease.rows), *left))

    def charge(self, lease: Lease, *, leases: int = 0, blocks: int = 0) -> None:
        for credit in (lease.holder.credit, self.by_tenant[lease.keyspace.tenant]):
            credit.leases += leases
            credit.blocks += blocks
            credit.size_bytes += blocks * lease.block_bytes

    def _bounded(self, holder: Holder, tenant: str) -> list[tuple[Credit, Credit]]:
        limit = self._limits.tenant
        if (own := self._tenants[tenant].quota.leased_bytes) is not None:
            limit = Credit(limit.leases, limit.blocks, min(own, limit.size_bytes))
        return [(holder.credit, self._limits.holder), (self.by_tenant[tenant], limit)]
