"""Seals blocks into a pack, publishes it, and reads blocks back from it. Worker threads."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpucache.cold import format as fmt
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import DIGEST_BYTES, HEADER_BYTES, Header, Kind, Manifest
from gpucache.cold.keyring import Keyring
from gpucache.cold.stores.interface import Adapter
from gpucache.contract import KEY_BYTES
from gpucache.memory.spans import Addresses, Spans, view_at

_TAG_BYTES = 16
_LEAST_RECORD_BYTES = 64 << 10  # Small blocks share a record, as each call waits for the GIL.
READ_STAGING_BYTES = 3 * fmt.MAX_RECORD_BYTES  # what one `read_into` allocates at most


@dataclass(frozen=True, slots=True)
class Contents:
    """What a new pack's manifest will say of its blocks."""

    tenant: str
    contract: bytes
    block_bytes: int
    keys: bytes
    after: bytes
    retention_s: int
    heads: bytes = b""
    label: int = 0
    expires_ms: int = 0
    packing: int = 0
    checksums: bytes = b""

    @property
    def plain_bytes(self) -> int:
        return len(self.keys) // KEY_BYTES * self.block_bytes


def payload_bytes(manifest: Manifest) -> int:
    return _sealed_bytes(manifest.blocks * manifest.block_bytes, manifest.record_bytes)


def staging_bytes(blocks: int, block_bytes: int) -> int:
    """The size of a Draft's buffer."""
    record_bytes = _record_bytes(block_bytes)
    return _sealed_bytes(blocks * block_bytes, record_bytes) + record_bytes


class Draft:
    """A pack that is being written, with one buffer for its plain and then its sealed bytes.

    Worker threads call `fill`, `seal`, `put_payload` and `put_manifest`, in that order. `seal` runs
    only once. Either put may be repeated after a fault, since it writes the same bytes to the same
    name. Readers see no pack until its manifest is stored.
    """

    def __init__(self, contents: Contents) -> None:
        self.name = fmt.new_name()
        self._contents = contents
        blocks = len(contents.keys) // KEY_BYTES
        self._buffer = np.empty(staging_bytes(blocks, contents.block_bytes), np.uint8)
        # The plain bytes are at the end, so sealing a record overwrites only those sealed before.
        self._plain = self._buffer[-contents.plain_bytes :]
        self._payload = self._buffer.data[:0]
        self._manifest = b""

    def fill(self, copy_to: Callable[[Spans], None]) -> None:
        copy_to(Spans.of_array(self._plain))

    def seal(self, keyring: Keyring) -> tuple[Header, Manifest]:
        assert not self._manifest, "a key and nonce must never seal twice"
        contents, plain, sealed = self._contents, self._plain.data, self._buffer.data
        size, record_bytes = contents.block_bytes, _record_bytes(contents.block_bytes)
        blocks = (plain[at : at + size] for at in range(0, len(plain), size))
        manifest = Manifest(
            tenant=contents.tenant,
            contract=contents.contract,
            block_bytes=size,
            record_bytes=record_bytes,
            keys=contents.keys,
            digests=b"".join(map(xxhash.xxh3_64_digest, blocks)),
            after=contents.after,
            retention_s=contents.retention_s,
            heads=contents.heads,
            label=contents.label,
            expires_ms=contents.expires_ms,
            packing=contents.packing,
            checksums=contents.checksums,
        )
        header = Header.new(keyring, Kind.PAYLOAD, self.name, manifest.version)
        cipher, end = _cipher(keyring, header, manifest), HEADER_BYTES
        sealed[:end] = header.packed()
        for number, at in enumerate(range(0, len(plain), record_bytes)):
            record = plain[at : at + record_bytes]
            start, end = end, end + len(record) + _TAG_BYTES
            cipher.encrypt_into(_nonce(number), record, None, sealed[start:end])
        self._payload, self._manifest = sealed[:end], fmt.seal(keyring, self.name, manifest)
        # Reading the manifest back ensures that nothing is published that a reader would refuse.
        return fmt.unseal(keyring, self.name, self._manifest, Manifest)

    def put_payload(self, adapter: Adapter, until: float) -> None:
        path = Kind.PAYLOAD.path(self.name)
        adapter.put(path, self._payload, until)
        check_size(adapter, self.name, len(self._payload), until)

    def put_manifest(self, adapter: Adapter, until: float) -> bytes:
        """Publish the pack. Returns the sealed manifest."""
        adapter.put(Kind.MANIFEST.path(self.name), self._manifest, until)
        return self._manifest


def check_size(adapter: Adapter, name: str, size_bytes: int, until: float) -> None:
    path = Kind.PAYLOAD.path(name)
    if (found := adapter.size(path, until)) != size_bytes:
        raise ColdFault(Trouble.TRUNCATED, f"{path} has {found} bytes, not {size_bytes}")


class ReadTarget:
    """The addresses that blocks are read to, one for each block, and the right to touch them.

    A worker thread touches that memory only inside `with target`. The trio thread calls `revoke`,
    which waits at most for one record's work. Once it returns the memory may be reused, even if the
    worker is still waiting for the store. The worker calls `on_arrival` for each record.
    """

    def __init__(
        self, spans: Spans, block_bytes: int, on_arrival: Callable[[], None] = lambda: None
    ) -> None:
        shifts = np.repeat(
            spans.addresses - spans.bounds[:-1], np.diff(spans.bounds) // block_bytes
        )
        self.addresses = shifts + np.arange(0, spans.size_bytes, block_bytes)
        self.filled_bytes = 0
        self.on_arrival = on_arrival
        self._lock = threading.Lock()
        self._revoked = False

    def revoke(self) -> None:
        self._revoked = True
        with self._lock:
            pass

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._revoked:
            self._lock.release()
            raise ColdFault(Trouble.TIMEOUT, "the read was given up on")

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class OpenPack:
    """A pack whose manifest has been verified. It never changes, so any thread may use it.

    When `read_into` raises, the target may hold unverified bytes, which must not be committed.
    """

    def __init__(self, keyring: Keyring, name: str, data: bytes) -> None:
        """`data` is the sealed manifest."""
        header, self.manifest = fmt.unseal(keyring, name, data, Manifest)
        self._header = dataclasses.replace(header, kind=Kind.PAYLOAD)
        self._keyring = keyring

    def places(self, tenant: str, contract: bytes, keys: list[bytes]) -> list[int]:
        """The position of each key's block in the pack. Raises ColdFault if any is not there."""
        manifest = self.manifest
        stored = np.frombuffer(manifest.keys, f"V{KEY_BYTES}").tolist()
        places = dict(zip(stored, range(manifest.blocks), strict=True))
        same = (manifest.tenant, manifest.contract) == (tenant, contract)
        if not same or not all(key in places for key in keys):
            raise ColdFault(Trouble.OTHER_IDENTITY, f"pack {self._header.name} holds other blocks")
        return [places[key] for key in keys]

    def read_into(
        self, adapter: Adapter, places: Addresses, destination: ReadTarget, until: float
    ) -> None:
        """Read the blocks at `places`. When this returns, each has been verified in its slot."""
        size, digests = self.manifest.block_bytes, self.manifest.digests
        for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(places) != 1) + 1):
            first, addresses, checked = int(places[run[0]]), destination.addresses[run], 0
            arrivals = self._read_run(
                adapter, first * size, Spans.of(addresses, size), destination, until
            )
            blocks = [view_at(at, size) for at in addresses.tolist()]
            with contextlib.closing(arrivals):
                # Each block is verified as it arrives, while it is still in the CPU's cache.
                for arrived_bytes in arrivals:
                    if not (whole := blocks[checked : arrived_bytes // size]):
                        continue
                    with destination:
                        found = b"".join(map(xxhash.xxh3_64_digest, whole))
                    if not digests.startswith(found, (first + checked) * DIGEST_BYTES):
                        name = self._header.name
                        raise ColdFault(Trouble.CORRUPT, f"pack {name} has a wrong digest")
                    checked += len(whole)
                    destination.filled_bytes += len(whole) * size
            assert checked == len(run)

    def _read_run(
        self, adapter: Adapter, start: int, target: Spans, destination: ReadTarget, until: float
    ) -> Generator[int, None, None]:
        """Yields how much of `target` is filled. `start` is its place in the pack's plain bytes."""
        manifest, path = self.manifest, Kind.PAYLOAD.path(self._header.name)
        cipher, step = _cipher(self._keyring, self._header, manifest), manifest.record_bytes
        stop, total = start + target.size_bytes, manifest.blocks * manifest.block_bytes
        first, last = start - start % step, min(stop + -stop % step, total)
        buffer = np.empty(step + _TAG_BYTES, np.uint8).data
        sealed = (_sealed_bytes(first, step), _sealed_bytes(last, step))
        with adapter.read(path, *sealed, until) as read:
            for at in range(first, last, step):
                size_bytes, nonce = min(step, total - at), _nonce(at // step)
                read(record := buffer[: size_bytes + _TAG_BYTES])
                low, high = max(at, start), min(at + size_bytes, stop)
                whole = high - low == size_bytes and target.view(low - start, high - start)
                try:
                    with destination:
                        if whole:
                            cipher.decrypt_into(nonce, record, None, whole)
                        else:
                            plain = np.frombuffer(cipher.decrypt(nonce, record, None), np.uint8)
                            part = target.window(low - start, high - start)
                            Spans.at(plain.ctypes.data + low - at, high - low).copy_to(part)
                except InvalidTag:
                    raise ColdFault(Trouble.CORRUPT, f"{path} is damaged") from None
                destination.on_arrival()
                yield high - start


def _record_bytes(block_bytes: int) -> int:
    """A record is a number of whole blocks, or as nearly as possible an equal part of one."""
    if block_bytes < _LEAST_RECORD_BYTES:
        return _LEAST_RECORD_BYTES // block_bytes * block_bytes
    return -(-block_bytes // -(-block_bytes // fmt.MAX_RECORD_BYTES))


def _sealed_bytes(plain_bytes: int, record_bytes: int) -> int:
    return HEADER_BYTES + plain_bytes + -(-plain_bytes // record_bytes) * _TAG_BYTES


def _cipher(keyring: Keyring, header: Header, manifest: Manifest) -> AESGCM:
    return header.cipher(keyring, manifest.tenant.encode(), manifest.contract)


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "little")
