"""Turns one lane request's payload into records, and back. The caller supplies the socket calls.

A payload can pause at any byte and go on later, on another thread and with another scratch. So a
server spends neither on a lane while it waits for a slow client.
"""

from collections import deque
from collections.abc import Callable

from gpucache.memory.spans import Spans
from gpucache.transport.tcp.steps import Scratch, Step, is_scattered, lay_out, take
from gpucache.transport.wire.records import TAG_BYTES, ByteViews, Record, Seal

Pump = Callable[[ByteViews], bool]
"""Moves bytes through the socket, and takes them off the list. It returns whether to go on, which
it may do only if the list is empty."""

_RESENT_BYTES = 256 << 10  # A socket that has been full probably takes little at a time.


class Sender:
    """A payload on its way out. One thread at a time may call it, and none after it has raised.

    The source must not change until the last byte has gone. If the CPU cannot read it, `gather`
    copies it to the scratch. `before` is sent first, as it is.
    """

    def __init__(
        self,
        source: Spans,
        record_bytes: int,
        seal: Seal,
        gather: Callable[[Spans, Spans], None] | None = None,
        before: bytes = b"",
    ) -> None:
        self._source = source
        self._record_bytes = record_bytes
        self._seal = seal
        self._gather = gather or (Spans.copy_to if is_scattered(source) else None)
        self._record: Record | None = None
        # The bytes between these two have been sealed, but the socket did not take them.
        self._sent_bytes = self._sealed_bytes = 0
        self._tail = before  # This follows them, and is most often what is left of a tag.

    @property
    def is_done(self) -> bool:
        return self._sent_bytes == self._source.size_bytes and not self._tail

    def advance(self, scratch: Scratch, pump: Pump) -> None:
        """Send until the payload has gone or `pump` says to pause."""
        going = self._send_leftovers(scratch, pump)
        while going and not self.is_done:
            going = self._send_record(scratch, pump)

    def _send_record(self, scratch: Scratch, pump: Pump) -> bool:
        source, gather, first = self._source, self._gather, self._sealed_bytes
        if self._record is None or not first % self._record_bytes:
            self._record = self._seal.begin(sending=True)
        record, tag = self._record, b""
        end = min(first - first % self._record_bytes + self._record_bytes, source.size_bytes)
        steps = lay_out(
            source, first, end, scratch, encrypts=self._seal.encrypts, staged=bool(gather)
        )
        for start, stop, plain, wire, is_timed in steps:
            if gather:
                gather(source.window(start, stop), scratch.spans(stop - start))
            if is_timed:
                scratch.sizer.timed(record.update, plain, scratch.sealed)
            else:
                record.update(plain, scratch.sealed)
            if stop == end:
                wire.append(memoryview(tag := record.tag()))
            if not pump(wire):
                self._tail = bytes(wire.pop()) if tag and wire else b""
                self._sent_bytes, self._sealed_bytes = stop - sum(map(len, wire)), stop
                return False
        self._sent_bytes = self._sealed_bytes = end
        return True

    def _send_leftovers(self, scratch: Scratch, pump: Pump) -> bool:
        """The scratch that held these bytes has gone to another lane, so they are made again."""
        going, most_bytes = True, min(_RESENT_BYTES, len(scratch.plain))
        while going and self._record and (start := self._sent_bytes) < self._sealed_bytes:
            size = min(self._sealed_bytes - start, most_bytes)
            gather = self._gather or Spans.copy_to
            gather(self._source.window(start, start + size), scratch.spans(size))
            offset = start % self._record_bytes
            wire = [self._record.repeat(offset, scratch.plain[:size], scratch.sealed)]
            going = pump(wire)
            self._sent_bytes += size - sum(map(len, wire))
        if going and self._tail:
            going = pump(wire := [memoryview(self._tail)])
            self._tail = b"".join(wire)
        return going


class Receiver:
    """A payload on its way in. One thread at a time may call it, and none after it has raised.

    Whatever happens, the target's first `checked_bytes` are good, and nobody may use the rest.
    """

    def __init__(self, target: Spans, record_bytes: int, seal: Seal) -> None:
        self.checked_bytes = 0
        self._target = target
        self._record_bytes = record_bytes
        self._seal = seal
        self._staged = is_scattered(target)
        self._record: Record | None = None
        self._received_bytes = 0
        self._tag = self._tag_left = memoryview(bytearray(TAG_BYTES))

    @property
    def is_done(self) -> bool:
        return self.checked_bytes == self._target.size_bytes

    def advance(self, scratch: Scratch, pump: Pump) -> None:
        """Receive until the payload has arrived or `pump` says to pause."""
        while not self.is_done and self._receive_record(scratch, pump):
            pass

    def _receive_record(self, scratch: Scratch, pump: Pump) -> bool:
        if self._record is None:
            self._record, self._tag_left = self._seal.begin(sending=False), self._tag
        record, target, staged = self._record, self._target, self._staged
        first = self._received_bytes
        end = min(self.checked_bytes + self._record_bytes, target.size_bytes)
        steps = [Step(end, end, [], [], False)]
        if first < end:
            steps = lay_out(
                target, first, end, scratch, encrypts=self._seal.encrypts, staged=staged
            )
        steps[-1].wire.append(self._tag_left)
        for start, step_stop, room, wire, is_timed in steps:
            stop, plain = step_stop, room
            if not (going := pump(wire)):
                if stop == end:
                    self._tag_left = wire.pop() if wire else self._tag[:0]
                stop -= sum(map(len, wire))
                plain = take(deque(plain), stop - start)
            if is_timed:
                scratch.sizer.timed(record.update, plain, scratch.sealed)
            else:
                record.update(plain, scratch.sealed)
            if staged and start < stop:
                scratch.spans(stop - start).copy_to(target.window(start, stop))
            if not going:
                break
        self._received_bytes = stop
        if going or not self._tag_left:
            record.check(bytes(self._tag))
            self._record, self.checked_bytes = None, end
        return going
