"""Makes a chain's head outlast its tail. SGLang's prefetch and backup threads run it.

The server evicts what was used longest ago, and SGLang moves a chain in batches from its head. So
after each batch the head is put again, which moves no bytes for the blocks that are stored.

SGLang no longer offers the head's pages, and a put needs a buffer for every key. A placeholder is
given instead, and only for blocks that were in memory a moment ago. If one is evicted in that
moment, the placeholder is stored under its key. Every load therefore checks `is_placeholder`.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

from gpucache import Client, EngineBlockContract, PermissionDenied, Source

_MARK = hashlib.sha256(b"gpucache: this block holds no page").digest()
_IN_MEMORY = (Source.SHARED, Source.TCP)


class HeadRefresher:
    """Renews the place of one contract's blocks in the order of eviction.

    Any thread may call it. Each client must reach just one place for a key, without `local`, so
    that its put goes where its lookup went. Trouble with a server leaves the order as it was, and
    after a denied write it does nothing more.
    """

    def __init__(self, clients: Sequence[Client], contract: EngineBlockContract) -> None:
        self._clients = clients
        self._contract = contract
        self._placeholder = _MARK.ljust(contract.block_bytes, b"\0")[: contract.block_bytes]

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Afterwards the stored ones of `keys` are the last to be evicted, the first key last."""
        for client in self._clients if keys else ():
            sources = client.locate_async([self._contract], keys).result()
            stored = list(itertools.compress(keys, (each in _IN_MEMORY for each in sources)))
            try:
                client.cache(self._contract).put(stored, [self._placeholder] * len(stored))
            except PermissionDenied:
                self._clients = ()
                return


def is_placeholder(pieces: Sequence[Any]) -> bool:
    """Whether a loaded page, given as its pieces, holds the placeholder."""
    start = b""
    for piece in pieces:
        start += memoryview(piece)[: len(_MARK) - len(start)].tobytes()
        if len(start) == len(_MARK):
            break
    return _MARK.startswith(start)
