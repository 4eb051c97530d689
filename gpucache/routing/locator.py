"""Turns a search of the fleet into the parts of a get or a put. It blocks its caller's thread."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, encode, prefix_length
from gpucache.errors import Cause, Error, Fault
from gpucache.routing.fleet import Fleet
from gpucache.routing.owners import PartGroups
from gpucache.routing.placement import Placement
from gpucache.routing.routes import NOBODY, Places, Routes, split
from gpucache.routing.search import Query, Search
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.transfers.plan import SHARD_TROUBLES, Call
from gpucache.transport.wire import messages
from gpucache.transport.wire.messages import Purpose

_SEARCH_SHARE = 0.6  # The search for a get or a put leaves the rest of its time to the bytes.


class Locator:
    """The `PartSource` of a fleet: a get goes to the blocks' holders, and a put chooses them.

    Any thread may call. Keys that no shard can take are in no part, so the prefix ends there.
    """

    searches = True

    def __init__(self, fleet: Fleet, context: ClientContext) -> None:
        self.fleet = fleet
        self._context = context
        self._placement: Placement | None = None

    def after_fork(self) -> None:
        self._placement = None

    def search(self, query: Query, deadline: Deadline) -> Search | None:
        """Return the finished search, or None while the fleet's snapshot is not known."""
        fleet, search = self.fleet, None
        for _ in range(2):  # A search pins nothing, so it is safe to repeat in a new epoch.
            fleet.await_refresh(deadline)
            if (routes := fleet.routes()) is None or (search and search.routes is routes):
                break
            search = Search(fleet, routes, query)
            search.run(deadline)
        if search and query.purpose is Purpose.PREFETCH and not query.tenant:
            self._refill_early(search, query)
        return search

    def takes_over(self, after: Cause | None, done: int) -> bool:
        return True

    def parts(self, call: Call, keys: bytes) -> PartGroups:
        now, timeout_s = self._context.scheduler.now(), self._context.timeout_s
        left_s = min(call.deadline.at - now, timeout_s)
        purpose = Purpose.PUT if call.is_fill else Purpose.GET
        query = Query([call.contract], keys, purpose, messages.wait_within(left_s), call.tenant)
        if not keys or not (
            search := self.search(query, call.deadline.by(now + _SEARCH_SHARE * left_s))
        ):
            return
        holders = search.holders[0]
        if call.is_fill:
            placement = self._place(search, call, keys)
        else:
            holders = holders[: prefix_length(holders != NOBODY)]
            call.fell_short = search.fell_short
            if call.is_final:
                call.memory.end_at(call.start + len(holders))
        with contextlib.closing(
            self.fleet.part_groups(search.routes, keys, split(holders))
        ) as groups:
            for parts in groups:
                for part in parts if call.is_fill else ():
                    part.on_fault = functools.partial(
                        self._avoid, placement, part.place, part.on_fault
                    )
                yield parts

    def _place(self, search: Search, call: Call, keys: bytes) -> Placement:
        """Give a holder to each block that has none. A stored block's holder records its use."""
        routes, holders = search.routes, search.holders[0]
        if (placement := self._placement) is None or placement.routes is not routes:
            placement = self._placement = Placement(routes)
        is_new = (holders == NOBODY) & search.is_announced
        if not is_new.any():
            return placement
        if call.after is Cause.NOT_OWNER:  # A holder takes these keys' owner for no member.
            holders[is_new] = routes.keepers(keys)[0, is_new]
            return placement
        usable = placement.usable(self._context.scheduler.now())
        if not (usable := usable & self.fleet.may_hold(routes)).any():
            usable = self.fleet.may_hold(routes)
        edges = np.flatnonzero(np.diff(is_new, prepend=False, append=False)).tolist()
        for start, stop in itertools.islice(itertools.pairwise(edges), 0, None, 2):
            size_bytes = (stop - start) * call.contract.block_bytes
            parent = _parent(holders, call, keys, start)
            holders[start:stop] = placement.choose(usable, _key(keys, start), size_bytes, parent)
        return placement

    def _avoid(
        self, placement: Placement, place: int, on_fault: Callable[[Fault], None], fault: Fault
    ) -> None:
        if fault.cause in SHARD_TROUBLES:
            placement.avoid(place, self._context.scheduler.now())
        on_fault(fault)

    def _refill_early(self, search: Search, query: Query) -> None:
        """Have the members that found the prefix's blocks in the cold tier begin to read them."""
        count = prefix_length((search.holders != NOBODY).all(axis=0))
        for row in np.flatnonzero(search.is_cold[:, :count].any(axis=1)).tolist():
            keepers = np.where(search.is_cold[row], search.holders[row], NOBODY)[:count]
            self._ask_for_refill(search.routes, keepers, encode(query.contracts[row]), query)

    def _ask_for_refill(
        self, routes: Routes, keepers: Places, contract: bytes, query: Query
    ) -> None:
        with contextlib.closing(
            self.fleet.part_groups(routes, query.keys, split(keepers))
        ) as groups:
            for part in itertools.chain.from_iterable(groups):
                keys = part.keys[: messages.MAX_KEYS * KEY_BYTES]
                request = messages.Locate(
                    [contract], keys, part.epoch, Purpose.REFILL, query.wait_ms
                )
                with contextlib.suppress(Fault, Error):
                    if part.shard.is_member:
                        part.shard.session(None).control.ask(request, messages.Located)


def _key(keys: bytes, position: int) -> bytes:
    return keys[position * KEY_BYTES : (position + 1) * KEY_BYTES]


def _parent(holders: Places, call: Call, keys: bytes, position: int) -> tuple[int, int] | None:
    if not position or holders[position - 1] == NOBODY:
        return None
    name = encode(call.contract) + _key(keys, position - 1)
    return int(holders[position - 1]), zlib.crc32(name)
