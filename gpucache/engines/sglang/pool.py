"""Moves a host pool's pages in place. SGLang's prefetch and backup threads run it."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

from gpucache import BlockCache, InvalidArgument
from gpucache.engines.sglang.keys import candidate_keys

EarlierHashes = Sequence[str] | None  # those of the chain before a batch, if SGLang passes them
_MAX_REMEMBERED_KEYS = 1 << 17


class StoredPool:
    """One of SGLang's host pools, and the `BlockCache` of its contract.

    `GpucacheStorage` calls it from SGLang's prefetch and backup threads at once. It needs no lock,
    because its only state is a hint about which key to try first. Trouble with the server shortens
    a result, and indices that are not whole pages of the pool raise before any memory is touched.
    """

    def __init__(self, cache: BlockCache, pool: Any) -> None:
        self._cache = cache
        self._pool = pool
        # SGLang looks a chain up whole but loads it in batches, which may not say where they begin.
        self._found_under: dict[str, bytes] = {}

    def contains(self, hashes: Sequence[str], before: EarlierHashes) -> list[bool]:
        present = [False] * len(hashes)
        if len(self._found_under) > _MAX_REMEMBERED_KEYS:
            self._found_under.clear()
        for keys in candidate_keys(self._cache.contract, hashes, before):
            missing = [place for place, found in enumerate(present) if not found]
            flags = self._cache.contains([keys[place] for place in missing])
            for place in itertools.compress(missing, flags):
                present[place] = True
                self._found_under[hashes[place]] = keys[place]
        return present

    def load(self, hashes: Sequence[str], before: EarlierHashes, host_indices: Any) -> int:
        """Returns how many pages, from the first, were filled."""
        pages = self._pages(host_indices, len(hashes))
        choices = candidate_keys(self._cache.contract, hashes, before)
        found = list(map(self._found_under.get, hashes, choices[0]))
        if found != choices[0]:
            choices.insert(0, found)
        turns, done, untried = itertools.cycle(choices), 0, len(choices)
        while done < len(pages) and untried:
            filled = self._cache.get_into(next(turns)[done:], pages[done:])
            done += filled
            untried = (len(choices) if filled else untried) - 1
        return done

    def save(self, hashes: Sequence[str], before: EarlierHashes, host_indices: Any) -> int:
        """Returns how many pages, from the first, are now stored."""
        keys = candidate_keys(self._cache.contract, hashes, before)[0]
        return self._cache.put(keys, self._pages(host_indices, len(hashes)))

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
