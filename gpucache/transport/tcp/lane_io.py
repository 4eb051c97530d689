"""A lane's wire: sealed records on a blocking socket. One thread at a time, never trio's.

Both ends know each record's length from the request, so a record is its bytes and a tag. Each end
works through a record in steps of its own choosing.

A step must run very little Python. Its thread comes back from each call with cold caches, and the
other lanes wait for the GIL meanwhile; so a record's steps are all laid out before the first.
"""

import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpucache.base.deadline import timed_out
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans, view_at
from gpucache.transport.wire.records import TAG_BYTES, ByteViews, Seal

_IN_PLACE_FROM_BYTES = 256 << 10  # smaller pieces are gathered, to save calls
_STEP_BYTES_PER_S_WAITED = 8e9
_WAITS_AVERAGED = 4
_TIMED_FROM_BYTES = 1 << 20
_TIMEOUT_SLACK_S = 0.01  # by which a socket's timeout may be out of date
_NO_SIGNAL, _WAIT_ALL = int(socket.MSG_NOSIGNAL), int(socket.MSG_WAITALL)


class _Step(NamedTuple):
    start: int
    stop: int
    plain: ByteViews
    wire: ByteViews
    is_timed: bool


class StepSizer:
    """How long a step is. Any thread.

    After each call a lane waits for the GIL, for 5 ms while an engine runs Python. So steps grow
    until they outlast those waits, and shrink back into the cache when the waits end.
    """

    def __init__(self, least_bytes: int, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._least_bytes = least_bytes
        self._wait_s = 0.0

    @property
    def step_bytes(self) -> int:
        steps = max(1, int(self._wait_s * _STEP_BYTES_PER_S_WAITED / self._least_bytes))
        return min(steps * self._least_bytes, self.most_bytes)

    def timed(self, compute: Callable[[ByteViews, memoryview], None], *buffers: Any) -> None:
        """What time passes off the CPU is a wait. A short call is over before the GIL is taken."""
        began = time.perf_counter() - time.thread_time()
        compute(*buffers)
        waited_s = time.perf_counter() - time.thread_time() - began
        self._wait_s += (waited_s - self._wait_s) / _WAITS_AVERAGED


class Scratch:
    """Room for one step in the clear and one sealed. What no step has used takes no memory."""

    def __init__(self, sizer: StepSizer) -> None:
        self.sizer = sizer
        memory = np.empty(2 * sizer.most_bytes, np.uint8)
        self.plain, self.sealed = memory.data[: sizer.most_bytes], memory.data[sizer.most_bytes :]
        self._address = memory.ctypes.data

    def spans(self, size_bytes: int) -> Spans:
        """The start of `plain`."""
        return Spans.at(self._address, size_bytes)


class Lane:
    """`left_s` gives the time that the next socket call may take. After a Fault, only close it."""

    def __init__(self, sock: socket.socket, send_key: bytes, receive_key: bytes) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.outgoing = Seal(send_key)
        self.incoming = Seal(receive_key)
        self._timeout_s = 0.0

    def send_small(self, plain: bytes, left_s: Callable[[], float]) -> None:
        self._pump([memoryview(self.outgoing.close_small(plain))], left_s, sending=True)

    def receive_small(self, size_bytes: int, left_s: Callable[[], float]) -> bytes:
        record = bytearray(size_bytes + TAG_BYTES)
        self._pump([memoryview(record)], left_s, sending=False)
        return self.incoming.open_small(bytes(record))

    def send(
        self,
        source: Spans,
        record_bytes: int,
        scratch: Scratch,
        left_s: Callable[[], float],
        gather: Callable[[Spans, Spans], None] | None = None,
    ) -> None:
        """`gather` copies a source that the CPU cannot read into the scratch."""
        gather = gather or (Spans.copy_to if _is_scattered(source) else None)
        for steps in _lay_out(source, record_bytes, scratch, self.outgoing, staged=bool(gather)):
            record = self.outgoing.begin(sending=True)
            for start, stop, plain, wire, is_timed in steps:
                if gather:
                    gather(source.window(start, stop), scratch.spans(stop - start))
                if is_timed:
                    scratch.sizer.timed(record.update, plain, scratch.sealed)
                else:
                    record.update(plain, scratch.sealed)
                if stop == steps[-1].stop:
                    wire.append(memoryview(record.tag()))
                self._pump(wire, left_s, sending=True)

    def receive(
        self, target: Spans, record_bytes: int, scratch: Scratch, left_s: Callable[[], float]
    ) -> None:
        """If this raises, `target` holds bytes that nobody may use."""
        staged = _is_scattered(target)
        for steps in _lay_out(target, record_bytes, scratch, self.incoming, staged=staged):
            record, tag = self.incoming.begin(sending=False), memoryview(bytearray(TAG_BYTES))
            steps[-1].wire.append(tag)
            for start, stop, plain, wire, is_timed in steps:
                self._pump(wire, left_s, sending=False)
                if is_timed:
                    scratch.sizer.timed(record.update, plain, scratch.sealed)
                else:
                    record.update(plain, scratch.sealed)
                if staged:
                    scratch.spans(stop - start).copy_to(target.window(start, stop))
            record.check(bytes(tag))

    def _pump(self, buffers: ByteViews, left_s: Callable[[], float], *, sending: bool) -> None:
        while buffers:
            try:
                if not 0 <= self._timeout_s - (timeout_s := left_s()) < _TIMEOUT_SLACK_S:
                    self._set_timeout(timeout_s)
                if sending:
                    done = self.socket.sendmsg(buffers, (), _NO_SIGNAL)
                else:
                    done = self.socket.recvmsg_into(buffers, 0, _WAIT_ALL)[0]
            except BlockingIOError:
                raise timed_out() from None
            except OSError as error:
                raise Fault(Cause.UNREACHABLE, f"a lane broke: {error.strerror}") from None
            if not done:
                raise Fault(Cause.UNREACHABLE, "a lane was closed by its other end")
            while buffers and done >= len(buffers[0]):
                done -= len(buffers.pop(0))
            if done:
                buffers[0] = buffers[0][done:]

    def _set_timeout(self, timeout_s: float) -> None:
        # The kernel's own timeouts, since Python's would wake this thread for every packet.
        limit = struct.pack("ll", *divmod(int(timeout_s * 1e6) + 1, 1_000_000))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, limit)
        self._timeout_s = timeout_s


def _lay_out(
    run: Spans, record_bytes: int, scratch: Scratch, seal: Seal, *, staged: bool
) -> Iterator[list[_Step]]:
    """Each record's steps. Those that are `staged` have their plain bytes in the scratch."""
    views = deque(() if staged else (view_at(*piece) for piece in run.pieces()))

    def step(start: int, stop: int) -> _Step:
        plain = [scratch.plain[: stop - start]] if staged else _take(views, stop - start)
        wire = [scratch.sealed[: stop - start]] if seal.encrypts else list(plain)
        is_timed = start % record_bytes == 0 and stop - start >= _TIMED_FROM_BYTES
        return _Step(start, stop, plain, wire, is_timed)

    records, step_bytes = _stretches(0, run.size_bytes, record_bytes), scratch.sizer.step_bytes
    return ([step(*each) for each in _stretches(*record, step_bytes)] for record in records)


def _stretches(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + most, stop)) for at in range(start, stop, most))


def _take(views: deque[memoryview], size_bytes: int) -> ByteViews:
    taken = []
    while size_bytes:
        if len(view := views.popleft()) > size_bytes:
            views.appendleft(view[size_bytes:])
        taken.append(view[:size_bytes])
        size_bytes -= len(taken[-1])
    return taken


def _is_scattered(run: Spans) -> bool:
    return (len(run.addresses) - 1) * _IN_PLACE_FROM_BYTES > run.size_bytes
