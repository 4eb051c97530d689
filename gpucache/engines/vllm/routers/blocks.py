"""Describes a request's blocks as vLLM's own events do. The thread of events.py runs it."""

from array import array
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils


@dataclass(frozen=True, slots=True)
class BlockShape:
    """How the cache group that is told of divides a request."""

    group: int
    block_tokens: int
    hash_tokens: int


@dataclass(frozen=True, slots=True)
class Blocks:
    """Consecutive blocks of one request, which outlive it. Positions count from the first."""

    shape: BlockShape
    hashes: tuple[Any, ...]  # that of the block before them or None, and then their own
    token_ids: "array[int]"
    extra_keys: tuple[Any, ...]  # for each block, or empty if none has any
    adapter_id: int | None
    adapter_name: str | None

    @classmethod
    def of(cls, request: Any, shape: BlockShape, first: int, stop: int) -> Self:
        """The request must have ended, so that the scheduler's thread no longer changes it."""
        size, adapter = shape.block_tokens, request.lora_request
        step, convert = size // shape.hash_tokens, kv_cache_utils.maybe_convert_block_hash
        own = request.block_hashes[(first + 1) * step - 1 : stop * step : step]
        parent = convert(request.block_hashes[first * step - 1]) if first else None
        extra_keys, item = [], 0
        if adapter or request.mm_features or (request.cache_salt and not first):
            for start in range(first * size, stop * size, size):
                extra, item = kv_cache_utils.generate_block_hash_extra_keys(
                    request, start, start + size, item
                )
                extra_keys.append(extra)
        return cls(
            shape,
            (parent, *map(convert, own)),
            array("i", request.all_token_ids[first * size : stop * size]),
            tuple(kv_cache_utils.to_event_extra_keys(extra_keys) or ()),
            adapter and adapter.adapter_id,
            adapter and adapter.name,
        )

    def stored(self, first: int, stop: int) -> Any:
        size = self.shape.block_tokens
        return BlockStored(
            block_hashes=list(self.hashes[first + 1 : stop + 1]),
            parent_block_hash=self.hashes[first],
            token_ids=self.token_ids[first * size : stop * size].tolist(),
            block_size=size,
            lora_id=self.adapter_id,
            medium=MEDIUM_CPU,
            lora_name=self.adapter_name,
            extra_keys=list(self.extra_keys[first:stop]) or None,
            group_idx=self.shape.group,
        )

    def removed(self, first: int, stop: int) -> Any:
        tail_first = list(self.hashes[stop:first:-1])
        return BlockRemoved(block_hashes=tail_first, medium=MEDIUM_CPU, group_idx=self.shape.group)
