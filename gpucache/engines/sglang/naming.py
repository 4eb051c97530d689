"""Decides under which name an engine may load and save. No I/O but through `RankNames`."""

import logging
import threading
import time

from gpucache.engines.sglang.ranks import RankNames

_log = logging.getLogger("gpucache")
_PEER_WAIT_S = 5.0
_POLL_S = 0.01


class WeightNames:
    """The name of the engine's weights, and the names under which the KV that it holds was made.

    A round begins with every request that may change the weights. All ranks get the same requests
    in the same order, so they count rounds alike. SGLang can keep old KV across an update and
    compute on top of it, so saves are allowed only while all its KV has the present name.

    The scheduler thread calls `begin_round`, `publish` and the `note_` methods. The prefetch and
    backup threads call the rest. Whatever fails, the round has no name, and every call misses until
    the next.
    """

    def __init__(self, ranks: RankNames) -> None:
        self._ranks = ranks
        self._changed = threading.Condition()
        self._round = 0
        self._name: str | None = ""  # It is "" for no name, and None while ranks are awaited.
        self._wait_until = 0.0
        self._held: set[str] = set()
        self._has_warned = False

    def begin_round(self) -> None:
        with self._changed:
            self._round += 1
            self._name, self._has_warned = "", False
            self._changed.notify_all()

    def publish(self, own_name: str | None) -> None:
        self._ranks.publish(self._round, own_name)
        with self._changed:
            self._name, self._wait_until = None, time.monotonic() + _PEER_WAIT_S

    def note_computed(self) -> None:
        """The engine has computed KV in this round."""
        with self._changed:
            self._held.add(self._joined() or "")

    def note_unnamed(self) -> None:
        """The engine may hold KV that no name describes."""
        with self._changed:
            self._held.add("")

    def note_emptied(self) -> None:
        """The engine holds no KV, on its device, in its host pool or in a queue."""
        with self._changed:
            self._held.clear()

    def present(self) -> str:
        """The name to look up under, or "". Just after a change, it waits for the other ranks."""
        with self._changed:
            while self._joined() is None and time.monotonic() < self._wait_until:
                self._changed.wait(_POLL_S)
            return self._name or ""

    def for_load(self) -> str:
        with self._changed:
            if name := self.present():
                self._held.add(name)
            return name

    def for_save(self) -> str:
        with self._changed:
            name = self.present()
            if self._held <= {name}:
                return name
            if name and not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "SGLang may hold KV of other weights, so gpucache saves nothing for it until "
                    "its cache is flushed; call /flush_cache"
                )
            return ""

    def _joined(self) -> str | None:
        if self._name is None:
            self._name = self._ranks.joined(self._round)
        return self._name
