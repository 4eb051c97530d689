"""Decides when a fleet's members change. No I/O. The controller's thread."""

from collections.abc import Mapping

from gpucache.membership.snapshot import Member, Snapshot


class MembershipPolicy:
    """Remembers since when each member has been absent. Only the controller's thread calls it.

    A member may be absent for `grace_s` with no new epoch, which lets it restart. The times are not
    stored, so a controller that restarts gives every absent member the whole grace again.
    """

    def __init__(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._absent_since: dict[str, float] = {}

    def next_members(
        self, current: Snapshot | None, present: Mapping[str, str], now: float
    ) -> list[Member] | None:
        """Take the addresses of the running servers by name. None says that nothing is to change.

        A change leaves out every absent member, even one within its grace, since the fence would
        fail at it. That member restarts with empty memory in any case, and then joins again.
        """
        listed = {each.name: each for each in (current.shards if current else ())}
        self._absent_since = {
            name: self._absent_since.get(name, now) for name in listed if name not in present
        }
        members = [
            Member(name, address, listed[name].weight if name in listed else 1)
            for name, address in present.items()
        ]
        has_news = any(each != listed.get(each.name) for each in members)
        is_overdue = any(now - since >= self._grace_s for since in self._absent_since.values())
        return members if members and (has_news or is_overdue) else None
