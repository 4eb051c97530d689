"""The objects that the cold tier reads. Each body is mutated either before or after sealing."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from fuzzing import mutations
from fuzzing.parser import Parser
from fuzzing.wire import CONTRACT
from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog, TombstoneRecord
from gpucache.cold.faults import ColdFault
from gpucache.cold.format import Header, Kind
from gpucache.cold.keyring import Keyring
from gpucache.cold.loading import PackReader
from gpucache.cold.pack import Contents, Draft, OpenPack, ReadTarget
from gpucache.cold.stores.directory import Directory
from gpucache.contract import encode
from gpucache.memory.spans import Spans

_KEYRING = Keyring({0: bytes(32), 1: bytes(range(32))})
_KEYS = CONTRACT.keys(range(32))
_BLOCKS = np.frombuffer(random.Random(0).randbytes(len(_KEYS) * CONTRACT.block_bytes), np.uint8)
_NAME = "ab" * fmt.ID_BYTES


def parsers(scratch: Path) -> list[Parser]:
    pack = _Pack(scratch / "cold")
    manifest = msgspec.structs.asdict(pack.manifest)
    tombstones = [{"marks": bytes(range(24)), "scope": b""}, {"marks": b"", "scope": bytes(16)}]
    return [
        *_of_records(Kind.MANIFEST, pack.read_by_manifest, [manifest], 12),
        *_of_records(Kind.TOMBSTONE, _read_tombstone, tombstones, 12),
        *_of_records(Kind.RENEWAL, _read_renewal, [{"packs": bytes(range(32))}], 12),
        Parser("payloads", pack.read_payload, ColdFault, [pack.payload], weight=6),
    ]


def _of_records(
    kind: Kind, read: Callable[[bytes], None], bodies: Sequence[object], weight: int
) -> list[Parser]:
    header = Header.new(_KEYRING, kind, _NAME)
    seal = functools.partial(header.cipher(_KEYRING).encrypt, bytes(12))

    def stored(plain: bytes) -> bytes:
        return header.packed() + seal(plain, None)

    objects = [stored(mutations.as_msgpack(each)) for each in bodies]
    encoded = (bodies, mutations.as_msgpack, 2 * weight)
    return [
        Parser(kind.folder, lambda plain: read(stored(plain)), ColdFault, *encoded),
        Parser(f"sealed-{kind.folder}", read, ColdFault, objects, weight=weight),
    ]


def _read_tombstone(data: bytes) -> None:
    Catalog(1 << 20).add_tombstone(
        TombstoneRecord(_NAME, fmt.unseal_tombstone(_KEYRING, _NAME, data), 0)
    )


def _read_renewal(data: bytes) -> None:
    fmt.names_in(fmt.unseal(_KEYRING, _NAME, data, fmt.Renewal)[1].packs)


class _Pack:
    """One real pack in a directory. A read that succeeds must give the blocks that were written.

    Each input replaces the manifest or the whole payload, so a failed read affects no later one.
    """

    def __init__(self, place: Path) -> None:
        self._store = Directory(str(place), 1 << 20)
        self._reader = PackReader(_KEYRING)
        self._reader.tenants = frozenset(["chat"])
        keys, after = b"".join(_KEYS), bytes(fmt.ID_BYTES)
        draft = Draft(Contents("chat", encode(CONTRACT), CONTRACT.block_bytes, keys, after, 60))
        draft.name = _NAME
        draft.fill(Spans.at(_BLOCKS.ctypes.data, len(_BLOCKS)).copy_to)
        _, self.manifest = draft.seal(_KEYRING)
        draft.put_payload(self._store, math.inf)
        self._file = place / Kind.PAYLOAD.path(_NAME)
        self.payload = self._file.read_bytes()
        self._opened = OpenPack(_KEYRING, _NAME, fmt.seal(_KEYRING, _NAME, self.manifest))

    def read_by_manifest(self, data: bytes) -> None:
        Catalog(1 << 20).add_pack(*self._reader.read(_KEYRING, _NAME, data, 0))
        self._read_blocks(OpenPack(_KEYRING, _NAME, data))

    def read_payload(self, data: bytes) -> None:
        with self._file.open("r+b") as file:
            file.truncate(file.write(data))
        self._read_blocks(self._opened)

    def _read_blocks(self, pack: OpenPack) -> None:
        places = np.array(pack.places("chat", encode(CONTRACT), _KEYS))
        target = np.zeros_like(_BLOCKS)
        into = ReadTarget(Spans.at(target.ctypes.data, len(target)), CONTRACT.block_bytes)
        pack.read_into(self._store, places, into, math.inf)
        assert np.array_equal(target, _BLOCKS), "a wrong byte was accepted"
