"""Decides which blocks of vLLM's cache groups make a hit, and which are worth saving.

The scheduler's thread runs it. It does no I/O and does not import vLLM.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache import EngineBlockContract

StoredFlags = NDArray[np.bool_]  # for each key, whether its block is stored
_LONGER_THAN_ANY_WINDOW_TOKENS = 1 << 40


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share a block table: those with full attention, or those with one window."""

    index: int
    contracts: Sequence[EngineBlockContract]  # one for each rank with bytes of its own
    hash_tokens: int
    skipped_tokens: Callable[[int], int]  # of this many, those that the next token cannot see

    @property
    def block_tokens(self) -> int:
        return self.contracts[0].block_tokens

    @property
    def has_window(self) -> bool:
        return self.skipped_tokens(_LONGER_THAN_ANY_WINDOW_TOKENS) > 0

    def extend_keys(
        self, keys: list[bytes], prefix: bytes, hashes: Sequence[bytes], tokens: int
    ) -> None:
        """Appends to a request's `keys` until they cover `tokens`, so that each is derived once."""
        # vLLM chains its hashes, so the last hash in a block identifies the whole block.
        step = self.block_tokens // self.hash_tokens
        if last := hashes[(len(keys) + 1) * step - 1 : tokens // self.hash_tokens : step]:
            keys += self.contracts[0].keys_from_hashes([prefix + each for each in last], after=keys)

    def needed(self, local_tokens: int, tokens: int) -> slice:
        """The blocks to load so that an engine with `local_tokens` can continue after `tokens`."""
        first = max(local_tokens, self.skipped_tokens(tokens))
        return slice(first // self.block_tokens, -(-tokens // self.block_tokens))

    def worth_saving(
        self, saved_tokens: int, tokens: int, page_ids: Sequence[int], null_id: int
    ) -> slice:
        """The blocks to save: the whole chain under full attention, and the new ones of a window.

        The server needs the whole chain to evict its tail first. A window's older pages are left
        out because vLLM reuses them next, which would cancel the save.
        """
        start = stop = tokens // self.block_tokens
        if not self.has_window:
            return slice(0, stop)
        while start > saved_tokens // self.block_tokens and page_ids[start - 1] != null_id:
            start -= 1
        return slice(start, stop)


def longest_hit(groups: Sequence[Group], stored: Sequence[StoredFlags], local_tokens: int) -> int:
    """The longest prefix, in tokens, for which every group has the blocks that it needs."""
    unit = math.lcm(*(group.block_tokens for group in groups))
    tokens = len(stored[0]) * groups[0].block_tokens
    while tokens > local_tokens:
        before = tokens
        for group, flags in zip(groups, stored, strict=True):
            needed = group.needed(local_tokens, tokens)
            if not flags[needed].all():
                # Any hit that ends between this gap and `tokens` would need the gap too.
                gap = needed.start + int(flags[needed].argmin())
                tokens = gap * group.block_tokens // unit * unit
        if tokens == before:
            return tokens
    return local_tokens
