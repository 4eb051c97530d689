"""Names, headers, and the sealed records that describe packs. No I/O. Any thread.

`docs/protocol.md` specifies these bytes, and released shards read them, so they must not change.
A pack with a label, an expiry or packed blocks is of format 2, since a reader of format 1 would
ignore those. Every other object is of format 1, with checksums too, which do no harm if ignored.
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

VERSION, PACK_WITH_ATTRIBUTES = 1, 2
MAGIC = b"GPUCOLD\n"
ID_BYTES = 16
DIGEST_BYTES = 8
MAX_PACK_BLOCKS = 8192
MAX_RECORD_BYTES = 1 << 20
MAX_OBJECT_BYTES = 1 << 20  # for every kind of object but payloads
MAX_IDS = 16384  # the most ids in a renewal, and of tombstones in a manifest
MAX_HEADS = 1024
SETTLE_S = 600.0  # A pack is published within this long of leaving memory, or never.
NAME = re.compile(r"[0-9a-f]{32}")

_HEADER = struct.Struct("<8sHHI8s16s")
HEADER_BYTES = _HEADER.size
_ONLY_NONCE = bytes(12)  # One nonce is safe, because each object has a key of its own.

Fingerprints = NDArray[np.uint64]


class Kind(IntEnum):
    """The kinds of stored object. Each has a folder of its own."""

    PAYLOAD = 1
    MANIFEST = 2
    TOMBSTONE = 3
    RENEWAL = 4

    @property
    def folder(self) -> str:
        return f"{self.name.lower()}s"

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says whose blocks a pack's payload holds, and how to verify them."""

    tenant: str
    contract: bytes
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    record_bytes: Annotated[int, Meta(ge=4096, le=MAX_RECORD_BYTES)]
    keys: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=MAX_PACK_BLOCKS * KEY_BYTES)]
    digests: bytes
    after: bytes  # the ids of the tombstones that its blocks were put after
    retention_s: Annotated[int, Meta(ge=0)]  # A pack with 0 is never reclaimed.
    heads: bytes = b""  # the ids of the packs with the earlier blocks of its chains, in order
    label: Annotated[int, Meta(ge=0)] = 0  # of all its blocks
    expires_ms: Annotated[int, Meta(ge=0)] = 0  # when the first of its blocks does
    packing: Annotated[int, Meta(ge=0)] = 0  # the version in which its blocks are packed, if any
    checksums: bytes = b""  # those that its blocks came with; empty if none has one

    def __post_init__(self) -> None:
        whole = not len(self.keys) % KEY_BYTES and not len(self.after) % ID_BYTES
        whole &= not len(self.heads) % ID_BYTES
        whole &= len(self.checksums) in (0, 4 * self.blocks)
        if not whole or len(self.digests) != self.blocks * DIGEST_BYTES:
            raise ValueError("its arrays do not fit each other")

    @property
    def blocks(self) -> int:
        return len(self.keys) // KEY_BYTES

    @property
    def version(self) -> int:
        return PACK_WITH_ATTRIBUTES if self.label or self.expires_ms or self.packing else VERSION


class Tombstone(msgspec.Struct, frozen=True):
    """An invalidation of some blocks, or a flush or an erasure of a scope."""

    # An invalidation lists its blocks. The stored format calls this field "marks".
    fingerprints: bytes = msgspec.field(default=b"", name="marks")
    scope: bytes = b""  # A flush names its scope.
    slots: bytes = b""  # the slots of an invalidation's keys, as u16; empty if they are not known
    is_erasure: bool | msgspec.UnsetType = msgspec.UNSET  # Its scope is a label's.

    def __post_init__(self) -> None:
        if (
            len(self.fingerprints) % 8
            or len(self.slots) % 2
            or len(self.scope) not in (0, ID_BYTES)
        ):
            raise ValueError("a fingerprint, a slot or the scope is cut short")


class Renewal(msgspec.Struct, frozen=True):
    """The ids of packs that were in use, whose retention starts again when this is written."""

    packs: bytes


Body = TypeVar("Body", Manifest, Tombstone, Renewal)
_KINDS = {Manifest: Kind.MANIFEST, Tombstone: Kind.TOMBSTONE, Renewal: Kind.RENEWAL}


@dataclass(frozen=True, slots=True)
class Header:
    """The unencrypted start of every object. The object's key is derived from it."""

    kind: Kind
    key_number: int
    cluster_id: bytes
    name: str
    version: int = VERSION

    @classmethod
    def new(cls, keyring: Keyring, kind: Kind, name: str, version: int = VERSION) -> "Header":
        of_pack = kind in (Kind.PAYLOAD, Kind.MANIFEST)
        return cls(kind, keyring.newest if of_pack else ROOT, keyring.cluster_id, name, version)

    @classmethod
    def read(cls, keyring: Keyring, kind: Kind, name: str, data: bytes) -> "Header":
        """Raises ColdFault unless this cluster wrote the object in this format under this name."""
        if len(data) < HEADER_BYTES or not data.startswith(MAGIC):
            raise ColdFault(Trouble.CORRUPT, f"{kind.path(name)} has no header")
        _, version, stored_kind, key_number, cluster_id, stored_id = _HEADER.unpack_from(data)
        of_pack = kind in (Kind.PAYLOAD, Kind.MANIFEST)
        is_known = version == VERSION or (of_pack and version == PACK_WITH_ATTRIBUTES)
        # Another cluster's object has its own name too, so this cannot pass for one.
        if version == 0 or (is_known and (stored_kind, stored_id.hex()) != (kind, name)):
            raise ColdFault(Trouble.CORRUPT, f"{kind.path(name)} was written under another name")
        if cluster_id != keyring.cluster_id:
            raise ColdFault(Trouble.OTHER_CLUSTER, f"{kind.path(name)} is under another key file")
        if not is_known:
            raise ColdFault(Trouble.UNKNOWN_VERSION, f"{kind.path(name)} has format {version}")
        return cls(kind, key_number, cluster_id, name, version)

    def packed(self) -> bytes:
        fields = (self.kind, self.key_number, self.cluster_id, bytes.fromhex(self.name))
        return _HEADER.pack(MAGIC, self.version, *fields)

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
    """Two different bodies must never be sealed under one name: they would share a nonce."""
    version = body.version if isinstance(body, Manifest) else VERSION
    header = Header.new(keyring, _KINDS[type(body)], name, version)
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
    """Unseal a tombstone, even if its header is damaged.

    One of this cluster's with a damaged cluster id would otherwise be ignored as another cluster's,
    and its blocks would come back.
    """
    repaired = Header.new(keyring, Kind.TOMBSTONE, name).packed() + data[HEADER_BYTES:]
    try:
        return unseal(keyring, name, repaired, Tombstone)[1]
    except ColdFault:
        return unseal(keyring, name, data, Tombstone)[1]


def scope(keyring: Keyring, tenant: str | None, namespace: str | None, model: str | None) -> bytes:
    """An id for what a flush covers, which reveals none of the names. None matches any name."""
    parts = (b"" if name is None else b"=" + name.encode() for name in (tenant, namespace, model))
    return keyring.derive(ROOT, b"scope", *parts)[:ID_BYTES]


def scopes(keyring: Keyring, tenant: str, contract: EngineBlockContract | None) -> frozenset[bytes]:
    """The scopes of the flushes that would cover the tenant's blocks of this, or any, contract."""
    known = (contract.namespace, contract.model) if contract else (None, None)
    choices = ((name, None) for name in (tenant, *known))
    return frozenset(scope(keyring, *names) for names in itertools.product(*choices))


def label_scope(keyring: Keyring, tenant: str, label: int) -> bytes:
    """An id for what an erasure covers. It is empty for blocks with no label."""
    parts = (tenant.encode(), label.to_bytes(8, "little"))
    return keyring.derive(ROOT, b"label scope", *parts)[:ID_BYTES] if label else b""


def erasure_name(keyring: Keyring, scope: bytes, token: bytes) -> str:
    """All shards write one erasure's tombstone under this name, and no other body ever has it."""
    return keyring.derive(ROOT, b"erasure", scope, token)[:ID_BYTES].hex()


class Fingerprinter:
    """Computes fingerprints: 8 bytes that stand for a tenant, contract and key, and reveal none.

    A fingerprint is a CBC-MAC, because that takes two calls for any number of keys. The stored
    format calls it a mark. The cipher has state, so only one thread at a time may use an instance.
    """

    def __init__(self, keyring: Keyring, tenant: str, contract: bytes) -> None:
        key = keyring.derive(ROOT, b"marks", tenant.encode(), contract)
        self._encrypt = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update

    def fingerprints(self, keys: bytes) -> Fingerprints:
        halves = np.frombuffer(keys, "<u8").reshape(-1, 2, 2)
        first = np.frombuffer(self._encrypt(halves[:, 0].tobytes()), "<u8").reshape(-1, 2)
        return np.frombuffer(self._encrypt((first ^ halves[:, 1]).tobytes()), "<u8")[::2].copy()
