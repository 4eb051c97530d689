"""The place where a fleet's snapshot is published, and the thread that follows it."""

import abc
import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from gpucache.errors import ConfigError, Error, Unavailable
from gpucache.membership.ownership_table import owner_table
from gpucache.membership.snapshot import Snapshot
from gpucache.membership.snapshot_text import from_text, to_text
from gpucache.transport.addresses import Address

_MIN_PAUSE_S = 0.05  # Reads are at least this far apart, however often one is asked for.


class NothingPublished(ConfigError):
    """The directory can be read, but holds no snapshot."""


class ShardDirectory(abc.ABC):
    """Holds the one published snapshot of a fleet. Any thread may call, in a forked child too.

    Calls block. Each read goes to the store, and only the parsing of unchanged text is cached. A
    call that fails leaves the object usable.
    """

    _poll_s: float

    def __init__(self, location: str) -> None:
        self.location = location
        self._parsed: tuple[bytes, Snapshot] | None = None

    def read(self) -> Snapshot | None:
        """Return the snapshot, or None if there is none. A failure to read raises `Unavailable`."""
        return self._decoded(self._load())

    def _publish(self, snapshot: Snapshot) -> bool:
        """Publish by compare-and-swap, if the directory is empty or holds the epoch just before.

        Otherwise this changes nothing and returns False. After `Unavailable`, the snapshot may or
        may not have been published.
        """

        def follows(text: bytes | None) -> bool:
            current = self._decoded(text)
            return current is None or current.epoch == snapshot.epoch - 1

        return self._swap(follows, to_text(snapshot))

    def _decoded(self, text: bytes | None) -> Snapshot | None:
        if text is None:
            return None
        parsed = self._parsed
        if parsed is None or parsed[0] != text:
            parsed = self._parsed = (text, from_text(text, self.location))
        return parsed[1]

    @abc.abstractmethod
    def _load(self) -> bytes | None:
        """Return the stored text, or None if there is none."""

    @abc.abstractmethod
    def _swap(self, is_expected: Callable[[bytes | None], bool], text: bytes) -> bool:
        """Atomically store `text` if `is_expected` accepts the stored text, and say if it did."""

    @contextlib.contextmanager
    def _watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Call `on_change` after each change, if the store can report one sooner than a poll."""
        yield


def names_directory(address: str) -> bool:
    """Whether what was given for a server's address is a directory's location instead."""
    try:
        Address.parse(address)
    except ConfigError:
        return "/" in address or address.endswith(".toml") or os.path.isfile(address)
    return False


class Follower:
    """Reads a directory whenever it may have changed, on a thread of its own. Any thread may call.

    `on_read` is called on the follower's thread after every read, with the snapshot or with the
    reason why there is none. The snapshot's ownership table is cached by then, and its epoch may be
    an old one. A failed read does not stop the follower.
    """

    def __init__(
        self, directory: ShardDirectory, on_read: Callable[[Snapshot | Error], None]
    ) -> None:
        self._directory = directory
        self._on_read = on_read
        self._due, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, name="gpucache-follow", daemon=True).start()

    def read_soon(self) -> None:
        """Ask for another read, without waiting for it."""
        self._due.set()

    def close(self) -> None:
        """Stop following, without waiting. The thread ends after any read that is under way."""
        self._closed.set()
        self._due.set()

    def _follow(self) -> None:
        with self._directory._watching(self.read_soon):
            while not self._closed.is_set():
                outcome = self._read()
                if not self._closed.is_set():
                    self._on_read(outcome)
                self._closed.wait(_MIN_PAUSE_S)
                self._due.wait(self._directory._poll_s)
                self._due.clear()

    def _read(self) -> Snapshot | Error:
        try:
            snapshot = published(self._directory)
            owner_table(snapshot)
        except Error as error:
            return error
        except Exception as error:  # noqa: BLE001 - no error may end the follower's thread
            return Unavailable(f"cannot read {self._directory.location}: {error!r}")
        return snapshot


def published(directory: ShardDirectory) -> Snapshot:
    """Read the snapshot, or raise `NothingPublished`."""
    if (snapshot := directory.read()) is None:
        raise NothingPublished(
            f"there is no snapshot at {directory.location}; check that, or make one with "
            "gpucache cluster init"
        )
    return snapshot
