"""The kinds of cache group in vLLM, and which of their blocks make a hit.

The scheduler's thread runs it. It does no I/O and does not import vLLM.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache import EngineBlockContract

StoredFlags = NDArray[np.bool_]  # for each key, whether its block is stored


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share a block table."""

    index: int
    contracts: Sequence[EngineBlockContract]  # one for each rank with bytes of its own
    hash_tokens: int
    skipped_tokens: Callable[[int], int]  # of this many, those that the next token cannot see

    @property
    def block_tokens(self) -> int:
        return self.contracts[0].block_tokens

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

    def most_tokens(self, stored: StoredFlags, local_tokens: int, tokens: int) -> int:
        """`tokens` if this group can continue after them, or else a bound on where it can."""
        needed = self.needed(local_tokens, tokens)
        if stored[needed].all():
            return tokens
        # Any hit that ends between this gap and `tokens` would need the gap too.
        return int(needed.start + stored[needed].argmin()) * self.block_tokens


class FullGroup(Group):
    """Full attention, which needs every block. A sparse-attention indexer belongs here too."""


class WindowGroup(Group):
    """A sliding window or chunked attention, which needs only the blocks that it still sees."""


class StateGroup(Group):
    """Recurrent state. A block is the state after its last token, and no other block is needed."""

    def most_tokens(self, stored: StoredFlags, local_tokens: int, tokens: int) -> int:
        found = np.flatnonzero(stored[: tokens // self.block_tokens])
        return int(found[-1] + 1) * self.block_tokens if len(found) else 0


KINDS_BY_MANAGER: dict[str, type[Group]] = {
    "FullAttentionManager": FullGroup,
    "SlidingWindowManager": WindowGroup,
    "ChunkedLocalAttentionManager": WindowGroup,
    "MambaManager": StateGroup,
}


def longest_hit(groups: Sequence[Group], stored: Sequence[StoredFlags], local_tokens: int) -> int:
    """The longest prefix, in tokens, for which every group has the blocks that it needs."""
    unit = math.lcm(*(group.block_tokens for group in groups))
    tokens = len(stored[0]) * groups[0].block_tokens // unit * unit
    while tokens > local_tokens:
        before = tokens
        for group, flags in zip(groups, stored, strict=True):
            if tokens > local_tokens:
                tokens = group.most_tokens(flags, local_tokens, tokens) // unit * unit
        if tokens == before:
            return tokens
    return local_tokens


def fork_tokens(groups: Sequence[Group], stored: Sequence[StoredFlags], local_tokens: int) -> int:
    """How far the request agrees with earlier ones, which only full attention's blocks show."""
    full = [each for each in groups if isinstance(each, FullGroup)]
    return longest_hit(full, [stored[each.index] for each in full], local_tokens) if full else 0
