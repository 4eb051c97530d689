"""Which other members this one can read from by RDMA, and the keys that it has of each."""

import functools
import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.base.threads import SYSTEM, ThreadPool
from gpucache.errors import Cause, Error, Fault
from gpucache.transport.addresses import Address
from gpucache.transport.control.requests import Requests
from gpucache.transport.rdma.process import NixlProcess
from gpucache.transport.rdma.regions import PROBE, PROBE_BYTES, Regions
from gpucache.transport.wire import messages as m

MAX_PAIRS = 4096
RETRY_PAUSE_S = (1.0, 300.0)  # the first and the longest, which doubles
_QUIET_S = 30.0  # A pair that has worked this long begins again with the first pause.
_PROBE_WAIT_SHARE = 0.25  # of the timeout; a first fetch waits this long for its pair's probe
_log = logging.getLogger("gpucache.server")


@dataclass(slots=True, eq=False)
class Link:
    """One reading process's connection to one agent of another member. Any thread may call.

    A failure raises a Fault, and forgets nothing.
    """

    process: NixlProcess
    agent: str
    probed: Future[None] = field(default_factory=Future)
    lacks_segments: bool = False  # Some blocks come by lanes, though others can be read.
    _keys: dict[int, m.MemoryKey] = field(default_factory=dict)  # those that the process has

    def keys(self, control: Requests, segments: list[int], by: Deadline) -> list[m.MemoryKey]:
        """A key with no metadata is that of a segment which its holder could not register."""
        wait_ms = m.wait_within(by.left_s())
        missing = [each for each in segments if each not in self._keys]
        asked = [control.ask(m.AskKey(each, wait_ms), m.MemoryKey) for each in missing]
        for segment, answer in zip(missing, asked, strict=True):
            if (key := by.wait(answer)).agent != self.agent:
                raise Fault(Cause.BUSY, "its NIXL process has restarted")
            if key.metadata:
                by.wait(self.process.learn(key.metadata))
            self._keys[segment] = key
        return [self._keys[each] for each in segments]


@dataclass(slots=True)
class _Pair:
    link: Link | None = None
    why_not: str | None = None  # set from a fall back to lanes until the next read that works
    pause_s: float = 0.0
    retry_at: float = 0.0


class Pairs:
    """What a member's `RdmaPath`s share, across their connections. Any thread may call.

    A pair is used only after a read of the other's probe page has worked, since giving up any other
    read costs the whole reading process. One that fails uses lanes, and is probed again later.
    """

    def __init__(
        self,
        process: Callable[[], NixlProcess | None],
        regions: Regions,
        threads: ThreadPool,
        timeout_s: float,
    ) -> None:
        self.regions = regions
        self.timeout_s = timeout_s
        self.received_bytes = 0
        self._process = process
        self._threads = threads
        self._lock = threading.RLock()
        self._pairs: dict[Address, _Pair] = {}  # the least recently used first

    def on_lanes(self) -> list[str]:
        """The members that were last read by lanes, each with the reason."""
        with self._lock:
            return [f"{at}: {each.why_not}" for at, each in self._pairs.items() if each.why_not]

    def link(self, control: Requests, agent: str, deadline: Deadline) -> Link | None:
        """None means that the blocks should come by lanes for now."""
        with self._lock:
            pair, process = self._pair(control.address), self._process()
            if not agent:
                self._note(control.address, "it does not offer RDMA", logging.INFO)
            if not agent or process is None or SYSTEM.now() < pair.retry_at:
                return None
            if (link := pair.link) is None or (link.process, link.agent) != (process, agent):
                link = Link(process, agent)
                self._threads.start(functools.partial(self._probe, control, link))
                pair.link = link
            wait_s = 0 if pair.why_not else _PROBE_WAIT_SHARE * self.timeout_s
        try:
            deadline.by(SYSTEM.now() + wait_s).wait(link.probed)
        except Fault:
            return None
        return link

    def is_current(self, address: Address, link: Link) -> bool:
        with self._lock:
            return self._pair(address).link is link and link.process.is_alive

    def note_read(self, address: Address, size_bytes: int) -> None:
        with self._lock:
            self.received_bytes += size_bytes
            pair = self._pair(address)
            if pair.why_not and pair.link and not pair.link.lacks_segments:
                _log.info("blocks from %s come by RDMA again", address)
                pair.why_not = None

    def note_lanes(self, address: Address, link: Link, why: str) -> None:
        """Some blocks cannot be read by RDMA, though the pair works."""
        with self._lock:
            link.lacks_segments = True
            self._note(address, why, logging.WARNING)

    def fail(self, address: Address, link: Link, why: object) -> None:
        with self._lock:
            # A link whose process was ended for another's sake is not to blame.
            pair, process = self._pair(address), link.process
            if pair.link is link and (process.is_alive or process.has_crashed):
                self._note(address, str(why), logging.WARNING)
                first_s, longest_s = RETRY_PAUSE_S
                if SYSTEM.now() > pair.retry_at + _QUIET_S:
                    pair.pause_s = 0
                pair.pause_s = min(max(2 * pair.pause_s, first_s), longest_s)
                pair.link, pair.retry_at = None, SYSTEM.now() + pair.pause_s

    def keep_only(self, addresses: Collection[Address]) -> None:
        """Forget the other members, and end the process if it is connected to one of them."""
        with self._lock:
            for address in self._pairs.keys() - addresses:
                if link := self._pairs.pop(address).link:
                    link.process.kill()

    def _probe(self, control: Requests, link: Link) -> None:
        by, process = Deadline.after(self.timeout_s), link.process
        try:
            (key,) = link.keys(control, [PROBE], by)
            run = [[by.wait(process.register(PROBE)).address, key.address, PROBE_BYTES]]
            by.wait(*process.read(link.agent, np.array(run), on_gpu=False))
            link.probed.set_result(None)
        except (Fault, Error) as why:
            self.fail(control.address, link, f"a first read failed: {why}")
            link.probed.set_exception(Fault(Cause.UNREACHABLE, str(why)))

    def _pair(self, address: Address) -> _Pair:
        pair = self._pairs[address] = self._pairs.pop(address, _Pair())
        if len(self._pairs) > MAX_PAIRS:
            del self._pairs[next(iter(self._pairs))]
        return pair

    def _note(self, address: Address, why: str, level: int) -> None:
        if not (pair := self._pair(address)).why_not:
            _log.log(level, "blocks from %s come by lanes, not by RDMA: %s", address, why)
        pair.why_not = why
