"""What travels on a lane: its opening, requests and answers, and their sealed records. No I/O.

Both ends know each record's length from the request, so a record is only its bytes and a tag. Each
end works through a large record in steps of its own choosing.
"""

import contextlib
import hmac
import struct
from collections.abc import Iterator
from enum import IntEnum

import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpucache.errors import Cause, Fault

TAG_BYTES = 16
MAX_RECORD_BYTES = 64 << 20
MIN_RECORD_BYTES = 4 << 10
LANE_MAGIC = b"GPCL"
OPENING = struct.Struct("<4sH16s")  # magic, wire version, ticket
REQUEST = struct.Struct("<BQIII")  # Op, lease, first block, blocks, bytes a record

ByteViews = list[memoryview]


class Op(IntEnum):
    """What a lane request does with a lease's blocks."""

    READ = 1
    WRITE = 2


class Answer(IntEnum):
    """The one byte with which the server answers a lane request."""

    OK = 0
    LEASE_LOST = 1
    REFUSED = 2


class _Encrypted:
    """Encrypts or decrypts one record with AES-256-GCM, a step at a time, on the lane's thread.

    Decrypted bytes may be used only after `check` has passed.
    """

    def __init__(self, key: bytes, nonce: bytes, *, sending: bool) -> None:
        cipher = Cipher(algorithms.AES(key), modes.GCM(nonce))
        self._context = cipher.encryptor() if sending else cipher.decryptor()
        self._sending = sending
        self._key, self._nonce = key, nonce

    def update(self, plain: ByteViews, sealed: memoryview) -> None:
        for piece in plain:
            source, target = (piece, sealed) if self._sending else (sealed[: len(piece)], piece)
            sealed = sealed[self._context.update_into(source, target) :]

    def repeat(self, offset: int, plain: memoryview, sealed: memoryview) -> memoryview:
        """Return what `update` made of the same plain bytes, at this offset in the record.

        GCM encrypts in counter mode, and counts its blocks of 16 bytes from 2.
        """
        block, skipped = divmod(offset, 16)
        counter = self._nonce + (2 + block).to_bytes(4, "big")
        context = Cipher(algorithms.AES(self._key), modes.CTR(counter)).encryptor()
        context.update(bytes(skipped))
        return sealed[: context.update_into(plain, sealed)]

    def tag(self) -> bytes:
        self._context.finalize()
        return self._context.tag  # type: ignore[union-attr]

    def check(self, tag: bytes) -> None:
        with _checking():
            self._context.finalize_with_tag(tag)  # type: ignore[union-attr]


class _Checksummed:
    """Checksums one unencrypted record, a step at a time, on the lane's thread.

    Received bytes may be used only after `check` has passed.
    """

    def __init__(self, count: int) -> None:
        self._hash = xxhash.xxh3_128(seed=count)

    def update(self, plain: ByteViews, sealed: memoryview) -> None:
        for piece in plain:
            self._hash.update(piece)

    def repeat(self, offset: int, plain: memoryview, sealed: memoryview) -> memoryview:
        return plain

    def tag(self) -> bytes:
        return self._hash.digest()

    def check(self, tag: bytes) -> None:
        if not hmac.compare_digest(self.tag(), tag):
            raise _altered()


Record = _Encrypted | _Checksummed


class Seal:
    """Seals or opens the records of one direction of one lane. One thread at a time may use it.

    Each record's number is its nonce, so one that is replayed or out of order fails its check. With
    no key, a record carries a checksum seeded by that number. After a Fault the two ends may count
    differently, and the lane must be closed.
    """

    def __init__(self, key: bytes) -> None:
        self.encrypts = bool(key)
        self._key = key
        self._at_once = AESGCM(key) if key else None
        self._count = -1

    def begin(self, *, sending: bool) -> Record:
        """Start the next record, to be processed in steps."""
        nonce = self._next_nonce()
        if self._key:
            return _Encrypted(self._key, nonce, sending=sending)
        return _Checksummed(self._count)

    def close_small(self, plain: bytes) -> bytes:
        """Seal the next record in one call."""
        nonce = self._next_nonce()
        if self._at_once:
            return self._at_once.encrypt(nonce, plain, None)
        return plain + xxhash.xxh3_128_digest(plain, self._count)

    def open_small(self, record: bytes) -> bytes:
        """Check the next record in one call, and return its plain bytes."""
        with _checking():
            if self._at_once:
                return self._at_once.decrypt(self._next_nonce(), record, None)
            if not hmac.compare_digest(self.close_small(plain := record[:-TAG_BYTES]), record):
                raise InvalidTag
            return plain

    def _next_nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(12, "little")


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except InvalidTag:
        raise _altered() from None


def _altered() -> Fault:
    return Fault(Cause.CORRUPT, "a lane record was altered or replayed")
