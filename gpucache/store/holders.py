"""The clients that hold leases or have segments mapped. Trio thread."""

from collections.abc import Callable, Iterator

from gpucache.errors import Cause, Fault
from gpucache.store.blocks import Blocks
from gpucache.store.leases import Holder
from gpucache.store.segments import Segment
from gpucache.store.slots import SegmentId

MAX_HOLDERS_PER_TENANT = 4096


class Holders:
    """The holders by name, and the segments that each may map or has mapped.

    The server's connections and MemoryStore call it, on the trio thread. A holder stays on record
    for as long as it has a connection, an attachment or a lease, so a client that reconnects finds
    its leases again. A `connect` that is refused changes nothing.
    """

    def __init__(self, blocks: Blocks, on_change: Callable[[], None]) -> None:
        self._blocks = blocks
        self._on_change = on_change
        self._by_name: dict[str, Holder] = {}

    def __iter__(self) -> Iterator[Holder]:
        return iter(self._by_name.values())

    def find(self, name: str) -> Holder | None:
        return self._by_name.get(name)

    def connect(self, name: str, tenant: str) -> Holder:
        holder = self._by_name.get(name)
        if holder is None:
            if sum(each.tenant == tenant for each in self) >= MAX_HOLDERS_PER_TENANT:
                raise Fault(Cause.BUSY, f"a tenant may have {MAX_HOLDERS_PER_TENANT} clients")
            holder = self._by_name[name] = Holder(name, tenant)
        holder.connections += 1
        return holder

    def forget_if_idle(self, holder: Holder) -> None:
        idle = not (holder.connections or holder.attached or holder.leases)
        if idle and self._by_name.get(holder.name) is holder:
            del self._by_name[holder.name]

    def offers(self, holder: Holder, tenant_count: int) -> list[Segment]:
        """The segments that the holder may map.

        Its tenant is first assigned its share of the spare segments, so that the client can map
        them before its first write.
        """
        offered: list[Segment] = []
        for tier in self._blocks.tiers.values():
            own = [each for each in tier.ready.values() if each.tenant == holder.tenant]
            share = min(tier.size.room_bytes // tenant_count, tier.most_bytes(holder.tenant))
            owed = share - sum(each.size_bytes for each in own)
            for spare in tier.ready.values():
                if spare.tenant is None and spare.size_bytes <= owed:
                    tier.assign(spare, holder.tenant)
                    owed -= spare.size_bytes
                    own.append(spare)
            offered += own
        return offered

    def mappable(self, holder: Holder, segment_id: SegmentId) -> Segment | None:
        """The segment, if it is the tenant's, is not retired, and the holder is not cut off."""
        segment = self._blocks.segment(segment_id)
        usable = segment is not None and segment.retired_at is None and not holder.cut_off
        return segment if usable and segment and segment.tenant == holder.tenant else None

    def imported(self, holder: Holder) -> list[Segment]:
        return [each for each in self._blocks.segments() if holder.name in each.importers]

    def unmapped(self, holder: Holder, segment: Segment) -> None:
        segment.importers.discard(holder.name)
        self._on_change()
