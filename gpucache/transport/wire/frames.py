"""Frames: a fixed header followed by a message. No I/O."""

import struct
from dataclasses import dataclass
from typing import Any

from gpucache.errors import Cause, Fault
from gpucache.transport.wire import messages

WIRE_VERSION = 1
MAX_BODY_BYTES = 2 << 20
HEADER = struct.Struct("<4sHQI")  # magic, version, request id, length of the body
_MAGIC = b"GPCC"


class OtherVersion(Fault):
    """The peer speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        detail = f"wire versions {version} and {WIRE_VERSION} met; upgrade the older side"
        super().__init__(Cause.INVALID, detail)


@dataclass(frozen=True, slots=True)
class Frame:
    """A decoded message, with its request's id and the size of its header and body."""

    request_id: int
    message: Any
    size_bytes: int


def pack(request_id: int, message: messages.Message) -> bytes:
    body = messages.encode(message)
    return HEADER.pack(_MAGIC, WIRE_VERSION, request_id, len(body)) + body


class FrameReader:
    """Cuts a stream of bytes into frames whose messages are among `kinds`.

    One thread at a time may use it. After a Fault the stream cannot be trusted, and the caller must
    close the connection.
    """

    def __init__(self, kinds: Any, max_body_bytes: int = MAX_BODY_BYTES) -> None:
        self.max_body_bytes = max_body_bytes
        self._kinds = kinds
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    @property
    def frame_bytes(self) -> int:
        """The size of the frame that is being fed, once `next_frame` has checked its header."""
        is_known = len(self._buffer) >= HEADER.size
        return HEADER.size + int(HEADER.unpack_from(self._buffer)[-1]) if is_known else 0

    @property
    def lacking_bytes(self) -> int:
        return max(0, self.frame_bytes - len(self._buffer))

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """Return the next frame, or None until all of it has been fed.

        A header is checked as soon as it is complete, so an oversized body is never buffered.
        """
        if len(self._buffer) < HEADER.size:
            return None
        magic, version, request_id, length = HEADER.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise Fault(Cause.CORRUPT, "a frame does not start with gpucache's magic")
        if version != WIRE_VERSION:
            raise OtherVersion(version)
        if length > self.max_body_bytes:
            raise Fault(Cause.CORRUPT, f"a frame of {length} bytes is over {self.max_body_bytes}")
        end = HEADER.size + length
        if len(self._buffer) < end:
            return None
        body = bytes(self._buffer[HEADER.size : end])
        del self._buffer[:end]
        return Frame(request_id, messages.decode(body, self._kinds), end)
