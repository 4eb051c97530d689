"""Joins the names that an engine's ranks give their own weights. Any thread runs it.

A rank's KV depends on the weights of other ranks, so every rank needs the name of the whole. The
names go through torch's key-value store and not through a collective, because pipeline stages and
attention groups handle one request at different steps, and would wait for each other for ever.
"""

import hashlib
import logging
from typing import Any

_log = logging.getLogger("gpucache")
_ROUNDS_KEPT = 64
_UNNAMED = "-"


class RankNames:
    """Each rank's name in each round, in a store that all the ranks share.

    The scheduler thread publishes, and any thread reads. Neither waits for another rank. If the
    store fails, the round has no name.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size

    def publish(self, round_number: int, name: str | None) -> None:
        try:
            self._store.set(_key(round_number, self._rank), name or _UNNAMED)
            self._store.delete_key(_key(round_number - _ROUNDS_KEPT, self._rank))
        except RuntimeError as error:
            _log.warning("gpucache could not tell SGLang's other ranks of its weights: %s", error)

    def joined(self, round_number: int) -> str | None:
        """The name of the whole; "" if it has none, and None while a rank has yet to publish."""
        keys = [_key(round_number, rank) for rank in range(self._size)]
        try:
            if not self._store.check(keys):
                return None
            names = self._store.multi_get(keys)
        except RuntimeError as error:
            _log.warning("gpucache could not learn the weights of SGLang's other ranks: %s", error)
            return ""
        if _UNNAMED.encode() in names:
            return ""
        return hashlib.sha256(b" ".join(names)).hexdigest()[:32]


def _key(round_number: int, rank: int) -> str:
    return f"gpucache/{round_number}/{rank}"
