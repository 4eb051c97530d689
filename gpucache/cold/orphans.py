"""Objects that this cluster wrote and that no shard will ever read or reclaim. Any thread."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import HEADER_BYTES, NAME, Header, Kind
from gpucache.cold.keyring import Keyring
from gpucache.cold.stores.interface import Adapter

_NOT_OURS = (Trouble.MISSING, Trouble.CORRUPT, Trouble.OTHER_CLUSTER, Trouble.UNKNOWN_VERSION)
_LIST_S = 3600.0


@dataclass(frozen=True, slots=True)
class Orphan:
    """A payload without a manifest, or a part of a pack whose key was retired."""

    path: str
    size_bytes: int
    why: str


def find(adapter: Adapter, keyring: Keyring, grace_s: float, call_s: float) -> Iterator[Orphan]:
    """The orphans that are older than `grace_s`, and whose headers name this cluster."""
    # Payloads are listed first, so that a pack published in between is seen with its manifest.
    payloads, manifests = (
        adapter.list(kind.folder, time.monotonic() + _LIST_S)
        for kind in (Kind.PAYLOAD, Kind.MANIFEST)
    )
    any_retired = len(keyring.keys) <= keyring.newest
    for kind, listing in ((Kind.PAYLOAD, payloads), (Kind.MANIFEST, manifests)):
        for name, (size_bytes, written_at) in listing.objects.items():
            unpublished = name not in manifests.objects
            if not NAME.fullmatch(name) or size_bytes < HEADER_BYTES:
                continue
            if written_at + grace_s > listing.began_at or not (unpublished or any_retired):
                continue
            header = _own_header(adapter, keyring, kind, name, time.monotonic() + call_s)
            if header and (unpublished or keyring.is_retired(header.key_number)):
                why = "no manifest" if unpublished else "retired key"
                yield Orphan(kind.path(name), size_bytes, why)


def _own_header(
    adapter: Adapter, keyring: Keyring, kind: Kind, name: str, until: float
) -> Header | None:
    try:
        with adapter.read(kind.path(name), 0, HEADER_BYTES, until) as read:
            read(header := bytearray(HEADER_BYTES))
            return Header.read(keyring, kind, name, bytes(header))
    except ColdFault as fault:
        if fault.trouble in _NOT_OURS:
            return None
        raise
