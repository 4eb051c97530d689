"""A ticket for one process's own GPU memory, as bytes or as a sealed memfd. Any thread may call.

A ticket holds no GPU memory itself. Its form is one frame, whose header carries the version.
"""

import os
from typing import Annotated

from msgspec import Meta

from gpucache.base import linux
from gpucache.errors import Fault, InvalidArgument
from gpucache.transport.wire import frames
from gpucache.transport.wire.messages import Message, Number, Token

_MAX_BYTES = 1024
_SEALS = linux.SEAL_WRITE | linux.SEAL_SHRINK | linux.SEAL_GROW | linux.SEAL_SEAL


class Ticket(Message, frozen=True):
    """Names an allocation and its creator.

    The importer shows `secret` to the creator, and the creator answers with `proof`.
    """

    creator: Annotated[bytes, Meta(min_length=2, max_length=107)]  # This is its socket's name.
    secret: Token
    proof: Token
    allocation: Token
    size_bytes: Number
    gpu: Token

    def as_bytes(self) -> bytes:
        return frames.pack(0, self)

    def as_fd(self) -> int:
        fd = linux.memfd("vmm-ticket")
        try:
            os.write(fd, self.as_bytes())
            linux.seal(fd, _SEALS)
        except OSError:
            os.close(fd)
            raise
        return fd


def number_of(allocation: bytes) -> int:
    """Return the allocation's number in messages, in the field that a server uses for a segment."""
    return int.from_bytes(allocation[:8]) >> 1


def read(given: object) -> Ticket:
    reader = frames.FrameReader(Ticket, _MAX_BYTES)
    if isinstance(given, bytes | bytearray | memoryview):
        reader.feed(bytes(given[: 2 * _MAX_BYTES]))
    elif isinstance(given, int):
        reader.feed(_sealed_bytes(given))
    else:
        raise InvalidArgument(f"a ticket is bytes or an FD, not {type(given).__name__}")
    try:
        frame = reader.next_frame()
    except Fault as fault:
        raise InvalidArgument(f"this is not a ticket from Buffer.ticket(): {fault}") from None
    if frame is None or reader.mid_frame or not frame.message.creator.startswith(b"\0gpucache-"):
        raise InvalidArgument("this is not one whole ticket from Buffer.ticket()")
    ticket: Ticket = frame.message
    return ticket


def _sealed_bytes(fd: int) -> bytes:
    try:
        if linux.is_sealed(fd, _SEALS):
            return os.pread(fd, 2 * _MAX_BYTES, 0)
    except (OSError, ValueError, OverflowError):
        pass
    raise InvalidArgument(f"FD {fd} is not from Buffer.ticket_fd(); for a raw FD, use import_fd")
