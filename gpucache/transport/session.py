"""One connection to a shard with its data paths, and a lease taken on it. Any thread."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from gpucache.base.deadline import Deadline
from gpucache.cuda.device import Device
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import DataPath, Grant
from gpucache.transport.network import LanePath, SharedPath
from gpucache.transport.shared.attachment import Places, Unmappable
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
    lanes: LanePath
    attachment: SharedPath | None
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


@dataclass(frozen=True, slots=True)
class HeldLease:
    """A granted lease whose blocks are to be moved. Whoever asked for it commits or releases it.

    `is_last` is true when every other block of the call is in place, or was queued earlier by this
    thread.
    """

    session: Session
    grant: Grant
    deadline: Deadline
    is_last: bool

    @contextlib.contextmanager
    def mapped(self, device: Device | None) -> Iterator[Places | None]:
        """Yield the blocks' addresses, or None if they must travel by lane.

        The caller must copy all of the blocks, since all are counted when the `with` ends.
        """
        session, grant = self.session, self.grant
        with contextlib.ExitStack() as holding:
            places = None
            if session.attachment is not None and len(grant.segments):
                try:
                    held = session.attachment.places(grant, device, self.deadline)
                    places = holding.enter_context(held)
                except Unmappable as why:
                    if session.alive:  # On a dead session, no blocks travel by lane either.
                        session.recorder.log_once(str(why), f"some blocks travel over TCP: {why}")
            yield places
        if places is not None:
            counter = "shared_bytes_written" if grant.is_fill else "shared_bytes_read"
            session.recorder.add(**{counter: len(grant.positions) * grant.block_bytes})

    def move(self, memory: Spans) -> int:
        """Copy all the blocks to or from host memory, and return the length of the good prefix."""
        with self.mapped(None) as places:
            path: DataPath = places or self.session.lanes
            return path.move(self.grant, 0, memory, self.deadline)

    def move_by_lane(self, first: int, memory: Spans) -> int:
        return self.session.lanes.move(self.grant, first, memory, self.deadline)
