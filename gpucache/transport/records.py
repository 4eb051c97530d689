"""A lane's wire: sealed records on a blocking socket. One thread at a time, never trio's.

Both ends know each record's length from the request, so a record is its bytes and a tag. Each end
works through a record in steps of its own choosing.
"""

import contextlib
import hmac
import socket
import struct
import time
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans, view_at
from gpucache.transport.deadline import timed_out

TAG_BYTES = 16
MAX_RECORD_BYTES = 64 << 20
MIN_RECORD_BYTES = 4 << 10
STEP_BYTES = 1 << 20  # stays in a core's cache between the cipher and the socket
LANE_MAGIC = b"GPCL"
OPENING = struct.Struct("<4sH16s")  # magic, wire version, ticket
REQUEST = struct.Struct("<BQIII")  # Op, lease, first block, blocks, bytes a record
_IN_PLACE_FROM_BYTES = 256 << 10  # smaller pieces are gathered, to save calls
_CIPHER_BYTES_PER_S = 4e9
_WAITS_AVERAGED = 8

Buffers = list[memoryview]


class Op(IntEnum):
    READ = 1
    WRITE = 2


class Answer(IntEnum):
    OK = 0
    LEASE_LOST = 1
    REFUSED = 2


class Pace:
    """How long a step is. Any thread.

    After each call a lane waits for the GIL, for 5 ms while an engine runs Python. So steps grow
    until they last as long as those waits, and shrink back into the cache when the waits end.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._wait_s = 0.0

    @property
    def step_bytes(self) -> int:
        steps = max(1, int(self._wait_s * _CIPHER_BYTES_PER_S / STEP_BYTES))
        return min(steps * STEP_BYTES, self.most_bytes)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Whatever time passes in here off the CPU was spent waiting."""
        began = time.perf_counter() - time.thread_time()
        yield
        waited_s = time.perf_counter() - time.thread_time() - began
        self._wait_s += (waited_s - self._wait_s) / _WAITS_AVERAGED


class Scratch:
    """Room for one step in the clear and one sealed. What no step has used takes no memory."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._memory = np.empty(2 * pace.most_bytes, np.uint8)
        self.sealed = self._memory.data[pace.most_bytes :]

    def plain(self, size_bytes: int) -> Spans:
        return Spans.at(self._memory.ctypes.data, size_bytes)


class _Encrypted:
    """One record under AES-256-GCM, a step at a time."""

    def __init__(self, key: bytes, nonce: bytes, *, sending: bool) -> None:
        cipher = Cipher(algorithms.AES(key), modes.GCM(nonce))
        self._context = cipher.encryptor() if sending else cipher.decryptor()
        self._sending = sending

    def on_wire(self, plain: Buffers, sealed: memoryview) -> Buffers:
        return [sealed[: sum(map(len, plain))]]

    def update(self, plain: Buffers, sealed: memoryview) -> None:
        for piece in plain:
            source, target = (piece, sealed) if self._sending else (sealed[: len(piece)], piece)
            sealed = sealed[self._context.update_into(source, target) :]

    def tag(self) -> bytes:
        self._context.finalize()
        return self._context.tag  # type: ignore[union-attr]

    def check(self, tag: bytes) -> None:
        self._context.finalize_with_tag(tag)  # type: ignore[union-attr]


class _Checksummed:
    """One record in the clear, a step at a time."""

    def __init__(self, count: int) -> None:
        self._hash = xxhash.xxh3_128(seed=count)

    def on_wire(self, plain: Buffers, sealed: memoryview) -> Buffers:
        return list(plain)

    def update(self, plain: Buffers, sealed: memoryview) -> None:
        for piece in plain:
            self._hash.update(piece)

    def tag(self) -> bytes:
        return self._hash.digest()

    def check(self, tag: bytes) -> None:
        if not hmac.compare_digest(self.tag(), tag):
            raise InvalidTag


class Seal:
    """One direction of one lane. With no key, a record carries a checksum instead."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._at_once = AESGCM(key) if key else None
        self._count = -1

    def begin(self, *, sending: bool) -> _Encrypted | _Checksummed:
        """The next record."""
        nonce = self._next_nonce()
        if self._key:
            return _Encrypted(self._key, nonce, sending=sending)
        return _Checksummed(self._count)

    def close_small(self, plain: bytes) -> bytes:
        nonce = self._next_nonce()
        if self._at_once:
            return self._at_once.encrypt(nonce, plain, None)
        return plain + xxhash.xxh3_128_digest(plain, self._count)

    def open_small(self, record: bytes) -> bytes:
        with _checking():
            if self._at_once:
                return self._at_once.decrypt(self._next_nonce(), record, None)
            if not hmac.compare_digest(self.close_small(plain := record[:-TAG_BYTES]), record):
                raise InvalidTag
            return plain

    def _next_nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(12, "little")


class Lane:
    """`left_s` gives the time that the next socket call may take. After a Fault, only close it."""

    def __init__(self, sock: socket.socket, send_key: bytes, receive_key: bytes) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.outgoing = Seal(send_key)
        self.incoming = Seal(receive_key)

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
        for steps in _records(source, record_bytes, scratch.pace):
            record = self.outgoing.begin(sending=True)
            for step, is_last in steps:
                near = scratch.plain(step.size_bytes) if gather or _is_scattered(step) else step
                if near is not step:
                    (gather or Spans.copy_to)(step, near)
                plain = _buffers(near)
                with scratch.pace.computing():
                    record.update(plain, scratch.sealed)
                tag = [memoryview(record.tag())] if is_last else []
                self._pump(record.on_wire(plain, scratch.sealed) + tag, left_s, sending=True)

    def receive(
        self, target: Spans, record_bytes: int, scratch: Scratch, left_s: Callable[[], float]
    ) -> None:
        """If this raises, `target` holds bytes that nobody may use."""
        for steps in _records(target, record_bytes, scratch.pace):
            record, tag = self.incoming.begin(sending=False), memoryview(bytearray(TAG_BYTES))
            for step, is_last in steps:
                near = scratch.plain(step.size_bytes) if _is_scattered(step) else step
                plain = _buffers(near)
                landing = record.on_wire(plain, scratch.sealed) + ([tag] if is_last else [])
                self._pump(landing, left_s, sending=False)
                with scratch.pace.computing():
                    record.update(plain, scratch.sealed)
                if near is not step:
                    near.copy_to(step)
            with _checking():
                record.check(bytes(tag))

    def _pump(self, buffers: Buffers, left_s: Callable[[], float], *, sending: bool) -> None:
        # The kernel's own timeouts, since Python's would wake this thread for every packet.
        option = socket.SO_SNDTIMEO if sending else socket.SO_RCVTIMEO
        while buffers:
            limit = struct.pack("ll", *divmod(int(left_s() * 1e6) + 1, 1_000_000))
            try:
                self.socket.setsockopt(socket.SOL_SOCKET, option, limit)
                if sending:
                    done = self.socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL)
                else:
                    done = self.socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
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


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except InvalidTag:
        raise Fault(Cause.CORRUPT, "a lane record was altered or replayed") from None


def _records(run: Spans, record_bytes: int, pace: Pace) -> Iterator[Iterator[tuple[Spans, bool]]]:
    """Each record's steps, and for each step whether it is the record's last."""

    def steps(start: int, end: int) -> Iterator[tuple[Spans, bool]]:
        while start < end:
            stop = min(start + pace.step_bytes, end)
            yield run.window(start, stop), stop == end
            start = stop

    for start in range(0, run.size_bytes, record_bytes):
        yield steps(start, min(start + record_bytes, run.size_bytes))


def _is_scattered(step: Spans) -> bool:
    return (len(step.addresses) - 1) * _IN_PLACE_FROM_BYTES > step.size_bytes


def _buffers(step: Spans) -> Buffers:
    bounds = step.bounds.tolist()
    pieces = zip(step.addresses.tolist(), bounds, bounds[1:], strict=False)
    return [view_at(address, stop - start) for address, start, stop in pieces]
