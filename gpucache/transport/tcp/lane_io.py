"""Sends and receives a lane's records on a blocking socket, in client and server alike.

The calls that move bytes block, so the server makes them on worker threads.

A record moves in steps, each of one cipher call and one socket call. A step must run very little
Python, because its thread returns from each call with cold caches and the other lanes wait for the
GIL meanwhile. All of a record's steps are therefore laid out before the first begins.
"""

import math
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

_IN_PLACE_FROM_BYTES = 256 << 10  # Smaller pieces are gathered first, to save calls.
_STEP_BYTES_PER_S_WAITED = 8e9
_WAITS_AVERAGED = 4
_TIMED_FROM_BYTES = 1 << 20  # A shorter call ends before another thread has taken the GIL.
_TIMEOUT_SLACK_S = 0.01  # A socket's timeout may be this much too long, which saves setting it.
_NO_SIGNAL, _WAIT_ALL = int(socket.MSG_NOSIGNAL), int(socket.MSG_WAITALL)


class _Step(NamedTuple):
    """A range of a transfer's bytes, with its plain buffers and those that cross the socket."""

    start: int
    stop: int
    plain: ByteViews
    wire: ByteViews
    is_timed: bool


class StepSizer:
    """Chooses how many bytes a step moves. Lanes on any threads may share one.

    After each call a lane waits for the GIL, for 5 ms while an engine runs Python. Steps grow until
    they take longer than those waits, and shrink to fit the CPU's cache when the waits end. There
    is no lock, since a lost update only changes a step's size.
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
        """Call `compute`, and count the time that this thread spends off the CPU as a wait."""
        began = time.perf_counter() - time.thread_time()
        compute(*buffers)
        waited_s = time.perf_counter() - time.thread_time() - began
        self._wait_s += (waited_s - self._wait_s) / _WAITS_AVERAGED


class Scratch:
    """Buffers for one step's plain and sealed bytes. One transfer at a time may use them.

    Their pages take memory only once a step has touched them.
    """

    def __init__(self, sizer: StepSizer) -> None:
        self.sizer = sizer
        memory = np.empty(2 * sizer.most_bytes, np.uint8)
        self.plain, self.sealed = memory.data[: sizer.most_bytes], memory.data[sizer.most_bytes :]
        self._address = memory.ctypes.data

    def spans(self, size_bytes: int) -> Spans:
        """The first `size_bytes` of `plain`."""
        return Spans.at(self._address, size_bytes)


class Lane:
    """One end of a lane: a socket, and a seal for each direction. One thread at a time may use it.

    Each method takes `left_s`, which returns how long the next socket call may take. It is asked
    again at least every `poll_s`, so that it can raise. After a Fault the stream may have stopped
    inside a record, so the owner must close the socket.
    """

    def __init__(
        self, sock: socket.socket, send_key: bytes, receive_key: bytes, poll_s: float = math.inf
    ) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.outgoing = Seal(send_key)
        self.incoming = Seal(receive_key)
        self._poll_s = poll_s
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
        """Send `source` as records. If the CPU cannot read it, `gather` copies it to `scratch`."""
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
        """Fill `target` from records. If this raises, `target` holds bytes that nobody may use."""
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
            timeout_s = min(left_s(), self._poll_s)
            try:
                if not 0 <= self._timeout_s - timeout_s < _TIMEOUT_SLACK_S:
                    self._set_timeout(timeout_s)
                if sending:
                    done = self.socket.sendmsg(buffers, (), _NO_SIGNAL)
                else:
                    done = self.socket.recvmsg_into(buffers, 0, _WAIT_ALL)[0]
            except BlockingIOError:
                if timeout_s == self._poll_s:
                    continue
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
        # These are the kernel's timeouts, since Python's would wake this thread for every packet.
        limit = struct.pack("ll", *divmod(int(timeout_s * 1e6) + 1, 1_000_000))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, limit)
        self._timeout_s = timeout_s


def _lay_out(
    spans: Spans, record_bytes: int, scratch: Scratch, seal: Seal, *, staged: bool
) -> Iterator[list[_Step]]:
    """Yield each record's steps. If `staged`, their plain bytes pass through the scratch."""
    views = deque(() if staged else (view_at(*piece) for piece in spans.pieces()))

    def step(start: int, stop: int) -> _Step:
        plain = [scratch.plain[: stop - start]] if staged else _take(views, stop - start)
        wire = [scratch.sealed[: stop - start]] if seal.encrypts else list(plain)
        is_timed = start % record_bytes == 0 and stop - start >= _TIMED_FROM_BYTES
        return _Step(start, stop, plain, wire, is_timed)

    records, step_bytes = _ranges(0, spans.size_bytes, record_bytes), scratch.sizer.step_bytes
    return ([step(*each) for each in _ranges(*record, step_bytes)] for record in records)


def _ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def _take(views: deque[memoryview], size_bytes: int) -> ByteViews:
    taken = []
    while size_bytes:
        if len(view := views.popleft()) > size_bytes:
            views.appendleft(view[size_bytes:])
        taken.append(view[:size_bytes])
        size_bytes -= len(taken[-1])
    return taken


def _is_scattered(spans: Spans) -> bool:
    return (len(spans.addresses) - 1) * _IN_PLACE_FROM_BYTES > spans.size_bytes
