"""Follows which of some blocks one server has in memory. One thread at a time runs it."""

import itertools
from collections.abc import Iterable, Sequence

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode, pack_keys
from gpucache.errors import Cause, Error, Fault, InvalidArgument
from gpucache.routing.shard_connection import ShardConnection
from gpucache.transport.wire import messages
from gpucache.transport.wire.messages import KEY_END_BYTES

MAX_WATCHED_KEYS = 1 << 20
_MOST_REQUESTS = 16  # in one poll


class Watch:
    """Keys whose blocks are followed, made by `Client.watch`. One thread at a time may call.

    The server's feed says only which keys to ask about. So after a gap in it, or a restart, asking
    about them all puts everything right. A server that does not answer counts as holding nothing.
    """

    def __init__(self, shard: ShardConnection, contracts: Sequence[EngineBlockContract]) -> None:
        self._shard = shard
        self._contracts = list(map(encode, contracts))
        self._most_keys = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(contracts))
        self._keys: dict[bytes, bytes] = {}  # by their ends
        self._held: set[bytes] = set()  # as `poll` has told
        self._doubted: dict[bytes, None] = {}  # the keys to ask about, in order
        self._feed, self._cursor = b"", 0
        self._is_failing = False

    def add(self, keys: Iterable[bytes]) -> None:
        """Follow these too. Each counts as absent until `poll` says otherwise."""
        new = _pieces(pack_keys(keys), KEY_BYTES)
        if len(self._keys) + len(new) > MAX_WATCHED_KEYS:
            raise InvalidArgument(f"a watch has at most {MAX_WATCHED_KEYS} keys; discard some")
        self._keys.update((key[-KEY_END_BYTES:], key) for key in new)
        self._doubted.update(dict.fromkeys(new))

    def discard(self, keys: Iterable[bytes]) -> None:
        for key in _pieces(pack_keys(keys), KEY_BYTES):
            self._keys.pop(key[-KEY_END_BYTES:], None)
            self._doubted.pop(key, None)
            self._held.discard(key)

    def poll(self) -> dict[bytes, bool]:
        """For each key whose block has come or gone since the last call, whether it is there.

        It waits at most the client's timeout. What it has no time or rate for, a later call tells.
        """
        found: dict[bytes, bool] = {}
        try:
            self._ask(found)
            self._is_failing = False
        except Error:
            self._feed = b""  # What was found so far is asked about again.
            raise
        except Fault as fault:
            if not self._is_failing:
                self._shard.count(fault)
            self._is_failing = True
            if fault.cause not in (Cause.RATE_LIMITED, Cause.BUSY):
                found, self._feed = dict.fromkeys(self._held, False), b""
        changes = {key: is_held for key, is_held in found.items() if is_held != (key in self._held)}
        self._held.symmetric_difference_update(changes)
        return changes

    def _ask(self, found: dict[bytes, bool]) -> None:
        session, deadline = self._shard.session(None), self._shard.context.deadline()
        if messages.WATCHES not in session.welcome.features:
            why = f"{session.control.address} is too old to say what it holds; upgrade it"
            raise Fault(Cause.UNSUPPORTED, why)
        # A timeout would undo all that was found, so no request begins with little time left.
        last_ask_at = deadline.share(0.5).at
        for _ in range(_MOST_REQUESTS):
            keys = list(itertools.islice(self._doubted, self._most_keys))
            request = messages.Watch(self._contracts, b"".join(keys), self._feed, self._cursor)
            reply = deadline.wait(session.control.ask(request, messages.Watched))
            self._feed, self._cursor = reply.feed, reply.cursor
            if reply.has_gap:
                self._doubted = dict.fromkeys(self._keys.values())
            changed = map(self._keys.get, _pieces(reply.changed, KEY_END_BYTES))
            self._doubted.update(dict.fromkeys(filter(None, changed)))
            # The bits are as new as the cursor, so they outdate this reply's changes too.
            held = messages.unpack_bits(reply.held, min(reply.count, len(keys))).tolist()
            for key, is_held in zip(keys, held, strict=False):
                found[key] = bool(is_held)
                self._doubted.pop(key, None)
            is_late = deadline.scheduler.now() > last_ask_at
            if not self._doubted or reply.count < len(keys) or is_late:
                return


def _pieces(joined: bytes, size: int) -> list[bytes]:
    return [joined[start : start + size] for start in range(0, len(joined), size)]
