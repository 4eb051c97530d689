"""Sends one erasure to every shard. It blocks its caller's thread, and uses the pool's.

The shards apply it one by one, so each bars copies of the label until the call's deadline. An
erasure is therefore confirmed by then or never.
"""

import contextlib
import functools
import math
from dataclasses import dataclass, field

from gpucache.base.attributes import hash_label
from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from gpucache.routing.fleet import Fleet
from gpucache.routing.local import LocalServer
from gpucache.routing.owners import OneServer, ShardPart
from gpucache.routing.shard_connection import ClientContext
from gpucache.transport.wire import messages


@dataclass(slots=True)
class Erasure:
    """One erasure and its outcome. One thread calls it. Each fault is counted, and kept here."""

    context: ClientContext
    label: str
    tenant: str = ""  # An operator names one.
    blocks: int = 0  # that left memory
    faults: list[Fault] = field(default_factory=list)

    def run(self, owners: Fleet | OneServer, local: LocalServer | None) -> None:
        scheduler = self.context.scheduler
        deadline = self.context.deadline().by(scheduler.now() + messages.MAX_BAR_MS / 1000)
        for _ in range(2):
            self.faults = []
            if isinstance(owners, Fleet):
                self._tell_fleet(owners, deadline)
            else:
                self._tell_all(owners, deadline)
            if not any(fault.cause is Cause.STALE_EPOCH for fault in self.faults):
                break
        # The fleet comes first, or a get could copy a block to the local server again.
        if local is not None and not local.member_name:
            self._tell_all(local, deadline)

    def _tell_fleet(self, fleet: Fleet, deadline: Deadline) -> None:
        """A newer epoch may list a shard of which neither this client nor the others know yet."""
        fleet.await_refresh(deadline)
        epoch = fleet.epoch
        self._tell_all(fleet, deadline)
        try:
            if not self.faults and fleet.published_epoch(deadline) > epoch:
                raise Fault(Cause.STALE_EPOCH, "the fleet changed during an erasure")
        except Fault as fault:
            self.faults.append(fault.without_traceback())
            self.context.recorder.fault(fault)

    def _tell_all(self, owners: Fleet | OneServer, deadline: Deadline) -> None:
        token, told, epoch, size = self.context.scheduler.token(), 0, owners.epoch, owners.size
        is_local = isinstance(owners, LocalServer)
        with contextlib.closing(owners.all_shards()) as part_groups:
            for parts in part_groups:
                jobs = [functools.partial(self._tell, e, token, deadline, is_local) for e in parts]
                self.blocks += sum(self.context.pool.run(jobs))
                told += sum(part.epoch == epoch for part in parts)
        if told < max(1, size):
            cause = Cause.UNREACHABLE if owners.epoch == epoch else Cause.STALE_EPOCH
            self.faults.append(Fault(cause, "not every shard could be asked"))

    def _tell(self, part: ShardPart, token: bytes, deadline: Deadline, is_local: bool) -> int:
        count = 0
        try:
            session = part.shard.session(deadline)
            address, left_s = session.control.address, deadline.left_s()
            if is_local and part.shard.is_member:  # It was told with its fleet.
                return 0
            if messages.LIFETIMES not in session.welcome.features:
                raise Fault(Cause.UNSUPPORTED, f"{address} is too old to erase; upgrade it")
            label = hash_label(self.tenant or session.welcome.tenant, self.label)
            bar_ms = min(math.ceil(1000 * left_s), messages.MAX_BAR_MS)
            terms = (self.tenant, part.epoch, messages.wait_within(left_s), bar_ms)
            request = messages.Erase(label, token, *terms)
            reply = deadline.wait(session.control.ask(request, messages.Counted))
            count = reply.count
            if reply.cause is not None:
                raise Fault(reply.cause, f"the cold tier of {address} did not confirm an erasure")
            deadline.left_s()
        except Fault as fault:
            self.faults.append(fault.without_traceback())
            part.on_fault(fault)
        return count
