"""Decides which requests also look among the first release's blocks. No I/O."""

from typing import Any

from gpucache.engines.vllm.scheduling.groups import FullGroup, Group

# A second lookup costs the engine time, and most caches have no such blocks. After this many
# lookups in a row found none, only one request in so many asks.
_MOST_MISSES, _ASK_EVERY = 256, 16


class Fallback:
    """The released contracts, and the weights that they are right for.

    Only the scheduler's thread calls it.
    """

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.weights: bytes | None = None
        self._misses = 0
        self._has_found = False

    @property
    def probes(self) -> bool:
        """Whether to ask only about a request's first block, which is the last to be evicted.

        A server counts each block that it lacks as a miss, so whole prompts would halve the hit
        rate of a cache that has no such blocks.
        """
        return not self._has_found and any(isinstance(each, FullGroup) for each in self.groups)

    def should_ask(self, request: Any, weights: bytes | None) -> bool:
        if not self.groups or weights != self.weights:
            return False
        if request.mm_features or request.prompt_embeds is not None:
            return False
        self._misses += 1
        return self._misses <= _MOST_MISSES or not self._misses % _ASK_EVERY

    def found_blocks(self) -> None:
        self._misses, self._has_found = 0, True
