"""Format 1: names, headers, and the sealed records that describe packs. No I/O. Any thread.

`docs/protocol.md` is the promise; nothing here may change what is written.
"""

import itertools
import re
import secrets
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Meta
from numpy.typing import NDArray

from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.keyring import ROOT, Keyring
from gpucache.contract import KEY_BYTES, MAX_BLOCK_BYTES, EngineBlockContract

VERSION = 1
MAGIC = b"GPUCOLD\n"
ID_BYTES = 16
DIGEST_BYTES = 8
MAX_PACK_BLOCKS = 8192
MAX_RECORD_BYTES = 1 << 20
MAX_OBJECT_BYTES = 1 << 20  # of all but payloads
MAX_IDS = 16384  # in a manifest or a renewal
SETTLE_S = 600.0  # a pack is published within this long of leaving memory, or never
NAME = re.compile(r"[0-9a-f]{32}")

_HEADER = struct.Struct("<8sHHI8s16s")
HEADER_BYTES = _HEADER.size
_ONLY_NONCE = bytes(12)  # each object has a key of its own

Fingerprints = NDArray[np.uint64]


class Kind(IntEnum):
    PAYLOAD = 1
    MANIFEST = 2
    TOMBSTONE = 3
    RENEWAL = 4

    @property
    def folder(self) -> str:
        return f"{self.name.lower()}s"

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"


class Manifest(msgspec.Struct, frozen=True):
    tenant: str
    contract: bytes
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    record_bytes: Annotated[int, Meta(ge=4096, le=MAX_RECORD_BYTES)]
    keys: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=MAX_PACK_BLOCKS * KEY_BYTES)]
    digests: bytes
    after: bytes  # the ids of the tombstones that its blocks were put after
    retention_s: Annotated[int, Meta(ge=0)]  # 0: not enrolled, so never reclaimed

    def __post_init__(self) -> None:
        whole = not len(self.keys) % KEY_BYTES and not len(self.after) % ID_BYTES
        if not whole or len(self.digests) != self.blocks * DIGEST_BYTES:
            raise ValueError("its arrays do not fit each other")

    @property
    def blocks(self) -> int:
        return len(self.keys) // KEY_BYTES


class Tombstone(msgspec.Struct, frozen=True):
    # An invalidation lists its blocks. The stored format calls this field "marks".
    fingerprints: bytes = msgspec.field(default=b"", name="marks")
    scope: bytes = b""  # of a flush

    def __post_init__(self) -> None:
        if len(self.fingerprints) % 8 or len(self.scope) not in (0, ID_BYTES):
            raise ValueError("a mark or the scope is cut short")


class Renewal(msgspec.Struct, frozen=True):
    packs: bytes


Body = TypeVar("Body", Manifest, Tombstone, Renewal)
_KINDS = {Manifest: Kind.MANIFEST, Tombstone: Kind.TOMBSTONE, Renewal: Kind.RENEWAL}


@dataclass(frozen=True, slots=True)
class Header:
    kind: Kind
    key_number: int
    cluster_id: bytes
    name: str

    @classmethod
    def new(cls, keyring: Keyring, kind: Kind, name: str) -> "Header":
        of_pack = kind in (Kind.PAYLOAD, Kind.MANIFEST)
        return cls(kind, keyring.newest if of_pack else ROOT, keyring.cluster_id, name)

    @classmethod
    def read(cls, keyring: Keyring, kind: Kind, name: str, data: bytes) -> "Header":
        """Of an object that this cluster wrote, in this format, under this very name."""
        if len(data) < HEADER_BYTES or not data.startswith(MAGIC):
            raise ColdFault(Trouble.CORRUPT, f"{kind.path(name)} has no header")
        _, version, stored_kind, key_number, cluster_id, stored_id = _HEADER.unpack_from(data)
        if cluster_id != keyring.cluster_id:
            raise ColdFault(Trouble.OTHER_CLUSTER, f"{kind.path(name)} is under another key file")
        if version != VERSION:
            raise ColdFault(Trouble.UNKNOWN_VERSION, f"{kind.path(name)} has format {version}")
        if (stored_kind, stored_id.hex()) != (kind, name):
            raise ColdFault(Trouble.CORRUPT, f"{kind.path(name)} was written under another name")
        return cls(kind, key_number, cluster_id, name)

    def packed(self) -> bytes:
        fields = (self.kind, self.key_number, self.cluster_id, bytes.fromhex(self.name))
        return _HEADER.pack(MAGIC, VERSION, *fields)

    def cipher(self, keyring: Keyring, *identity: bytes) -> AESGCM:
        if self.key_number not in keyring.keys:
            raise ColdFault(
                Trouble.UNKNOWN_KEY, f"the key file lacks key {self.key_number} of pack {self.name}"
            )
        return AESGCM(keyring.derive(self.key_number, b"object", self.packed(), *identity))


def new_name() -> str:
    return secrets.token_hex(ID_BYTES)


def names_in(ids: bytes) -> list[str]:
    return ids.hex(" ", -ID_BYTES).split()


def seal(keyring: Keyring, name: str, body: Body) -> bytes:
    """Never twice under one name, unless the body is the same."""
    header = Header.new(keyring, _KINDS[type(body)], name)
    plain = msgspec.msgpack.encode(body)
    return header.packed() + header.cipher(keyring).encrypt(_ONLY_NONCE, plain, None)


def unseal(keyring: Keyring, name: str, data: bytes, expected: type[Body]) -> tuple[Header, Body]:
    header = Header.read(keyring, _KINDS[expected], name, data)
    try:
        plain = header.cipher(keyring).decrypt(_ONLY_NONCE, data[HEADER_BYTES:], None)
        return header, msgspec.msgpack.decode(plain, type=expected)
    except (InvalidTag, UnicodeError, RecursionError, msgspec.DecodeError):
        raise ColdFault(Trouble.CORRUPT, f"{header.kind.path(name)} is damaged") from None


def unseal_tombstone(keyring: Keyring, name: str, data: bytes) -> Tombstone:
    """A damaged header must not make one of ours pass for another cluster's, and be ignored."""
    mended = Header.new(keyring, Kind.TOMBSTONE, name).packed() + data[HEADER_BYTES:]
    try:
        return unseal(keyring, name, mended, Tombstone)[1]
    except ColdFault:
        return unseal(keyring, name, data, Tombstone)[1]


def scope(keyring: Keyring, tenant: str | None, namespace: str | None, model: str | None) -> bytes:
    """Stands for what a flush covers, and reveals no name. None is any."""
    parts = (b"" if name is None else b"=" + name.encode() for name in (tenant, namespace, model))
    return keyring.derive(ROOT, b"scope", *parts)[:ID_BYTES]


def scopes(keyring: Keyring, tenant: str, contract: EngineBlockContract) -> frozenset[bytes]:
    """Those of all the flushes that would cover these blocks."""
    choices = ((name, None) for name in (tenant, contract.namespace, contract.model))
    return frozenset(scope(keyring, *names) for names in itertools.product(*choices))


class Fingerprinter:
    """A block's mark stands for its tenant, contract and key, and reveals none. One thread.

    It is a CBC-MAC, because that takes two calls for any number of keys.
    """

    def __init__(self, keyring: Keyring, tenant: str, contract: bytes) -> None:
        key = keyring.derive(ROOT, b"marks", tenant.encode(), contract)
        self._encrypt = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update

    def fingerprints(self, keys: bytes) -> Fingerprints:
        halves = np.frombuffer(keys, "<u8").reshape(-1, 2, 2)
        first = np.frombuffer(self._encrypt(halves[:, 0].tobytes()), "<u8").reshape(-1, 2)
        return np.frombuffer(self._encrypt((first ^ halves[:, 1]).tobytes()), "<u8")[::2].copy()
