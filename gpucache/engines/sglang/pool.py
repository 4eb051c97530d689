"""Moves a host pool's pages in place. SGLang's prefetch and backup threads run it.

The server evicts what was used longest ago, and SGLang moves a chain in batches from its head. So
the head is touched after each batch, which makes it outlast the tail.
"""

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

from gpucache import BlockCache, InvalidArgument
from gpucache.engines.sglang.keys import candidate_keys

EarlierHashes = Sequence[str] | None  # those of the chain before a batch, if SGLang passes them
_MAX_REMEMBERED_KEYS = 1 << 17
# Behind a longer head, only a chain's last batch refreshes it, or the work would be quadratic.
_LONG_HEAD_PAGES = 8192


class StoredPool:
    """One of SGLang's host pools, and the `BlockCache` of its contract.

    `GpucacheStorage` calls it from SGLang's prefetch and backup threads at once. It needs no lock,
    because its only state is hints: which key to try first, and which blocks to refresh. Trouble
    with the server shortens a result, and indices that are not whole pages of the pool raise before
    any memory is touched.
    """

    def __init__(self, cache: BlockCache, pool: Any) -> None:
        self._cache = cache
        self._pool = pool
        # SGLang looks a chain up whole but loads it in batches, which may not say where they begin.
        self._stored_under: dict[str, bytes] = {}
        # These are the chains whose latest batch was full, so that the next may continue them.
        self._loading: Sequence[str] = ()
        self._saving: Sequence[str] = ()

    def contains(self, hashes: Sequence[str], before: EarlierHashes) -> list[bool]:
        present = [False] * len(hashes)
        for keys in candidate_keys(self._cache.contract, hashes, before):
            missing = [place for place, found in enumerate(present) if not found]
            flags = self._cache.contains([keys[place] for place in missing])
            found = list(itertools.compress(missing, flags))
            self._remember((hashes[place], keys[place]) for place in found)
            for place in found:
                present[place] = True
        return present

    def load(self, hashes: Sequence[str], before: EarlierHashes, host_indices: Any) -> int:
        """Returns how many pages, from the first, were filled."""
        pages = self._pages(host_indices, len(hashes))
        choices = candidate_keys(self._cache.contract, hashes, before)
        found = list(map(self._stored_under.get, hashes, choices[0]))
        if found != choices[0]:
            choices.insert(0, found)
        turns, untried = itertools.cycle(choices), len(choices)
        loaded: list[bytes] = []
        while (done := len(loaded)) < len(pages) and untried:
            keys = next(turns)[done:]
            filled = self._cache.get_into(keys, pages[done:])
            loaded += keys[:filled]
            untried = (len(choices) if filled else untried) - 1
        self._remember(zip(hashes, loaded, strict=False))
        return len(loaded)

    def save(self, hashes: Sequence[str], before: EarlierHashes, host_indices: Any) -> int:
        """Returns how many pages, from the first, are now stored."""
        keys = candidate_keys(self._cache.contract, hashes, before)[0]
        count = self._cache.put(keys, self._pages(host_indices, len(hashes)))
        self._remember(zip(hashes[:count], keys, strict=False))
        return count

    def load_after_head(self, hashes: Sequence[str], before: EarlierHashes, indices: Any) -> int:
        """Like `load`, for pages that are of no use without all the pages before them."""
        head = self._loading if before is None else before
        count = self.load(hashes, before, indices)
        self._loading = _unfinished(head, hashes[:count])
        if count and _is_due(head, count):
            self.refresh(head)
        return count

    def save_after_head(self, hashes: Sequence[str], before: EarlierHashes, indices: Any) -> int:
        """Like `save`, for pages that are of no use without all the pages before them."""
        head = self._saving if before is None else before
        if head and head[-1] not in self._saving[-1:] and _is_due(head, len(hashes)):
            # The head may be the oldest thing in a full server, and this batch must not evict it.
            self.refresh(head)
        count = self.save(hashes, before, indices)
        self._saving = _unfinished(head, hashes[:count])
        if _is_due(head, count):
            self.refresh(head)
        return count

    def refresh(self, chain: Sequence[str]) -> None:
        """Makes these pages, which begin a chain, outlast every block that was used before."""
        usual = self._cache.contract.keys_from_hashes(chain)
        self._cache.touch(map(self._stored_under.get, chain, usual))

    def _remember(self, keys: Iterable[tuple[str, bytes]]) -> None:
        if len(self._stored_under) > _MAX_REMEMBERED_KEYS:
            self._stored_under.clear()
        self._stored_under.update(keys)

    def _pages(self, host_indices: Any, count: int) -> list[list[Any]]:
        """Each page as pieces of the pool's own memory."""
        span = self._cache.contract.block_tokens
        if len(host_indices) != count * span:
            raise InvalidArgument(
                f"{count} pages need {count * span} host indices, not {len(host_indices)}"
            )
        if not count:
            return []
        # The pool computes an address from any number, so a wrong index would corrupt memory.
        firsts = host_indices[::span]
        if firsts.min() < 0 or firsts.max() + span > self._pool.size or (firsts % span).any():
            raise InvalidArgument("the host indices are not whole pages of the pool")
        addresses, sizes = self._pool.get_page_buffer_meta(host_indices)
        pieces = [
            (ctypes.c_ubyte * size).from_address(address)
            for address, size in zip(addresses, sizes, strict=True)
        ]
        step = len(pieces) // count
        return [pieces[first : first + step] for first in range(0, len(pieces), step)]


def _unfinished(head: Sequence[str], moved: Sequence[str]) -> Sequence[str]:
    """The head of the next batch. A wrong guess only refreshes blocks that did not need it."""
    if len(moved) != STORAGE_BATCH_SIZE:
        return ()
    return [*head, *moved] if len(head) < _MAX_REMEMBERED_KEYS else moved


def _is_due(head: Sequence[str], batch_pages: int) -> bool:
    return len(head) <= _LONG_HEAD_PAGES or batch_pages != STORAGE_BATCH_SIZE
