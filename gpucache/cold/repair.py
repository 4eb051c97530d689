"""Finds the damaged objects in a store, and removes them without bringing a block back. Any thread.

A damaged tombstone cannot say which blocks it invalidated, so every pack that it could apply to
goes before it does. A step that is cut short leaves the store safe, and the repair can be repeated.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gpucache.cold import format as fmt
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import Kind, Manifest, Renewal, Tombstone
from gpucache.cold.keyring import Keyring
from gpucache.cold.stores.interface import Adapter, delete_verified

_LIST_S = 3600.0
_THREADS = 16
_UNOPENED = (Trouble.UNKNOWN_KEY, Trouble.UNKNOWN_VERSION)  # These packs may be sound.


@dataclass(frozen=True, slots=True)
class Plan:
    """What a repair would do."""

    damaged: list[str]  # paths
    covered: list[str]  # the names of the sound packs that a damaged tombstone could apply to
    flushes_all: bool  # Such packs may still be on their way, so one flush must cover everything.


class Repair:
    """One repair of one store. Its calls block, and raise ColdFault if the store fails."""

    def __init__(self, adapter: Adapter, keyring: Keyring, call_s: float) -> None:
        self._adapter = adapter
        self._keyring = keyring
        self._call_s = call_s

    def plan(self) -> Plan:
        settled_at: dict[str, float] = {}  # for each damaged tombstone
        damaged, covered, now = [], [], self._adapter.list(Kind.RENEWAL.folder, self._by()).began_at
        for kind in (Kind.TOMBSTONE, Kind.MANIFEST, Kind.RENEWAL):
            for name, written_at, found in self._read_all(kind):
                if found is Trouble.CORRUPT:
                    damaged.append(kind.path(name))
                    if kind is Kind.TOMBSTONE:
                        settled_at[name] = written_at + fmt.SETTLE_S
                elif kind is Kind.MANIFEST and (isinstance(found, list) or found in _UNOPENED):
                    after = found if isinstance(found, list) else []
                    if any(
                        written_at < at and each not in after for each, at in settled_at.items()
                    ):
                        covered.append(name)
        return Plan(damaged, covered, any(now < at for at in settled_at.values()))

    def apply(self, plan: Plan) -> None:
        if plan.flushes_all:
            name, scope = fmt.new_name(), fmt.scope(self._keyring, None, None, None)
            data = fmt.seal(self._keyring, name, Tombstone(scope=scope))
            self._adapter.put(Kind.TOMBSTONE.path(name), data, self._by())
        folder = f"{Kind.MANIFEST.folder}/"
        packs = [path.removeprefix(folder) for path in plan.damaged if path.startswith(folder)]
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(self._delete_pack, plan.covered + packs))
        for path in plan.damaged:
            delete_verified(self._adapter, path, self._by())

    def _read_all(self, kind: Kind) -> Iterator[tuple[str, float, list[str] | Trouble]]:
        """Yields each object with the tombstones that it names, or with why it cannot be read."""
        listed = self._adapter.list(kind.folder, time.monotonic() + _LIST_S).objects
        names = [name for name in listed if fmt.NAME.fullmatch(name)]
        with ThreadPoolExecutor(_THREADS) as threads:
            outcomes = threads.map(lambda name: self._read(kind, name), names)
            for name, found in zip(names, outcomes, strict=True):
                yield name, listed[name].written_at, found

    def _read(self, kind: Kind, name: str) -> list[str] | Trouble:
        try:
            data = self._adapter.get(kind.path(name), fmt.MAX_OBJECT_BYTES, self._by())
            if kind is Kind.MANIFEST:
                return fmt.names_in(fmt.unseal(self._keyring, name, data, Manifest)[1].after)
            if kind is Kind.TOMBSTONE:
                fmt.unseal_tombstone(self._keyring, name, data)
            else:
                fmt.unseal(self._keyring, name, data, Renewal)
        except ColdFault as fault:
            if fault.trouble in (
                Trouble.CORRUPT,
                Trouble.MISSING,
                Trouble.OTHER_CLUSTER,
                *_UNOPENED,
            ):
                return fault.trouble
            raise
        return []

    def _delete_pack(self, name: str) -> None:
        for kind in (Kind.PAYLOAD, Kind.MANIFEST):
            delete_verified(self._adapter, kind.path(name), self._by())

    def _by(self) -> float:
        return time.monotonic() + self._call_s
