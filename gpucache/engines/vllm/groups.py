"""Which blocks of vLLM's cache groups make a hit, and which to save. No I/O, and no vLLM."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpucache.contract import EngineBlockContract
from gpucache.routing.owners import Flags

_FAR_TOKENS = 1 << 40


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
        return self.skipped_tokens(_FAR_TOKENS) > 0

    def keys(self, prefix: bytes, hashes: Sequence[bytes], tokens: int) -> list[bytes]:
        # The hashes are chained, so a block's last one stands for all of it.
        step = self.block_tokens // self.hash_tokens
        last = hashes[step - 1 : tokens // self.hash_tokens : step]
        return self.contracts[0].keys_from_hashes([prefix + each for each in last])

    def needed(self, local_tokens: int, tokens: int) -> slice:
        """The blocks to load for an engine that has `local_tokens` to go on from `tokens`."""
        first = max(local_tokens, self.skipped_tokens(tokens))
        return slice(first // self.block_tokens, -(-tokens // self.block_tokens))

    def worth_saving(
        self, saved_tokens: int, tokens: int, page_ids: Sequence[int], null_id: int
    ) -> slice:
        """A whole chain, so that the server evicts its tail first; of a window, only what is new.

        A window's older pages are the next to be reused, which would cancel the save.
        """
        start = stop = tokens // self.block_tokens
        if not self.has_window:
            return slice(0, stop)
        while start > saved_tokens // self.block_tokens and page_ids[start - 1] != null_id:
            start -= 1
        return slice(start, stop)


def longest_hit(groups: Sequence[Group], stored: Sequence[Flags], local_tokens: int) -> int:
    """The most tokens after which every group can go on, given a flag for each of its blocks."""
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
