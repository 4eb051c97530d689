"""Keeps a shard's Ownership in step with its fleet's directory. Trio thread."""

import contextlib
from pathlib import Path

import trio

from gpucache.base.files import write_atomically
from gpucache.errors import Error
from gpucache.membership.directory import Follower, NothingPublished, published
from gpucache.membership.file import FileDirectory
from gpucache.membership.opening import open_directory
from gpucache.membership.ownership_table import SlotChange
from gpucache.membership.snapshot import Snapshot
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.requests.ownership import Ownership
from gpucache.server.signal import Signal, from_any_thread
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.wire.status import MembershipStatus


class Membership:
    """Follows the directory, and applies each new snapshot to this shard's `ownership`.

    Only the trio thread calls it; a follower's thread reads the directory. While the directory
    cannot be read, the shard goes on with the newest snapshot that it knows. That one is saved in
    the file `last_seen`, in case the directory is down or out of date at the next start.
    """

    def __init__(
        self,
        name: str,
        location: str,
        last_seen: Path,
        store: MemoryStore,
        errors: ErrorCounts,
        *,
        is_member: bool,
    ) -> None:
        self.ownership = Ownership(name, store, self._read_directory_soon, is_member=is_member)
        self.ownership.watch(self._announce)
        self._directory = open_directory(location)
        self._last_seen = last_seen
        self._store = store
        self._errors = errors
        self._trouble: str | None = None
        self._changed = Signal()
        self._follower: Follower | None = None

    def start(self) -> None:
        """Reads the directory once before the first request, which may block for a short time."""
        saved = None
        try:
            saved = open_directory(self._last_seen).read()
        except Error as trouble:
            self._errors.note("last_snapshot", trouble)
        current: Snapshot | None
        try:
            current = published(self._directory)
        except NothingPublished as trouble:  # The fleet is yet to be made, or has been ended.
            log.info("it owns no key, since %s", trouble)
            self._trouble = str(trouble)
            return
        except Error as trouble:
            self._take_reading(trouble)
            current = saved
        if saved and current and current.epoch < saved.epoch and self._is_an_old_copy():
            current = saved
        if current is not None:
            # Adopting the saved snapshot first reveals what changed while the shard was down.
            if saved is not None and saved.epoch < current.epoch:
                self.ownership.adopt(saved)
            self.ownership.adopt(current)

    async def follow(self) -> None:
        self._follower = Follower(self._directory, from_any_thread(self._take_reading))
        with contextlib.closing(self._follower):
            while True:
                notified = self._changed.next
                await self._save()
                await notified.wait()

    def describe(self) -> MembershipStatus:
        return MembershipStatus(
            name=self.ownership.name,
            epoch=self.ownership.epoch,
            fenced=self.ownership.fenced,
            share=self.ownership.share,
            dropping=self._store.is_sweeping,
            dropped_blocks=self._store.swept_blocks,
            directory=self._directory.location,
            directory_trouble=self._trouble,
            is_left_out=self.ownership.is_left_out,
        )

    def _is_an_old_copy(self) -> bool:
        """Whether the directory is a file, such as a bundle's, that predates the saved snapshot.

        Any other directory that has an earlier epoch is a new fleet's, which the shard then joins.
        """
        with contextlib.suppress(OSError):
            if isinstance(self._directory, FileDirectory):
                written_at = Path(self._directory.location).stat().st_mtime_ns
                return written_at < self._last_seen.stat().st_mtime_ns
        return False

    def _take_reading(self, outcome: Snapshot | Error) -> None:
        ownership, trouble = self.ownership, None
        if isinstance(outcome, Error):
            trouble = str(outcome)
        else:
            ownership.adopt(outcome)
            if outcome.epoch < ownership.epoch:
                trouble = f"the directory is at epoch {outcome.epoch}, behind this shard"
            elif outcome != ownership.snapshot:
                trouble = f"epoch {outcome.epoch} was edited; undo that, and use cluster apply"
        # A read that began before an operator's Publish arrived is old, which is no error.
        overtaken = isinstance(outcome, Snapshot) and outcome.epoch < ownership.epoch
        if trouble and trouble != self._trouble and not overtaken:
            self._errors.note("directory", trouble)
        self._trouble = trouble

    def _announce(self, change: SlotChange) -> None:
        log.info(
            "epoch %d: gained %.1f%% of the keys, and lost %.1f%%",
            change.snapshot.epoch,
            100 * change.gained.mean(),
            100 * change.lost.mean(),
        )
        self._changed.notify()

    def _read_directory_soon(self) -> None:
        if self._follower is not None:
            self._follower.read_soon()

    async def _save(self) -> None:
        try:
            if text := self.ownership.snapshot_text:
                await trio.to_thread.run_sync(write_atomically, self._last_seen, text, 0o644)
        except OSError as error:
            self._errors.note("last_snapshot", error)
