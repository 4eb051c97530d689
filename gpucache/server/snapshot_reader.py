"""Reads the snapshots that operators send, away from the trio thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from gpucache.membership.ownership_table import owner_table
from gpucache.membership.snapshot import Snapshot
from gpucache.membership.snapshot_text import from_text
from gpucache.server.signal import from_any_thread


class SnapshotReader:
    """Parses snapshots and builds their owner tables, which takes up to a second at 1,000 shards.

    Only the trio thread calls it, and `on_read` runs there after each snapshot. One thread of its
    own does the work, in order. A text that is no snapshot fails only its own future.
    """

    def __init__(self, on_read: Callable[[], None]) -> None:
        self._on_read = on_read
        self._thread = ThreadPoolExecutor(1, "gpucache-snapshot")

    def read(self, text: bytes) -> Future[Snapshot]:
        snapshot = self._thread.submit(_read, text)
        snapshot.add_done_callback(from_any_thread(lambda _: self._on_read()))
        return snapshot


def _read(text: bytes) -> Snapshot:
    snapshot = from_text(text, "the snapshot")
    owner_table(snapshot)  # The trio thread then finds it cached.
    return snapshot
