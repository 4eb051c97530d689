"""Counts what a client has moved, and why it missed. Any thread."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpucache.errors import Cause, Fault

_log = logging.getLogger("gpucache")


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientIoStats:
    """Totals since `connect`. Only complete RPCs and complete lane requests count as traffic."""

    rpcs: int = 0
    payload_bytes_sent: int = 0
    """Block bytes that crossed a lane."""
    payload_bytes_received: int = 0
    envelope_bytes_sent: int = 0
    """Control frames before TLS, and a lane's requests, answers and tags."""
    envelope_bytes_received: int = 0
    shared_bytes_written: int = 0
    """Block bytes copied through a mapping. They are not wire traffic."""
    shared_bytes_read: int = 0
    packed_blocks: int = 0
    """Blocks that were saved packed."""
    overflowed_blocks: int = 0
    """Blocks that were to be packed, but did not fit."""
    damaged_blocks: int = 0
    """Blocks that failed their checksums, and were misses."""
    unverified_blocks: int = 0
    """Blocks that were served unchecked, since they had no checksum."""
    faults: Mapping[str, int] = field(default_factory=dict)
    """By cause, how often a call got less than it asked for. An absent block is no fault."""

    epoch: int = 0
    """The fleet's epoch, or 0 without a fleet. From here on, fields give the present state."""
    shards: int = 0
    """The number of shards, counting the local server if there is one."""
    shards_connected: int = 0
    shards_down: int = 0
    """Shards in the pool whose last dial failed, or that have hung."""
    shards_fenced: int = 0
    """Shards that refused the last lease because their epoch is newer, or far older."""
    shards_draining: int = 0
    """Shards that refused the last lease because they are draining."""
    quarantined_leases: int = 0
    """Leases whose release waits for a connection. Their shard may still hold their memory."""
    ledger_entries: int = 0
    """With `retry_mutations`, the mutations whose outcome is not known."""


class StatsRecorder:
    """One client's running totals, behind a lock so that any thread may add to them.

    Each cause of a fault is logged only the first time, so that an outage does not flood the
    engine's log.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[str] = Counter()
        self._faults: Counter[str] = Counter()
        self._logged: set[str] = set()

    def add(self, **amounts: int) -> None:
        with self._lock:
            self._totals.update(amounts)

    def fault(self, fault: Fault) -> None:
        with self._lock:
            self._faults[fault.cause.value] += 1
        if fault.cause is not Cause.CANCELLED:
            self.log_once(fault.cause, f"{fault}; counted as {fault.cause.value!r} in client.stats")

    def log_once(self, topic: str, text: str, level: int = logging.WARNING) -> None:
        with self._lock:
            first = topic not in self._logged
            self._logged.add(topic)
        if first:
            _log.log(level, "gpucache: %s", text)

    def snapshot(self) -> ClientIoStats:
        with self._lock:
            return ClientIoStats(**self._totals, faults=dict(self._faults))

    def after_fork(self) -> None:
        """Keep the totals but replace the lock, which a thread of the parent may have held."""
        self._lock = threading.Lock()
