"""ShardDirectory: where a fleet's snapshot lives, and the thread that follows it."""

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

_MIN_PAUSE_S = 0.05  # between two reads, however often the follower is poked


class NothingPublished(ConfigError):
    pass


class ShardDirectory(abc.ABC):
    """The one published snapshot of a fleet. Any thread may call, in a forked child too."""

    _poll_s: float

    def __init__(self, location: str) -> None:
        self.location = location
        self._parsed: tuple[bytes, Snapshot] | None = None

    def read(self) -> Snapshot | None:
        """None if nothing is published. `Unavailable` if the directory cannot be asked."""
        return self._decoded(self._load())

    def _publish(self, snapshot: Snapshot) -> bool:
        """Compare and swap: False, and no change, if any epoch is published but the one before.

        After `Unavailable` it may or may not have been published.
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
    def _load(self) -> bytes | None: ...

    @abc.abstractmethod
    def _swap(self, is_expected: Callable[[bytes | None], bool], text: bytes) -> bool: ...

    @contextlib.contextmanager
    def _watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        """A directory that can tell of a change sooner than a poll would find it does so here."""
        yield


def names_directory(address: str) -> bool:
    """Whether what was given for a server's address is a directory's location instead."""
    try:
        Address.parse(address)
    except ConfigError:
        return "/" in address or address.endswith(".toml") or os.path.isfile(address)
    return False


class Follower:
    """Reads a directory whenever it may have changed, on a thread of its own.

    `on_read` is called on that thread after every read: with the snapshot, whose table is made
    already and whose epoch may be old, or with the reason why there is none.
    """

    def __init__(
        self, directory: ShardDirectory, on_read: Callable[[Snapshot | Error], None]
    ) -> None:
        self._directory = directory
        self._on_read = on_read
        self._due, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, name="gpucache-follow", daemon=True).start()

    def read_soon(self) -> None:
        """Read again soon. Returns at once."""
        self._due.set()

    def close(self) -> None:
        """Returns at once. The thread ends when a read that is under way does."""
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
        except Error as trouble:
            return trouble
        except Exception as error:  # noqa: BLE001 - nothing may end the following
            return Unavailable(f"cannot read {self._directory.location}: {error!r}")
        return snapshot


def published(directory: ShardDirectory) -> Snapshot:
    if (snapshot := directory.read()) is None:
        raise NothingPublished(
            f"there is no snapshot at {directory.location}; check that, or make one with "
            "gpucache cluster init"
        )
    return snapshot
