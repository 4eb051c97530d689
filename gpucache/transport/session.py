"""One connection to a shard, with its data paths. Any thread."""

import contextlib
from dataclasses import dataclass

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import Copy, DataPath, Grant, Memory, Unmappable
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire.messages import Welcome


@dataclass(frozen=True, slots=True)
class Session:
    """A control connection that the server has welcomed, and the data paths that go with it.

    Once the connection is lost, the session stays dead and a new one is made. The new one may take
    over `client_id` and `attachment`. `attachment` is None where blocks must travel by lane.
    """

    control: Requests
    client_id: bytes
    welcome: Welcome
    lanes: DataPath
    attachment: DataPath | None
    recorder: StatsRecorder

    @property
    def alive(self) -> bool:
        return self.control.lost is None

    def continues(self, earlier: "Session") -> bool:
        """Whether this reaches the same server process as `earlier`, under the same client id."""
        same_server = self.welcome.generation == earlier.welcome.generation
        return same_server and self.client_id == earlier.client_id

    def lost_to(self, cause: Cause) -> Fault | None:
        """The fault that ended the connection, if it has this cause."""
        why = self.control.lost
        return why if isinstance(why, Fault) and why.cause is cause else None

    def start(self, grants: list[Grant], memory: Memory, deadline: Deadline) -> Copy:
        """Start to move one lease's blocks, up to the first that does not move."""
        with contextlib.ExitStack() as ending:
            count = 0
            for grant in grants:
                copy = self._start(grant, memory, deadline)
                ending.callback(copy.wait)
                count += copy.count
                if copy.count < len(grant.positions):
                    break
            return Copy(count, ending.pop_all())

    def _start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        if self.attachment is not None and len(grant.segments):
            try:
                return self.attachment.start(grant, memory, deadline)
            except Unmappable as why:
                if self.alive:  # On a dead session, no blocks travel by lane either.
                    self.recorder.log_once(str(why), f"some blocks travel over TCP: {why}")
        return self.lanes.start(grant, memory, deadline)
