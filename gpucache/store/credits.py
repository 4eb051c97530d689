"""What leases hold between them, by client and by tenant, against its bounds. Trio thread."""

from collections import defaultdict

from gpucache.store.leases import Credit, Holder, Lease, LeaseLimits
from gpucache.store.tenants import Tenants


class Credits:
    def __init__(self, limits: LeaseLimits, tenants: Tenants) -> None:
        self.by_tenant: dict[str, Credit] = defaultdict(Credit)
        self._limits = limits
        self._tenants = tenants

    def lease_bytes(self, tenant: str) -> int:
        """The most that one lease may hold."""
        own = self._tenants[tenant].quota.leased_bytes
        most_bytes = self._limits.lease_bytes
        return (
            most_bytes if own is None else min(int(own), most_bytes)
        )  # the wire takes no subclass

    def allows_another_lease(self, holder: Holder) -> bool:
        return all(credit.leases < limit.leases for credit, limit in self._bounded(holder))

    def blocks_allowed(self, lease: Lease) -> int:
        """How many more it may hold."""
        size = lease.block_bytes
        left = (credit.blocks_left(limit, size) for credit, limit in self._bounded(lease.holder))
        return max(0, min(self._limits.lease_bytes // size - len(lease.rows), *left))

    def charge(self, lease: Lease, *, leases: int = 0, blocks: int = 0) -> None:
        for credit in (lease.holder.credit, self.by_tenant[lease.holder.tenant]):
            credit.leases += leases
            credit.blocks += blocks
            credit.size_bytes += blocks * lease.block_bytes

    def _bounded(self, holder: Holder) -> list[tuple[Credit, Credit]]:
        limit = self._limits.tenant
        if (own := self._tenants[holder.tenant].quota.leased_bytes) is not None:
            limit = Credit(limit.leases, limit.blocks, min(own, limit.size_bytes))
        return [(holder.credit, self._limits.holder), (self.by_tenant[holder.tenant], limit)]
