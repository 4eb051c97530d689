"""What a store may do, kept in plain sets and dicts, and a simulation of its segments' bytes."""

from dataclasses import dataclass, field

from gpucache.store.types import Holder, Lease


@dataclass(eq=False)
class Client:
    holder: Holder
    tenant: str
    number: int = 0
    connected: bool = True
    attached: bool = False
    cut_off: bool = False
    mapped: set = field(default_factory=set)


@dataclass(eq=False)
class Hold:
    """A lease as its client sees it. A name is a tenant, a contract and a key."""

    client: Client
    lease: Lease
    names: list
    is_fill: bool
    shared: bool
    expires_at: float
    waiting: bool = False
    places: list = field(default_factory=list)  # (segment, start, stop) of each block
    blocks: list = field(default_factory=list)  # the name of each
    values: list = field(default_factory=list)  # what each must read as, or was written with
    voided: set = field(default_factory=set)
    copy: range | None = None
    begun: int = 0
    moved: set = field(default_factory=set)
    expired: bool = False
    released: bool = False
    flushed: bool = False

    @property
    def active(self):
        return not (self.expired or self.released)

    @property
    def may_be_touched(self):
        return self.active or self.copy is not None or (self.shared and not self.released)


def overlap(one, other):
    return one[0] == other[0] and one[1] < other[2] and other[1] < one[2]


class Memory:
    """The segments that exist, and the value last written to each run of their bytes."""

    def __init__(self):
        self.sizes = {}
        self.tiers = {}
        self.tenants = {}
        self.condemned = set()  # mapped by a client that was cut off
        self._values = {}

    def make(self, segment):
        self.sizes[segment.id], self.tiers[segment.id] = segment.size_bytes, segment.tier
        self._values[segment.id] = {}

    def destroy(self, segment_id):
        del self.sizes[segment_id], self._values[segment_id]

    def allocated(self, tier):
        return sum(size for each, size in self.sizes.items() if self.tiers[each] is tier)

    def show(self, segment_id, tenant):
        assert self.tenants.setdefault(segment_id, tenant) == tenant, "two tenants share a segment"

    def write(self, place, value):
        assert 0 <= place[1] < place[2] <= self.sizes[place[0]]
        values = self._values[place[0]]
        for spoilt in [each for each in values if overlap(each, place)]:
            del values[spoilt]
        values[place] = value

    def read(self, place):
        return self._values[place[0]].get(place, "torn or never written")
