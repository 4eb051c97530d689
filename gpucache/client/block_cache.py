"""BlockCache: moves one contract's blocks to and from host buffers. Any thread may call."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from gpucache.client.buffers import Buffers
from gpucache.client.paged_kv import PagedKV
from gpucache.client.pages.layout import Layout
from gpucache.client.resources import Resources
from gpucache.contract import KEY_BYTES, EngineBlockContract, pack_keys, prefix_length
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.transfers.plan import Call, Coding
from gpucache.routing.transfers.terms import Terms
from gpucache.transport.host_memory import HostMemory


class BlockCache:
    """The blocks of one contract, made by `Client.cache`. Any thread may call, and calls block.

    A server that is down, slow, full or rate-limiting gives a shorter prefix or a smaller count
    within the timeout. Once a call has returned, nothing touches its buffers again.
    """

    def __init__(
        self, client: object, resources: Resources, contract: EngineBlockContract, coding: Coding
    ) -> None:
        self.contract = contract
        self._coding = coding
        self._client = client  # A Client closes once nothing refers to it.
        self._resources = resources

    def lookup(self, keys: Iterable[bytes]) -> int:
        """The length of the stored prefix, in blocks."""
        return prefix_length(self._resources.shards().locate([self.contract], pack_keys(keys)) != 0)

    def contains(self, keys: Iterable[bytes]) -> list[bool]:
        """For each key, whether it is stored."""
        present = self._resources.shards().locate([self.contract], pack_keys(keys)) != 0
        return list(present.tolist())

    def put(
        self,
        keys: Iterable[bytes],
        blocks: Iterable[Any],
        *,
        label: str | None = None,
        ttl_s: float | None = None,
        keep: bool = False,
    ) -> int:
        """Store the blocks that are not stored yet. Returns the length of the prefix now stored.

        `Client.erase` removes the new blocks by their `label`. They expire after `ttl_s`, and with
        `keep` are not evicted before. Those two also apply to the blocks that are stored already,
        whose lives a put only lengthens.
        """
        return self._move_buffers(keys, blocks, is_fill=True, terms=Terms.of(label, ttl_s, keep))

    def get(self, keys: Iterable[bytes]) -> list[memoryview]:
        """Return the stored prefix's blocks, in new memory that belongs to the caller."""
        size = self.contract.block_bytes
        blocks: dict[int, memoryview] = {}

        def new_memory(positions: Addresses) -> Spans:
            memory = np.empty(len(positions) * size, np.uint8)
            view = memory.data
            for index, position in enumerate(positions.tolist()):
                blocks[position] = view[index * size : (index + 1) * size]
            return Spans.of_array(memory)

        count = self._move(pack_keys(keys), new_memory, is_fill=False)
        return [blocks[position] for position in range(count)]

    def get_into(self, keys: Iterable[bytes], buffers: Iterable[Any]) -> int:
        """Read the stored prefix into `buffers`, and return its length.

        The buffers after that prefix may hold anything.
        """
        return self._move_buffers(keys, buffers, is_fill=False)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Count as a use of the blocks that are in memory, so that the first key is evicted last.

        It moves no bytes. Call it for a chain's head after putting or getting a later part alone.
        """
        self._resources.shards().touch(self.contract, pack_keys(keys))

    def invalidate(self, keys: Iterable[bytes]) -> int:
        """Remove the blocks, and return how many of the keys their owners confirmed as gone."""
        return self._resources.shards().invalidate(self.contract, pack_keys(keys))

    def register(self, kv_tensors: Any, *, page_axis: int | None = None) -> PagedKV:
        """Register the engine's paged KV, on a GPU or the CPU, for loads and saves.

        `kv_tensors` has a tensor, or a (K, V) pair, for each layer. The axis that counts pages is
        found from the shape. Where the shape is ambiguous, `page_axis` names it.
        """
        layout = Layout.of(self.contract, kv_tensors, page_axis)
        self._resources.shards().register(self.contract)
        return PagedKV(self._client, self._resources, self.contract, layout, self._coding)

    def _move_buffers(
        self,
        keys: Iterable[bytes],
        buffers: Iterable[Any],
        *,
        is_fill: bool,
        terms: Terms | None = None,
    ) -> int:
        packed, size = pack_keys(keys), self.contract.block_bytes
        held = Buffers(buffers, len(packed) // KEY_BYTES, size, writable=not is_fill)
        return self._move(packed, held.spans, is_fill=is_fill, terms=terms)

    def _move(
        self,
        keys: bytes,
        locate: Callable[[Addresses], Spans],
        *,
        is_fill: bool,
        terms: Terms | None = None,
    ) -> int:
        shards = self._resources.shards()
        memory = HostMemory(locate, shards.pool, shards.recorder.fault)
        call = Call(
            self.contract, is_fill, memory, shards.deadline(), terms=terms, coding=self._coding
        )
        with closing(shards.transfer(call, keys)) as transfer:
            return transfer.run()
