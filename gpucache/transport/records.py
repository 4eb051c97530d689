"""A lane's wire: sealed records on a blocking socket. One thread at a time, never trio's.

Both ends know each record's length from the request, so a record is its bytes and a tag.
"""

import hmac
import socket
import struct
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.transport.deadline import timed_out

TAG_BYTES = 16
MAX_RECORD_BYTES = 2 << 20
MIN_RECORD_BYTES = 4 << 10
LANE_MAGIC = b"GPCL"
OPENING = struct.Struct("<4sH16s")  # magic, wire version, ticket
REQUEST = struct.Struct("<BQIII")  # Op, lease, first block, blocks, bytes a record


class Op(IntEnum):
    READ = 1
    WRITE = 2


class Answer(IntEnum):
    OK = 0
    LEASE_LOST = 1
    REFUSED = 2


class Scratch:
    """Room for one record in the clear and one sealed."""

    SIZE_BYTES = 2 * MAX_RECORD_BYTES + TAG_BYTES

    def __init__(self) -> None:
        self._memory = np.empty(self.SIZE_BYTES, np.uint8)
        self.address = self._memory.ctypes.data
        self.plain = self._memory.data[:MAX_RECORD_BYTES]
        self.sealed = self._memory.data[MAX_RECORD_BYTES:]


class Seal:
    """One direction of one lane. With no key, a record carries a checksum instead."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key) if key else None
        self._count = 0

    def close(self, plain: memoryview, scratch: memoryview) -> list[memoryview]:
        """The buffers to send for the next record."""
        if self._cipher is None:
            return [plain, memoryview(self._checksum(plain))]
        sealed = scratch[: len(plain) + TAG_BYTES]
        self._cipher.encrypt_into(self._nonce(), plain, None, sealed)
        return [sealed]

    def landing(self, plain: memoryview, scratch: memoryview) -> list[memoryview]:
        """The buffers to receive the next record in, ahead of `open`."""
        if self._cipher is None:
            return [plain, scratch[:TAG_BYTES]]
        return [scratch[: len(plain) + TAG_BYTES]]

    def open(self, plain: memoryview, scratch: memoryview) -> None:
        """If this raises, `plain` holds bytes that nobody may use."""
        try:
            if self._cipher is not None:
                sealed = scratch[: len(plain) + TAG_BYTES]
                self._cipher.decrypt_into(self._nonce(), sealed, None, plain)
            elif not hmac.compare_digest(self._checksum(plain), scratch[:TAG_BYTES]):
                raise InvalidTag
        except InvalidTag:
            raise Fault(Cause.CORRUPT, "a lane record was altered or replayed") from None

    def close_small(self, plain: bytes) -> bytes:
        return b"".join(
            self.close(memoryview(plain), memoryview(bytearray(len(plain) + TAG_BYTES)))
        )

    def open_small(self, record: bytes) -> bytes:
        plain = bytearray(record[:-TAG_BYTES])
        self.open(memoryview(plain), memoryview(record if self._cipher else record[-TAG_BYTES:]))
        return bytes(plain)

    def _nonce(self) -> bytes:
        self._count += 1
        return (self._count - 1).to_bytes(12, "little")

    def _checksum(self, plain: memoryview) -> bytes:
        self._count += 1
        return xxhash.xxh3_128_digest(plain, self._count - 1)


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
        for record in _records(source, record_bytes):
            plain = None if gather else record.view()
            if plain is None:
                (gather or Spans.copy_to)(record, Spans.at(scratch.address, record.size_bytes))
                plain = scratch.plain[: record.size_bytes]
            self._pump(self.outgoing.close(plain, scratch.sealed), left_s, sending=True)

    def receive(
        self, target: Spans, record_bytes: int, scratch: Scratch, left_s: Callable[[], float]
    ) -> None:
        for record in _records(target, record_bytes):
            direct = record.view()
            plain = direct or scratch.plain[: record.size_bytes]
            self._pump(self.incoming.landing(plain, scratch.sealed), left_s, sending=False)
            self.incoming.open(plain, scratch.sealed)
            if direct is None:
                Spans.at(scratch.address, record.size_bytes).copy_to(record)

    def _pump(
        self, buffers: list[memoryview], left_s: Callable[[], float], *, sending: bool
    ) -> None:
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


def _records(run: Spans, record_bytes: int) -> Iterator[Spans]:
    for start in range(0, run.size_bytes, record_bytes):
        yield run.window(start, min(start + record_bytes, run.size_bytes))
