"""The clients that hold leases or have segments mapped. Trio thread."""

from collections import Counter
from collections.abc import Iterator

from gpucache.errors import Cause, Fault
from gpucache.store.blocks import Blocks
from gpucache.store.leases.lease import Holder
from gpucache.store.slots import SegmentId
from gpucache.store.tiers.inventory import OnChange
from gpucache.store.tiers.segments import Segment, TierId

MAX_HOLDERS_PER_TENANT = 4096


class Holders:
    """The holders by name, and the segments that each may map or has mapped.

    The server's connections and MemoryStore call it, on the trio thread. A holder stays on record
    for as long as it has a connection, an attachment or a lease, so a client that reconnects finds
    its leases again. A `connect` that is refused changes nothing.
    """

    def __init__(self, blocks: Blocks, on_change: OnChange) -> None:
        self._blocks = blocks
        self._on_change = on_change
        self._by_name: dict[str, Holder] = {}
        self._counts: Counter[str] = Counter()  # by tenant

    def __iter__(self) -> Iterator[Holder]:
        return iter(self._by_name.values())

    def find(self, name: str) -> Holder | None:
        return self._by_name.get(name)

    def connect(self, name: str, tenant: str) -> Holder:
        holder = self._by_name.get(name)
        if holder is None:
            if self._counts[tenant] >= MAX_HOLDERS_PER_TENANT:
                raise Fault(Cause.BUSY, f"a tenant may have {MAX_HOLDERS_PER_TENANT} clients")
            holder = self._by_name[name] = Holder(name, tenant)
            self._counts[tenant] += 1
        holder.connections += 1
        return holder

    def forget_if_idle(self, holder: Holder) -> None:
        idle = not (holder.connections or holder.attached or holder.leases)
        if idle and self._by_name.get(holder.name) is holder:
            del self._by_name[holder.name]
            self._counts[holder.tenant] -= 1

    def attach(self, holder: Holder, pid: int | None = None) -> None:
        """The holder begins to use the shared path, which lasts until `MemoryStore.detach`."""
        holder.attached, holder.pid = True, pid

    def prefer(self, holder: Holder, gpu_tier: TierId | None) -> None:
        """Have the blocks that it reads promoted to this tier, or to none."""
        holder.gpu_tier = gpu_tier

    def offers(self, holder: Holder, tenant_count: int) -> list[Segment]:
        """The segments that the holder may map.

        Its tenant is first assigned its share of the spare segments, so that the client can map
        them before its first write.
        """
        offered: list[Segment] = []
        for tier in self._blocks.tiers.values():
            share = min(tier.size.room_bytes // tenant_count, tier.most_bytes(holder.tenant))
            owed = share - sum(each.size_bytes for each in tier.by_tenant[holder.tenant].values())
            while (spare := next(iter(tier.by_tenant[None].values()), None)) is not None:
                if (owed := owed - spare.size_bytes) < 0:
                    break
                tier.assign(spare, holder.tenant)
            offered += tier.by_tenant[holder.tenant].values()
        return offered

    def mappable(self, holder: Holder, segment_id: SegmentId) -> Segment | None:
        """The segment, if it is the tenant's, is not retired, and the holder is not cut off."""
        segment = self._blocks.segment(segment_id)
        usable = segment is not None and segment.retired_at is None and not holder.cut_off
        return segment if usable and segment and segment.tenant == holder.tenant else None

    def imported(self, holder: Holder) -> list[Segment]:
        return list(holder.imports.values())

    def overdue_bytes(self, holder: Holder, now: float) -> int:
        """The room that nobody can use because this holder is late to unmap it."""
        retired = (each for each in holder.imports.values() if each.retired_at is not None)
        return sum(each.size_bytes for each in retired if each.is_late(now))

    def mapped(self, holder: Holder, segment: Segment) -> bool:
        """Keep the segment alive for the holder. Returns whether it did not have it before."""
        is_new = segment.id not in holder.imports
        holder.imports[segment.id] = segment
        segment.importers.add(holder.name)
        return is_new

    def unmapped(self, holder: Holder, segment_id: SegmentId) -> None:
        if segment := holder.imports.pop(segment_id, None):
            segment.importers.discard(holder.name)
            self._on_change(segment.tenant)
