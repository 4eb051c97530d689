"""One live connection to a shard with its data paths, and a lease taken on it. Any thread."""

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
        """Whether the server is the same process, and knows us by the same name."""
        same_server = self.welcome.generation == earlier.welcome.generation
        return same_server and self.client_id == earlier.client_id

    def lost_to(self, cause: Cause) -> Fault | None:
        why = self.control.lost
        return why if isinstance(why, Fault) and why.cause is cause else None


@dataclass(frozen=True, slots=True)
class HeldLease:
    session: Session
    grant: Grant
    deadline: Deadline
    is_last: bool  # every other block of its call is in place, or was queued before by this thread

    @contextlib.contextmanager
    def mapped(self, device: Device | None) -> Iterator[Places | None]:
        """The blocks' addresses, for the caller to copy them all; None if they must go by lane."""
        session, grant = self.session, self.grant
        with contextlib.ExitStack() as holding:
            places = None
            if session.attachment is not None and len(grant.segments):
                try:
                    held = session.attachment.places(grant, device, self.deadline)
                    places = holding.enter_context(held)
                except Unmappable as why:
                    if session.alive:  # or else nothing will travel
                        session.recorder.log_once(str(why), f"some blocks travel over TCP: {why}")
            yield places
        if places is not None:
            way = "shared_bytes_written" if grant.is_fill else "shared_bytes_read"
            session.recorder.add(**{way: len(grant.positions) * grant.block_bytes})

    def move(self, memory: Spans) -> int:
        """Copy all its blocks to or from host memory, by the better path. Returns the good ones."""
        with self.mapped(None) as places:
            path: DataPath = places or self.session.lanes
            return path.move(self.grant, 0, memory, self.deadline)

    def move_by_lane(self, first: int, memory: Spans) -> int:
        return self.session.lanes.move(self.grant, first, memory, self.deadline)
